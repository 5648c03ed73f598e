// Row-wise L2 normalization.
#pragma once

#include "dense.h"

namespace fastsess {

constexpr float kMinNorm = 1e-12f;

inline float compute_norm(const float* x, Index width) { return std::sqrt(dot(x, x, width)); }
inline float invert_norm(float norm) { return 1 / std::max(norm, kMinNorm); }

// Vector-Jacobian product of scale · x / norm.
inline void normalize_row_vjp(float* dx, const float* x, float norm, const float* grad, float scale, Index width) {
  const float inverse = invert_norm(norm),
              radial_component = norm < kMinNorm ? 0 : dot(grad, x, width) * inverse * inverse;
  for_lanes(width, [&](Index i, auto lanes) {
    lanes.store(dx + i, (lanes.load(grad + i) - lanes.load(x + i) * radial_component) * (scale * inverse));
  });
}

inline void normalize_forward(Floats x, float scale, Output out, Output norm) {
  parallel_rows(x.rows(), 2 * x.size(), [&](Index row) {
    norm[row] = compute_norm(x.row(row), x.row_size());
    copy_scaled(out.row(row), x.row(row), scale * invert_norm(norm[row]), x.row_size());
  });
}

inline void normalize_backward(Floats x, Floats norm, Floats grad, float scale, Output dx) {
  parallel_rows(x.rows(), 3 * x.size(), [&](Index row) {
    normalize_row_vjp(dx.row(row), x.row(row), norm[row], grad.row(row), scale, x.row_size());
  });
}

}  // namespace fastsess
