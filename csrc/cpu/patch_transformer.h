// Attention over the patches of short series, vectorized across series: one SIMD lane per series.
#pragma once

#include "dense.h"

namespace fastsess {

struct PatchShape {
  Index length, patch, stride, patches, width, heads, outputs;

  PatchShape(Floats series, Floats folded, Floats head, Index patch, Index stride, Index heads)
      : length(series.row_size()),
        patch(patch),
        stride(stride),
        patches(folded.rows() - patch),
        width(folded.row_size() / 3),
        heads(heads),
        outputs(head.row_size()) {}

  Index head_width() const { return width / heads; }
  Index get_series_index(Index p, Index i) const {
    return std::min(p * stride + i, length - 1);
  }  // pads with the last value
  Index count_groups(Floats series) const { return ceil_div(series.rows(), kLanes); }
  Index choose_partitions(Floats series) const {
    return choose_partition_count(count_groups(series), series.rows() * patches * width * 4);
  }
};

// `Width` is the head width if known at compile time, which unrolls the loops over it, or 0 otherwise.
template <int Width>
class PatchGroup : PatchShape {
 public:
  std::vector<Vec> series, attended;  // [length], [patches, width]

  PatchGroup(const PatchShape& shape, Floats folded)
      : PatchShape(shape),
        series(length),
        attended(patches * width),
        folded_(folded),
        runtime_head_width_(head_width()),
        scale_(1 / std::sqrt(float(get_head_width()))),
        qkv_(3 * patches * get_head_width()),
        dqkv_(qkv_.size()),
        weights_(patches),
        dlogits_(patches) {}

  static float* as_floats(std::vector<Vec>& vectors) { return reinterpret_cast<float*>(vectors.data()); }

  static Range pack(std::vector<Vec>& to, Floats source, Index group) {
    const Range rows{group * kLanes, std::min(source.rows(), (group + 1) * kLanes)};
    pack_transposed(as_floats(to), kLanes, rows.size(), source.row_size(),
                    [&](Index i) { return source.row(rows.begin + i); });
    return rows;
  }

  // Fills `attended`. Given its gradient, also adds to dseries [length] and dfolded [patch + patches, 3·width].
  void attend(const Vec* dattended = nullptr, Vec* dseries = nullptr, Vec* dfolded = nullptr) {
    for (Index head = 0; head < heads; ++head) {
      project(head);
      if (dattended) std::fill(dqkv_.begin(), dqkv_.end(), Vec{});
      for (Index p = 0; p < patches; ++p) {
        compute_weights(p);
        compute_weighted_sum(&attended[p * width + head * get_head_width()], weights_.data(), get_qkv_row(qkv_, 2, 0));
        if (dattended) attend_backward(p, dattended + p * width + head * get_head_width());
      }
      if (dattended) project_backward(head, dseries, dfolded);
    }
  }

 private:
  const Floats folded_;
  const Index runtime_head_width_;
  const float scale_;
  std::vector<Vec> qkv_, dqkv_;         // [3, patches, head width] of the current head
  std::vector<Vec> weights_, dlogits_;  // [patches] of the current query

  Index get_head_width() const { return Width ? Width : runtime_head_width_; }
  Vec* get_qkv_row(std::vector<Vec>& qkv, Index qkv_index, Index p) const {
    return &qkv[(qkv_index * patches + p) * get_head_width()];
  }

  static Vec dot_lanes(const Vec* a, const Vec* b, Index n) {
    Vec even{}, odd{};
    Index i = 0;
    for (; i + 1 < n; i += 2) even += a[i] * b[i], odd += a[i + 1] * b[i + 1];
    return (i < n ? even + a[i] * b[i] : even) + odd;
  }

  // Calls body(q, k or v of patch p, p, their first column in `folded`).
  template <class Body>
  void for_projections(std::vector<Vec>& qkv, Index head, Body body) {
    for (Index qkv_index = 0; qkv_index < 3; ++qkv_index)
      for (Index p = 0; p < patches; ++p)
        body(get_qkv_row(qkv, qkv_index, p), p, qkv_index * width + head * get_head_width());
  }

