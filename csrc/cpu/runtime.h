// Tensor views, threading and aligned buffers.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "simd.h"

namespace fastsess {

// A contiguous tensor of up to three dimensions; converts to false if the argument was None.
template <class T>
struct Array {
  T* data = nullptr;
  Index shape[3] = {1, 1, 1};
  bool present = false;

  explicit operator bool() const { return present; }
  Index rows() const { return shape[0]; }
  Index row_size() const { return shape[1] * shape[2]; }
  Index size() const { return rows() * row_size(); }
  T* row(Index i) const { return data + i * row_size(); }
  T& operator[](Index i) const { return data[i]; }
};
using Floats = Array<const float>;
using Indices = Array<const Index>;
using Output = Array<float>;

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
  bool contains(Index i) const { return begin <= i && i < end; }
};

constexpr Index kIgnoreIndex = -100;  // IGNORE_INDEX of ops/cross_entropy.py

// For kernels whose Python callers validate nothing. These raise ValueError and IndexError.
inline void check_argument(bool is_valid, const char* message) {
  if (!is_valid) throw std::invalid_argument(message);
}

inline void check_indices(Indices indices, Index size, std::optional<Index> ignored = {}) {
  for (Index i = 0; i < indices.size(); ++i)
    if (!Range{0, size}.contains(indices[i]) && indices[i] != ignored)
      throw std::out_of_range("index " + std::to_string(indices[i]) + " is out of range for size " +
                              std::to_string(size));
}

inline Range partition_range(Index n, Index partition, Index partition_count) {
  return {n * partition / partition_count, n * (partition + 1) / partition_count};
}

// Partitions the segments of `offsets`, balancing the number of rows plus segments.
inline Range partition_segments(Indices offsets, Index partition, Index partition_count) {
  const Index segments = offsets.rows() - 1;
  const Range cost = partition_range(offsets[segments] + segments, partition, partition_count);
  const auto find_segment = [&](Index target_cost) {
    const auto is_below_target = [&](const Index& offset) { return offset + (&offset - offsets.data) < target_cost; };
    return std::partition_point(offsets.data, offsets.data + segments, is_below_target) - offsets.data;
  };
  return {find_segment(cost.begin), find_segment(cost.end)};
}

// With 4 KB pages, the page faults of a large new buffer cost more than filling it.
inline void advise_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHugePageBytes - 1) & -kHugePageBytes,
                  end = (uintptr_t(data) + bytes) & -kHugePageBytes;
  if (bytes >= 4 * kHugePageBytes) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// A 64-byte aligned float buffer. The constructor zero-fills it.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size) { std::fill_n(reserve(size), size, 0.0f); }

  // Returns at least `size` uninitialized floats.
  float* reserve(Index size) {
    if (size > capacity_ || !data_) {
      const size_t bytes = (size / 16 + 1) * 64;
      data_.reset(static_cast<float*>(std::aligned_alloc(64, bytes)));
      if (!data_) throw std::bad_alloc();
      advise_huge_pages(data_.get(), bytes);
      capacity_ = size;
    }
    return data_.get();
  }
  operator float*() const { return data_.get(); }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> data_;
  Index capacity_ = 0;
};

// torch_parallel_for from torch's stable C interface, and the calling thread's torch.get_num_threads().
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
inline ParallelFor torch_parallel_for = nullptr;
inline thread_local Index thread_count = 1;

// At most one partition per thread and task. `work` counts scalar operations; small jobs run on one thread.
inline Index choose_partition_count(Index task_count, Index work) {
  return std::max<Index>(1, std::min({thread_count, task_count, work / 32768}));
}

// Tiny softmax weights make subnormal products, which x86 computes a hundred times slower.
struct FlushSubnormals {
#if defined(__SSE2__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// Runs body(partition) in parallel. Results depend on `partition_count`, never on thread scheduling.
template <class Body>
void parallel(Index partition_count, Body body) {
  struct Job {
    Body& body;
    std::atomic<bool> out_of_memory{false};
  } job{body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    [[maybe_unused]] const FlushSubnormals flush;
    try {
      for (Index partition = begin; partition < end; ++partition) job.body(partition);
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  if (partition_count == 1) {
    run(0, 1, &job);
  } else if (torch_parallel_for(0, partition_count, 1, run, &job) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

template <class Body>
void parallel_rows(Index rows, Index work, Body body) {
  const Index partition_count = choose_partition_count(rows, work);
  parallel(partition_count, [&](Index partition) {
    const Range range = partition_range(rows, partition, partition_count);
    for (Index row = range.begin; row < range.end; ++row) body(row);
  });
}

// Runs body(segments) on each partition of the segments of `offsets`.
template <class Body>
void parallel_segments(Indices offsets, Index work, Body body) {
  const Index partition_count = choose_partition_count(offsets.rows() - 1, work);
  parallel(partition_count, [&](Index partition) { body(partition_segments(offsets, partition, partition_count)); });
}

// Per-partition sums, held in double to limit rounding error and reduced in a fixed order.
class PartialSums {
 public:
  PartialSums(Index partition_count, Index size) : sums_(partition_count * size), size_(size) {}

  // Adds `accumulator` to the partition's sum and zeroes it.
  void flush(Index partition, float* accumulator) {
    for (Index i = 0; i < size_; ++i) sums_[partition * size_ + i] += std::exchange(accumulator[i], 0.0f);
  }
  double total(Index i) const {
    double total = 0;
    for (; i < Index(sums_.size()); i += size_) total += sums_[i];
    return total;
  }

 private:
  std::vector<double> sums_;
  Index size_;
};

}  // namespace fastsess
