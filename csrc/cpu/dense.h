// Dense primitives: vector operations, transposes and the GEMM that every kernel uses.
#pragma once

#include "runtime.h"

namespace fastsess {

inline float dot(const float* a, const float* b, Index n) {
  Vec total{};
  for_lanes(n, [&](Index i, auto lanes) { total += lanes.load(a + i) * lanes.load(b + i); });
  return reduce_sum(total);
}

inline void copy_scaled(float* to, const float* from, float scale, Index n) {
  for_lanes(n, [&](Index i, auto lanes) { lanes.store(to + i, lanes.load(from + i) * scale); });
}

inline void add_scaled(float* to, const float* from, float scale, Index n) {
  for_lanes(n, [&](Index i, auto lanes) { lanes.store(to + i, lanes.load(to + i) + lanes.load(from + i) * scale); });
}

// Fills pad_to_lanes(n) floats.
inline void copy_padded(float* to, const float* from, Index n) {
  for_lanes(n, [&](Index i, auto lanes) { store(to + i, lanes.load(from + i)); });
}

// to[c · stride + r] = get_row(r)[c], with zeros for r from `rows` up to pad_to_lanes(rows).
template <class GetRow>
void pack_transposed(float* to, Index stride, Index rows, Index width, GetRow get_row) {
  for (Index first = 0; first < rows; first += kLanes) {
    const Index valid_rows = std::min<Index>(kLanes, rows - first);
    const float* from[kLanes];
    for (int r = 0; r < kLanes; ++r) from[r] = get_row(first + (r < valid_rows ? r : 0));
    for_lanes(width, [&](Index column, auto lanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) block[r] = r < valid_rows ? lanes.load(from[r] + column) : Vec{};
      transpose(block);
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c)
        if (column + c < width) store(to + (column + c) * stride + first, block[c]);
    });
  }
}

// to[r · width + c] (+)= from[c · stride + r]. `from` holds pad_to_lanes(rows) readable floats per row.
inline void unpack_transposed(float* to, Index rows, Index width, const float* from, Index stride, bool accumulate) {
  for (Index first = 0; first < rows; first += kLanes) {
    for_lanes(width, [&](Index column, auto lanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c)
        block[c] = column + c < width ? load(from + (column + c) * stride + first) : Vec{};
      transpose(block);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        if (first + r >= rows) continue;
        float* address = to + (first + r) * width + column;
        lanes.store(address, accumulate ? block[r] + lanes.load(address) : block[r]);
      }
    });
  }
}

// Memory to prefetch into L2. The GEMM interleaves the prefetches with its arithmetic.
struct PrefetchRange {
  const void* data = nullptr;
  Index floats = 0;
};

// c[m, n] (+)= a[m, k] · b[k, n]. Entries of a are broadcast, so a may have any strides; n is a multiple of kLanes.
struct GemmParams {
  Index m, n, k;
  const float* a;
  Index a_row_stride, a_column_stride;
  const float* b;
  Index b_row_stride;
  float* c;
  Index c_row_stride;
  bool accumulate = false;
  PrefetchRange prefetch_ranges[2] = {};
};

namespace detail {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // 32 registers with AVX-512, otherwise 16

struct Prefetcher {
  uintptr_t next[2];
  Index step[2];
};

template <int Rows, int Vectors>
__attribute__((noinline)) void gemm_microkernel(const GemmParams& p, Index row, Index column, Prefetcher& prefetcher) {
  Vec total[Rows][Vectors] = {};
  const float *a = p.a + row * p.a_row_stride, *b = p.b + column;
  const Index a_row_stride = p.a_row_stride, a_column_stride = p.a_column_stride, b_row_stride = p.b_row_stride;
  Prefetcher local_prefetcher = prefetcher;
  for (Index k = p.k; k > 0; --k, a += a_column_stride, b += b_row_stride) {
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a[r * a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) total[r][v] += left * right[v];
    }
    if constexpr (Rows == kTileRows) {
      __builtin_prefetch(reinterpret_cast<const void*>(local_prefetcher.next[0] += local_prefetcher.step[0]), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(local_prefetcher.next[1] += local_prefetcher.step[1]), 0, 2);
    }
  }
  prefetcher = local_prefetcher;
  float* c = p.c + row * p.c_row_stride + column;
  const Index c_row_stride = p.c_row_stride;
  const bool accumulate = p.accumulate;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* address = c + r * c_row_stride + v * kLanes;
      store(address, accumulate ? total[r][v] + load(address) : total[r][v]);
    }
  }
}

template <int Rows, int Vectors>
void gemm_panel(const GemmParams& p, Index row, Index column, Prefetcher& prefetcher) {
  for (; row + Rows <= p.m; row += Rows) gemm_microkernel<Rows, Vectors>(p, row, column, prefetcher);
  if constexpr (Rows > 1) gemm_panel<Rows - 1, Vectors>(p, row, column, prefetcher);
}

template <int Vectors>
void gemm_panels(const GemmParams& p, Index column, Prefetcher& prefetcher) {
  for (; column + Vectors * kLanes <= p.n; column += Vectors * kLanes)
    gemm_panel<kTileRows, Vectors>(p, 0, column, prefetcher);
  if constexpr (Vectors > 1) gemm_panels<Vectors - 1>(p, column, prefetcher);
}

}  // namespace detail

// Every entry of c is summed in order of k, so equal rows and columns give bit-identical results.
inline void gemm(const GemmParams& p) {
  const Index steps = p.m / detail::kTileRows * ceil_div(p.n, detail::kTileVectors * kLanes) * p.k;
  detail::Prefetcher prefetcher;
  for (int i = 0; i < 2; ++i) {
    const PrefetchRange& prefetch_ranges = p.prefetch_ranges[i];
    prefetcher.next[i] = uintptr_t(prefetch_ranges.floats ? prefetch_ranges.data : p.b);
    prefetcher.step[i] = std::min<Index>(64, ceil_div(4 * prefetch_ranges.floats, std::max<Index>(1, steps)));
  }
  detail::gemm_panels<detail::kTileVectors>(p, 0, prefetcher);
}

}  // namespace fastsess
