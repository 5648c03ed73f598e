// The alignment loss: the mean squared distance between the normalized rows of two matrices.
#pragma once

#include <numeric>

#include "normalize.h"

namespace fastsess {

struct RowPair {
  const float *x, *y;
  Index width;
  float x_norm = compute_norm(x, width), y_norm = compute_norm(y, width);

  // Each product is rounded before the subtraction, so equal rows give exactly 0. A fused multiply-add would not.
  void write_difference(float* difference, float* workspace) const {
    copy_scaled(difference, x, invert_norm(x_norm), width), copy_scaled(workspace, y, invert_norm(y_norm), width);
    add_scaled(difference, workspace, -1, width);
  }
};

// Calls body(row, pair, x̂ − ŷ) for each row.
template <class Body>
void for_each_difference(Floats x, Floats y, Index partition_count, Body body) {
  const Index width = x.row_size(), stride = pad_to_lanes(width);
  parallel(partition_count, [&](Index partition) {
    const Range rows = partition_range(x.rows(), partition, partition_count);
    Buffer difference(2 * stride);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const RowPair pair{x.row(row), y.row(row), width};
      pair.write_difference(difference, difference + stride);
      body(row, pair, difference);
    }
  });
}

inline void alignment_forward(Floats x, Floats y, Output out) {
  std::vector<float> distances(x.rows());
  for_each_difference(x, y, choose_partition_count(x.rows(), 4 * x.size()),
                      [&](Index row, const RowPair& pair, const float* difference) {
                        distances[row] = dot(difference, difference, pair.width);
                      });
  out[0] = std::accumulate(distances.begin(), distances.end(), 0.0) / std::max<Index>(1, x.rows());
}

inline void alignment_backward(Floats x, Floats y, Floats grad, Output dx, Output dy) {
  const float scale = 2 * grad[0] / std::max<Index>(1, x.rows());
  for_each_difference(x, y, choose_partition_count(x.rows(), 8 * x.size()),
                      [&](Index row, const RowPair& pair, const float* difference) {
                        normalize_row_vjp(dx.row(row), pair.x, pair.x_norm, difference, scale, pair.width);
                        normalize_row_vjp(dy.row(row), pair.y, pair.y_norm, difference, -scale, pair.width);
                      });
}

}  // namespace fastsess