  void project(Index head) {
    for_projections(qkv_, head, [&](Vec* __restrict out, Index p, Index column) {
      for (Index c = 0; c < get_head_width(); ++c) out[c] = splat(folded_.row(patch + p)[column + c]);
      for (Index i = 0; i < patch; ++i) {
        const Vec value = series[get_series_index(p, i)];
        const float* weight = folded_.row(i) + column;
        for (Index c = 0; c < get_head_width(); ++c) out[c] += value * weight[c];
      }
    });
  }

  void project_backward(Index head, Vec* dseries, Vec* dfolded) {
    for_projections(dqkv_, head, [&](const Vec* __restrict gradient, Index p, Index column) {
      for (Index c = 0; c < get_head_width(); ++c) dfolded[(patch + p) * 3 * width + column + c] += gradient[c];
      for (Index i = 0; i < patch; ++i) {
        const Vec value = series[get_series_index(p, i)];
        const float* weight = folded_.row(i) + column;
        Vec dvalue{}, *dweight = dfolded + i * 3 * width + column;
        for (Index c = 0; c < get_head_width(); ++c) dvalue += gradient[c] * weight[c];
        for (Index c = 0; c < get_head_width(); ++c) dweight[c] += gradient[c] * value;
        dseries[get_series_index(p, i)] += dvalue;
      }
    });
  }

  // out = Σ_j weights[j] · rows[j]
  void compute_weighted_sum(Vec* __restrict out, const Vec* __restrict weights, const Vec* __restrict rows) const {
    for (Index c = 0; c < get_head_width(); ++c) out[c] = Vec{};
    for (Index j = 0; j < patches; ++j)
      for (Index c = 0; c < get_head_width(); ++c) out[c] += weights[j] * rows[j * get_head_width() + c];
  }

  void compute_weights(Index p) {
    Vec max_logit = splat(kLowest), total{};
    for (Index j = 0; j < patches; ++j)
      max_logit = maximum(max_logit,
                          weights_[j] = dot_lanes(get_qkv_row(qkv_, 0, p), get_qkv_row(qkv_, 1, j), get_head_width()));
    for (Vec& weight : weights_) total += weight = exp((weight - max_logit) * scale_);
    total = 1.0f / total;
    for (Vec& weight : weights_) weight *= total;
  }

