// Softmax self-attention within each session, one query at a time.
#pragma once

#include "dense.h"

namespace fastsess {

// Calls body(session's rows, query row, its attention over them, scale) for every row of qkv [T, 3, D].
template <class Body>
void for_attention_rows(Floats qkv, Indices offsets, Body body) {
  const Index width = qkv.shape[2];
  const float scale = 1 / std::sqrt(float(std::max<Index>(1, width)));
  parallel_segments(offsets, 4 * qkv.size(), [&](Range sessions) {
    Buffer weights;
    for (Index s = sessions.begin; s < sessions.end; ++s) {
      const Range rows{offsets[s], offsets[s + 1]};
      const Index n = rows.size();
      weights.reserve(2 * pad_to_lanes(n));  // the second half is workspace for `body`
      for (Index query = rows.begin; query < rows.end; ++query) {
        float max_logit = kLowest;
        std::fill_n(weights + pad_to_lanes(n) - kLanes, kLanes, -kInfinity);
        for (Index j = 0; j < n; ++j)
          max_logit = std::max(max_logit, weights[j] = dot(qkv.row(query), qkv.row(rows.begin + j) + width, width));
        Vec total{};
        for (Index j = 0; j < n; j += kLanes) {
          store(weights + j, exp((load(weights + j) - max_logit) * scale));
          total += load(weights + j);
        }
        copy_scaled(weights, weights, 1 / reduce_sum(total), pad_to_lanes(n));
        body(rows, query, weights, scale);
      }
    }
  });
}

// out = Σ_j weights[j] · rows[j · stride]
inline void compute_weighted_sum(float* out, const float* weights, Index n, const float* rows, Index stride,
                                 Index width) {
  for_lanes(width, [&](Index i, auto lanes) {
    Vec total{};
    for (Index j = 0; j < n; ++j) total += lanes.load(rows + j * stride + i) * weights[j];
    lanes.store(out + i, total);
  });
}

inline void session_attention_forward(Floats qkv, Indices offsets, Output out) {
  const Index width = qkv.shape[2];
  for_attention_rows(qkv, offsets, [&](Range rows, Index query, float* weights, float) {
    compute_weighted_sum(out.row(query), weights, rows.size(), qkv.row(rows.begin) + 2 * width, 3 * width, width);
  });
}

inline void session_attention_backward(Floats qkv, Indices offsets, Floats grad, Output dqkv) {
  const Index width = qkv.shape[2];
  for_attention_rows(qkv, offsets, [&](Range rows, Index query, float* weights, float scale) {
    const Index n = rows.size();
    if (query == rows.begin) std::fill(dqkv.row(rows.begin), dqkv.row(rows.end), 0.0f);
    float *dlogits = weights + pad_to_lanes(n), mean_dweight = 0;
    for (Index j = 0; j < n; ++j) {
      dlogits[j] = dot(grad.row(query), qkv.row(rows.begin + j) + 2 * width, width);
      mean_dweight += weights[j] * dlogits[j];
    }
    for (Index j = 0; j < n; ++j) {
      dlogits[j] = weights[j] * (dlogits[j] - mean_dweight) * scale;
      add_scaled(dqkv.row(rows.begin + j) + width, qkv.row(query), dlogits[j], width);
      add_scaled(dqkv.row(rows.begin + j) + 2 * width, grad.row(query), weights[j], width);
    }
    compute_weighted_sum(dqkv.row(query), dlogits, n, qkv.row(rows.begin) + width, 3 * width, width);
  });
}

}  // namespace fastsess
