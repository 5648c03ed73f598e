// out = (alpha · A x + beta · addend)[rows] for a CSR matrix A, balanced for hub rows.
//
// The entries are split into fixed-size chunks. One step sums each chunk that lies entirely within a row, and the next
// adds a row's chunk sums to its remaining entries. Threads of a step share no data and use no atomics, so the result
// is deterministic, and a loop on the host can emulate a launch.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PER_THREAD __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#else
#define PER_THREAD inline
#define UNROLLED
#endif

namespace fastsess::cuda {

constexpr int64_t kChunk = 128;
constexpr int kLoadsInFlight = 8;  // loads that a thread issues before it uses the first

// What fastsess/ops/runtime/cuda.py passes. x, addend and out hold the element type.
struct Gather {
  const void* x;
  const int64_t* offsets;
  const int64_t* columns;
  const float* values;
  const int64_t* rows;  // null for all rows
  const void* addend;   // may be null
  void* out;
  float* chunk_sums;  // workspace [n_entries / kChunk, width]
  uint8_t* selected_mask;    // workspace [n_rows] of zeros; null with no `rows` or no chunk
  int64_t n_rows, n_entries, n_out, width;
  float alpha, beta;
};

// N adjacent features, loaded or stored with one vector access.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <class T, int N>
PER_THREAD Pack<T, N> read(const void* matrix, int64_t element) {
  return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(matrix) + element);
}

template <class T, int N>
PER_THREAD void add_scaled(Pack<float, N>& total, float weight, const Pack<T, N>& term) {
  UNROLLED
  for (int i = 0; i < N; ++i) total.at[i] += weight * static_cast<float>(term.at[i]);
}

// Adds Σ values[e] · x[columns[e]] over a range of entries, or Σ chunk_sums[e] over a range of chunks.
template <class T, bool OfEntries, int N>
PER_THREAD void add_range(Pack<float, N>& total, const Gather& g, int64_t start, int64_t stop, int64_t feature) {
  for (; start < stop; start += kLoadsInFlight) {
    Pack<T, N> terms[kLoadsInFlight] = {};
    float weights[kLoadsInFlight] = {};
    UNROLLED
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (start + i >= stop) continue;
      const int64_t source = OfEntries ? g.columns[start + i] : start + i;
      terms[i] = read<T, N>(OfEntries ? g.x : g.chunk_sums, source * g.width + feature);
      weights[i] = OfEntries ? g.values[start + i] : 1.0f;
    }
    Pack<float, N> group = {};  // blocked summation also limits a long row's rounding error
    UNROLLED
    for (int i = 0; i < kLoadsInFlight; ++i) add_scaled(group, weights[i], terms[i]);
    add_scaled(total, 1.0f, group);
  }
}

// One thread per selected row, so that the chunks of other rows can be skipped.
struct MarkSelectedRows {
  static PER_THREAD void run(const Gather& g, int64_t thread) { g.selected_mask[g.rows[thread]] = 1; }
};

// One thread per N features of a chunk.
template <class T, int N>
struct SumChunks {
  static PER_THREAD void run(const Gather& g, int64_t thread) {
    const int64_t start = thread * N / g.width * kChunk, feature = thread * N % g.width;
    int64_t row = 0;
    for (int64_t span = g.n_rows; span > 1; span -= span / 2) {
      if (g.offsets[row + span / 2] <= start) row += span / 2;
    }
    if (start + kChunk > g.offsets[row + 1] || (g.selected_mask && !g.selected_mask[row])) return;
    Pack<float, N> total = {};
    add_range<T, true>(total, g, start, start + kChunk, feature);
    reinterpret_cast<Pack<float, N>*>(g.chunk_sums)[thread] = total;
  }
};

// One thread per N features of a row of the output.
template <class T, int N>
struct SumRows {
  static PER_THREAD void run(const Gather& g, int64_t thread) {
    const int64_t output_row = thread * N / g.width, feature = thread * N % g.width,
                  row = g.rows ? g.rows[output_row] : output_row;
    const int64_t start = g.offsets[row], stop = g.offsets[row + 1];
    const int64_t first_chunk = (start + kChunk - 1) / kChunk, last_chunk = stop / kChunk;
    const bool is_hub = first_chunk < last_chunk;
    Pack<float, N> total = {}, scaled = {};
    add_range<T, true>(total, g, start, is_hub ? first_chunk * kChunk : stop, feature);
    if (is_hub) {
      add_range<T, true>(total, g, last_chunk * kChunk, stop, feature);
      add_range<float, false>(total, g, first_chunk, last_chunk, feature);
    }
    add_scaled(scaled, g.alpha, total);
    if (g.addend) add_scaled(scaled, g.beta, read<T, N>(g.addend, row * g.width + feature));
    Pack<T, N> result;
    UNROLLED
    for (int i = 0; i < N; ++i) result.at[i] = static_cast<T>(scaled.at[i]);
    static_cast<Pack<T, N>*>(g.out)[thread] = result;
  }
};

template <class T, int N, class Launch>
void run_steps(const Gather& g, Launch launch) {
  if (g.selected_mask) launch(MarkSelectedRows{}, g.n_out);
  launch(SumChunks<T, N>{}, g.n_entries / kChunk * g.width / N);
  launch(SumRows<T, N>{}, g.n_out * g.width / N);
}

// `launch(step, threads)` calls step.run(g, thread) for each thread, after all threads of the step before.
template <class T, class Launch>
void sparse_gather(const Gather& g, Launch launch) {
  const auto aligned = [](const void* matrix) { return reinterpret_cast<uintptr_t>(matrix) % sizeof(Pack<T, 4>) == 0; };
  if (g.width % 4 == 0 && aligned(g.x) && aligned(g.addend) && aligned(g.out)) {
    run_steps<T, 4>(g, launch);
  } else {
    run_steps<T, 1>(g, launch);
  }
}

enum class Element { float32, bfloat16, float16 };

// Queues the steps on a stream of a device. Returns CUDA's message on failure, and otherwise null.
const char* launch_sparse_gather(const Gather& g, Element element, int device, void* stream);

// Why this build cannot run on a device, such as a driver older than its runtime or a GPU before sm_80; or null.
const char* get_unsupported_reason(int device);

}  // namespace fastsess::cuda