  void attend_backward(Index p, const Vec* __restrict dout) {
    for (Index j = 0; j < patches; ++j) dlogits_[j] = dot_lanes(dout, get_qkv_row(qkv_, 2, j), get_head_width());
    const Vec mean_dweight = dot_lanes(dlogits_.data(), weights_.data(), patches), *q = get_qkv_row(qkv_, 0, p);
    for (Index j = 0; j < patches; ++j) {
      const Vec weight = weights_[j], dlogit = dlogits_[j] = weight * (dlogits_[j] - mean_dweight) * scale_;
      Vec *dk = get_qkv_row(dqkv_, 1, j), *dv = get_qkv_row(dqkv_, 2, j);
      for (Index c = 0; c < get_head_width(); ++c) dk[c] += dlogit * q[c], dv[c] += weight * dout[c];
    }
    compute_weighted_sum(get_qkv_row(dqkv_, 0, p), dlogits_.data(), get_qkv_row(qkv_, 1, 0));
  }
};

template <class Body>
void with_patch_group(const PatchShape& shape, Floats folded, Body body) {
  switch (shape.head_width()) {
    case 4:
      return body(PatchGroup<4>(shape, folded));
    case 8:
      return body(PatchGroup<8>(shape, folded));
    case 16:
      return body(PatchGroup<16>(shape, folded));
    default:
      return body(PatchGroup<0>(shape, folded));
  }
}

// Runs body(partition, workspace) for each partition.
template <class Body>
void parallel_groups(Index partition_count, const PatchShape& shape, Floats folded, Body body) {
  parallel(partition_count,
           [&](Index partition) { with_patch_group(shape, folded, [&](auto group) { body(partition, group); }); });
}

inline void patch_forward(Floats series, Floats folded, Floats head, Index patch, Index stride, Index heads,
                          Output out) {
  const PatchShape shape(series, folded, head, patch, stride, heads);
  const Index partition_count = shape.choose_partitions(series), outputs = shape.outputs;
  parallel_groups(partition_count, shape, folded, [&](Index partition, auto& group) {
    Buffer result(outputs * kLanes);
    const Range thread_range = partition_range(shape.count_groups(series), partition, partition_count);
    for (Index g = thread_range.begin; g < thread_range.end; ++g) {
      const Range rows = group.pack(group.series, series, g);
      group.attend();
      for (Index p = 0; p < shape.patches; ++p)  // one patch per GEMM: shorter sums have less rounding error
        gemm({outputs, kLanes, shape.width, head.row(p * shape.width), 1, outputs,
              group.as_floats(group.attended) + p * shape.width * kLanes, kLanes, result, kLanes, p > 0});
      unpack_transposed(out.row(rows.begin), rows.size(), outputs, result, kLanes, false);
    }
  });
}

inline void patch_backward(Floats series, Floats folded, Floats head, Floats grad, Index patch, Index stride,
                           Index heads, Output dseries, Output dfolded, Output dhead) {
  const PatchShape shape(series, folded, head, patch, stride, heads);
  const Index partition_count = shape.choose_partitions(series), outputs = shape.outputs, flat_width = head.rows(),
              padded_stride = pad_to_lanes(outputs);
  PartialSums dfolded_sums(partition_count, folded.size()), dhead_sums(partition_count, flat_width * padded_stride);
  parallel_groups(partition_count, shape, folded, [&](Index partition, auto& group) {
    std::vector<Vec> upstream(outputs), dattended(flat_width), dvalues(shape.length), dfolded_lanes(folded.size());
    Buffer grad_rows(kLanes * padded_stride), dfolded_accumulator(folded.size()),
        dhead_accumulator(flat_width * padded_stride);
    const Range thread_range = partition_range(shape.count_groups(series), partition, partition_count);
    for (Index g = thread_range.begin; g < thread_range.end; ++g) {
      const Range rows = group.pack(group.series, series, g);
      group.pack(upstream, grad, g);
      gemm({flat_width, kLanes, outputs, head.data, outputs, 1, group.as_floats(upstream), kLanes,
            group.as_floats(dattended), kLanes});
      std::fill(dvalues.begin(), dvalues.end(), Vec{});
      group.attend(dattended.data(), dvalues.data(), dfolded_lanes.data());
      unpack_transposed(dseries.row(rows.begin), rows.size(), shape.length, group.as_floats(dvalues), kLanes, false);
      for (Index i = 0; i < rows.size(); ++i)
        copy_padded(grad_rows + i * padded_stride, grad.row(rows.begin + i), outputs);
      gemm({flat_width, padded_stride, rows.size(), group.as_floats(group.attended), kLanes, 1, grad_rows,
            padded_stride, dhead_accumulator, padded_stride, true});
      if (g % 16 != 15 && g + 1 != thread_range.end) continue;
      for (Index i = 0; i < folded.size(); ++i)
        dfolded_accumulator[i] = reduce_sum(std::exchange(dfolded_lanes[i], Vec{}));
      dfolded_sums.flush(partition, dfolded_accumulator);
      dhead_sums.flush(partition, dhead_accumulator);
    }
  });
  for (Index i = 0; i < dfolded.size(); ++i) dfolded[i] = dfolded_sums.total(i);
  for (Index get_qkv_row = 0; get_qkv_row < flat_width; ++get_qkv_row)
    for (Index i = 0; i < outputs; ++i) dhead.row(get_qkv_row)[i] = dhead_sums.total(get_qkv_row * padded_stride + i);
}

}  // namespace fastsess
