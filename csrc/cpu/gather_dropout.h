// Row gather with dropout. An element is kept where its random level is at least `threshold`.
#pragma once

#include "runtime.h"

namespace fastsess {

using Levels = Array<const int16_t>;

typedef int16_t LevelVec __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

inline Ints load_levels(const int16_t* from, FullLanes) {
  return __builtin_convertvector(*reinterpret_cast<const LevelVec*>(from), Ints);
}
inline Ints load_levels(const int16_t* from, MaskedLanes lanes) {
  int16_t padded[kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane) padded[lane] = lane < lanes.count ? from[lane] : 0;
  return load_levels(padded, FullLanes{});
}

template <bool Accumulate>
void copy_masked(float* to, const float* from, const int16_t* levels, int threshold, float scale, Index n) {
  for_lanes(n, [&](Index i, auto lanes) {
    const Vec masked = lanes.load(from + i) * (load_levels(levels + i, lanes) >= threshold ? splat(scale) : Vec{});
    lanes.store(to + i, Accumulate ? lanes.load(to + i) + masked : masked);
  });
}

inline void gather_dropout_forward(Floats x, Indices rows, Levels levels, int16_t threshold, float scale, Output out) {
  check_indices(rows, x.rows());
  parallel_rows(rows.rows(), 2 * out.size(), [&](Index i) {
    copy_masked<false>(out.row(i), x.row(rows[i]), levels.row(i), threshold, scale, x.row_size());
  });
}

// Each thread owns a range of dx's rows, so the order of every sum is fixed.
inline void gather_dropout_backward(Floats x, Indices rows, Levels levels, int16_t threshold, float scale, Floats grad,
                                    Output dx) {
  const Index partition_count = choose_partition_count(x.rows(), dx.size() + 2 * grad.size());
  parallel(partition_count, [&](Index partition) {
    const Range owned = partition_range(x.rows(), partition, partition_count);
    std::fill(dx.row(owned.begin), dx.row(owned.end), 0.0f);
    for (Index i = 0; i < rows.rows(); ++i)
      if (owned.contains(rows[i]))
        copy_masked<true>(dx.row(rows[i]), grad.row(i), levels.row(i), threshold, scale, x.row_size());
  });
}

}  // namespace fastsess
