// Sparse-dense products (SpMM) with a CSR matrix or its transpose.
#pragma once

#include "dense.h"

namespace fastsess {

template <class T>
void prefetch(const T* data, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(data + i, 0, 2);
}

struct SparseRows {
  Indices offsets, columns;
  Floats values;
  Indices selected;

  Index count() const { return selected ? selected.rows() : offsets.rows() - 1; }
  Index get_matrix_row(Index i) const { return selected ? selected[i] : i; }
  Range entries(Index i) const { return {offsets[get_matrix_row(i)], offsets[get_matrix_row(i) + 1]}; }
};

// The rows of x, with an aligned copy of one window of them. Vector loads that cross a cache line are slow,
// so frequently read rows are copied.
class Window {
 public:
  const Index width, stride;
  const Index capacity;  // rows in 512 KB

  explicit Window(Floats x)
      : width(x.row_size()),
        stride(pad_to_lanes(width)),
        capacity(std::max<Index>(256, (128 << 10) / (stride + 1))),
        x_(x) {}

  void cache_from(Index first) {
    if (width == stride && uintptr_t(x_.data) % sizeof(Vec) == 0) return;
    first_ = first, count_ = std::min(capacity, x_.rows() - first);
    copy_.reserve(count_ * stride);
    for (Index i = 0; i < count_; ++i) {
      prefetch(x_.row(first + i) + 1024, width);
      copy_padded(copy_ + i * stride, x_.row(first + i), width);
    }
  }

  // Contiguous rows with one base pointer and stride: before the cached window, inside it, or after it.
  struct Region {
    Range rows;
    const float* data;
    Index stride;
  };
  Region get_region(Index i) const {
    const Index last = first_ + count_;
    if (i >= last) return {{last, x_.rows()}, x_.row(last), width};
    return i < first_ ? Region{{0, first_}, x_.data, width} : Region{{first_, last}, copy_, stride};
  }

 private:
  const Floats x_;
  Index first_ = 0, count_ = 0;
  Buffer copy_;
};

struct Gather {
  const SparseRows& a;
  const Window& x;
  float alpha;

  // out = alpha · Σ values[e] · x[columns[e]] + beta · addend. Returns the first entry whose column is ≥ `limit`.
  Index operator()(Range entries, Index limit, const float* addend, float beta, float* out) const {
    Index end = entries.end;
    for (Index i = 0; i < x.width; i += 8 * kLanes)
      end = gather_strip(entries, limit, i, std::min<Index>(8 * kLanes, x.width - i), addend ? addend + i : nullptr,
                         beta, out + i);
    return end;
  }

  // Computes a strip of output columns that fits in registers.
  template <int Vectors = 8>
  Index gather_strip(Range entries, Index limit, Index first, Index width, const float* addend, float beta,
                     float* out) const {
    if constexpr (Vectors > 1) {
      if (width <= (Vectors - 1) * kLanes)
        return gather_strip<Vectors - 1>(entries, limit, first, width, addend, beta, out);
    }
    const MaskedLanes tail{int(width - (Vectors - 1) * kLanes)};
    const auto for_each_vector = [&](auto body) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors - 1; ++v) body(v, FullLanes{});
      body(Vectors - 1, tail);
    };
    Vec total[Vectors] = {};
    Index e = entries.begin;
    const Index* columns = a.columns.data;
    const float* values = a.values.data;
    // Entries are processed region by region, which keeps that branch out of the inner loop.
    while (e < entries.end && columns[e] < limit) {
      const Window::Region region = x.get_region(columns[e]);
      const uint64_t count = std::min(region.rows.end, limit) - region.rows.begin;
      for (uint64_t i; e < entries.end && (i = columns[e] - region.rows.begin) < count; ++e) {
        const float *row = region.data + i * region.stride + first, value = values[e];
        for_each_vector([&](int v, auto lanes) { total[v] += lanes.load(row + v * kLanes) * value; });
      }
    }
    for_each_vector([&](int v, auto lanes) {
      const Vec scaled = total[v] * alpha;
      lanes.store(out + v * kLanes, addend ? scaled + lanes.load(addend + v * kLanes) * beta : scaled);
    });
    return e;
  }
};

constexpr Index kSumBlockSize = 256;  // blocked summation limits a hub's rounding error
constexpr Index kMinReadsPerRow = 4;  // below this, copying a window costs more than it saves

// A row with at least the returned number of entries is a hub. Every hub's sum is loaded and stored once per window,
// so if the sums would not stay in the L2 cache, only the rows that need blocked summation are hubs.
inline Index get_min_hub_entries(const SparseRows& a, Index window_capacity) {
  constexpr Index kMinHubEntries = 64;
  Index hub_count = 0;
  for (Index i = 0; i < a.count(); ++i) hub_count += a.entries(i).size() >= kMinHubEntries;
  return hub_count <= 2 * window_capacity ? kMinHubEntries : kSumBlockSize + 1;
}

// Caches the window that the non-hub rows read most often, estimated from a sample.
inline void cache_most_read_window(Window& x, const SparseRows& a, Index read_count, Index min_hub_entries) {
  if (read_count < kMinReadsPerRow * x.capacity) return;
  std::vector<Index> sample;
  for (Index i = 0; i < a.count(); i += ceil_div(a.count(), 256))
    if (const Range entries = a.entries(i); entries.size() && entries.size() < min_hub_entries)
      sample.push_back(a.columns[entries.begin + sample.size() % entries.size()]);
  std::sort(sample.begin(), sample.end());
  Index max_reads = 0, first = 0;
  for (auto from = sample.begin(); from != sample.end(); ++from)
    if (const Index window_reads = std::lower_bound(from, sample.end(), *from + x.capacity) - from;
        window_reads > max_reads)
      max_reads = window_reads, first = *from;
  if (max_reads && read_count * max_reads >= kMinReadsPerRow * x.capacity * Index(sample.size())) x.cache_from(first);
}

inline void sparse_gather(Floats x, Indices offsets, Indices columns, Floats values, Indices rows, float alpha,
                          Floats addend, float beta, Output out) {
  const SparseRows a{offsets, columns, values, rows};
  const Index min_hub_entries = get_min_hub_entries(a, Window(x).capacity);
  const auto get_addend = [&](Index i) { return addend ? addend.row(a.get_matrix_row(i)) : nullptr; };
  std::vector<Index> hubs, hub_offsets{0};
  Index short_entries = 0;
  for (Index i = 0; i < a.count(); ++i) {
    const Index entries = a.entries(i).size();
    if (entries < min_hub_entries)
      short_entries += entries;
    else
      hubs.push_back(i), hub_offsets.push_back(hub_offsets.back() + entries);
  }
  const Index work = short_entries + hub_offsets.back() + a.count(),
              partition_count = choose_partition_count(a.count(), work * x.row_size());
  const Index hub_parts = ceil_div(partition_count * hub_offsets.back(), std::max<Index>(1, work));
  const Index block = std::clamp<Index>(a.count() / (4 * partition_count), 1, 256);
  std::atomic<Index> next_row{0};  // dynamic scheduling: a row's result is independent of its thread

  parallel(partition_count, [&](Index partition) {
    Window window(x);
    const Gather gather{a, window, alpha};
    if (partition < hub_parts) {
      // Hubs read most of x. Iterating over windows in the outer loop loads each window once for all hubs.
      const Range thread_range =
          partition_segments({hub_offsets.data(), {Index(hub_offsets.size()), 1, 1}, true}, partition, hub_parts);
      std::vector<Range> remaining_entries;
      for (Index h = thread_range.begin; h < thread_range.end; ++h) {
        remaining_entries.push_back(a.entries(hubs[h]));
        gather({}, 0, get_addend(hubs[h]), beta, out.row(hubs[h]));
      }
      for (Index first = 0; first < x.rows(); first += window.capacity) {
        if (hub_offsets[thread_range.end] - hub_offsets[thread_range.begin] >= kMinReadsPerRow * x.rows())
          window.cache_from(first);
        const Index limit = first + window.capacity;
        for (Index h = thread_range.begin; h < thread_range.end; ++h) {
          float* total = out.row(hubs[h]);
          Range& entries = remaining_entries[h - thread_range.begin];
          if (h + 2 < thread_range.end) {
            const Index next_entry = remaining_entries[h + 2 - thread_range.begin].begin;
            prefetch(columns.data + next_entry, 64), prefetch(values.data + next_entry, 64);
          }
          while (entries.size() && columns[entries.begin] < limit)
            entries.begin =
                gather({entries.begin, std::min(entries.end, entries.begin + kSumBlockSize)}, limit, total, 1, total);
        }
      }
    }
    cache_most_read_window(window, a, short_entries / partition_count, min_hub_entries);
    for (Index begin; (begin = next_row.fetch_add(block)) < a.count();)
      for (Index i = begin; i < std::min(a.count(), begin + block); ++i) {
        if (i + 2 < a.count() && addend) prefetch(get_addend(i + 2), x.row_size());
        if (i + 2 < a.count()) prefetch(out.row(i + 2), x.row_size());
        if (const Range entries = a.entries(i); entries.size() < min_hub_entries)
          gather(entries, x.rows(), get_addend(i), beta, out.row(i));
      }
  });
}

// Each thread scans all entries and accumulates only its own output rows, so the summation order is fixed.
inline void sparse_scatter(Floats x, Indices offsets, Indices columns, Floats values, Indices rows, float alpha,
                           Output out) {
  const SparseRows a{offsets, columns, values, rows};
  const Index width = x.row_size(), partition_count = choose_partition_count(out.rows(), out.size() + x.size());
  parallel(partition_count, [&](Index partition) {
    const Range thread_range = partition_range(out.rows(), partition, partition_count);
    std::fill(out.row(thread_range.begin), out.row(thread_range.end), 0.0f);
    for (Index i = 0; i < a.count(); ++i) {
      const Range entries = a.entries(i);
      for (Index e = entries.begin; e < entries.end; ++e)
        if (columns[e] >= thread_range.begin && columns[e] < thread_range.end)
          add_scaled(out.row(columns[e]), x.row(i), alpha * values[e], width);
    }
  });
}

}  // namespace fastsess
