// Linear attention through the summary Σ [k̂, 1]ᵀ [v, 1]. Rows are normalized as they are packed into tiles.
#pragma once

#include "normalize.h"

namespace fastsess {

constexpr Index kDiffusionRows = 48;
constexpr float kMinMeanWeight = 1e-6f;

// Rows of one head with a 1 appended, padded to a multiple of kLanes.
struct RowTile {
  const Index width, stride;
  Buffer data;
  float norms[kDiffusionRows] = {};

  explicit RowTile(Index width) : width(width), stride(pad_to_lanes(width + 1)), data(kDiffusionRows * stride) {}
  float* row(Index i) const { return data + i * stride; }

  void pack(Floats source, Range rows, Index head, bool normalize) {
    for (Index i = 0; i < rows.size(); ++i) {
      const float* from = source.row(rows.begin + i) + head * width;
      copy_scaled(row(i), from, normalize ? invert_norm(norms[i] = compute_norm(from, width)) : 1, width);
      row(i)[width] = 1;
    }
  }

  // Backpropagates the tile's `gradient` through the normalization into `dsource`.
  void unpack_gradient(const RowTile& gradient, Floats source, Range rows, Index head, Output dsource) const {
    for (Index i = 0; i < rows.size(); ++i) {
      const Index offset = (rows.begin + i) * source.row_size() + head * width;
      normalize_row_vjp(dsource.data + offset, source.data + offset, norms[i], gradient.row(i), 1, width);
    }
  }
};

// Each head's summary and its transpose, padded to a multiple of kLanes.
struct PackedSummary {
  const Index key_width, value_width;  // D + 1 and E + 1
  Buffer row_major, transposed;

  explicit PackedSummary(Floats summary)
      : key_width(summary.shape[1]),
        value_width(summary.shape[2]),
        row_major(summary.rows() * key_width * pad_to_lanes(value_width)),
        transposed(summary.rows() * value_width * pad_to_lanes(key_width)) {
    for (Index head = 0; head < summary.rows(); ++head) {
      const auto get_row = [&](Index i) { return summary.row(head) + i * value_width; };
      for (Index i = 0; i < key_width; ++i)
        copy_padded(row_major + (head * key_width + i) * pad_to_lanes(value_width), get_row(i), value_width);
      pack_transposed(transposed + head * value_width * pad_to_lanes(key_width), pad_to_lanes(key_width), key_width,
                      value_width, get_row);
    }
  }

  // out = left · summary, or left · summaryᵀ.
  void apply(const RowTile& left, Index rows, Index head, bool transpose, RowTile& out, PrefetchRange a,
             PrefetchRange b = {}) const {
    const float* right = (transpose ? transposed : row_major) + head * (left.width + 1) * out.stride;
    gemm({rows,
          out.stride,
          left.width + 1,
          left.data,
          left.stride,
          1,
          right,
          out.stride,
          out.data,
          out.stride,
          false,
          {a, b}});
  }
};

template <class T>
PrefetchRange get_tile_prefetch(Array<T> source, Index row) {
  return {source.row(row), std::min(kDiffusionRows, source.rows() - row) * source.row_size()};
}

// Partitions row tiles across threads. If `summary` is present, accumulates leftᵀ · right over all tiles into it.
class TileLoop {
 public:
  struct Tiles {
    RowTile key, value, key_out, value_out;
    Buffer accumulator;

    void add_outer_product(const RowTile& left, const RowTile& right, Index rows, Index head, PrefetchRange a,
                           PrefetchRange b = {}) {
      float* total = accumulator + head * (left.width + 1) * right.stride;
      gemm({left.width + 1,
            right.stride,
            rows,
            left.data,
            1,
            left.stride,
            right.data,
            right.stride,
            total,
            right.stride,
            true,
            {a, b}});
    }
  };

  template <class Body>
  static void run(Index rows, const Index (&shape)[3], Output summary, Body body) {
    const Index heads = shape[0], d = shape[1] - 1, e = shape[2] - 1, tiles = ceil_div(rows, kDiffusionRows);
    const Index partition_count = choose_partition_count(tiles, rows * heads * d * e / 8),
                size = summary ? heads * (d + 1) * pad_to_lanes(e + 1) : 0;
    PartialSums sums(partition_count, size);
    parallel(partition_count, [&](Index partition) {
      Tiles workspace{RowTile(d), RowTile(e), RowTile(d), RowTile(e), Buffer(size)};
      const Range thread_range = partition_range(tiles, partition, partition_count);
      for (Index t = thread_range.begin; t < thread_range.end; ++t) {
        for (Index head = 0; head < heads; ++head)
          body(workspace, Range{t * kDiffusionRows, std::min(rows, (t + 1) * kDiffusionRows)}, head);
        if (t % 32 == 31 || t + 1 == thread_range.end) sums.flush(partition, workspace.accumulator);
      }
    });
    if (!summary) return;
    for (Index row_index = 0; row_index < heads * (d + 1); ++row_index)
      for (Index i = 0; i <= e; ++i) summary[row_index * (e + 1) + i] = sums.total(row_index * pad_to_lanes(e + 1) + i);
  }
};

inline void diffusion_summarise(Floats k, Floats v, Output summary) {
  TileLoop::run(k.rows(), summary.shape, summary, [&](TileLoop::Tiles& tiles, Range rows, Index head) {
    tiles.key.pack(k, rows, head, true);
    tiles.value.pack(v, rows, head, false);
    tiles.add_outer_product(tiles.key, tiles.value, rows.size(), head, get_tile_prefetch(k, rows.end),
                            get_tile_prefetch(v, rows.end));
  });
}

inline void diffusion_summarise_backward(Floats k, Floats v, Floats dsummary, Output dk, Output dv) {
  const PackedSummary packed(dsummary);
  const Index e = v.shape[2];
  TileLoop::run(k.rows(), dsummary.shape, {}, [&](TileLoop::Tiles& tiles, Range rows, Index head) {
    tiles.key.pack(k, rows, head, true);
    tiles.value.pack(v, rows, head, false);
    packed.apply(tiles.key, rows.size(), head, false, tiles.value_out, get_tile_prefetch(dv, rows.begin),
                 get_tile_prefetch(k, rows.end));
    for (Index i = 0; i < rows.size(); ++i)
      copy_scaled(dv.row(rows.begin + i) + head * e, tiles.value_out.row(i), 1, e);
    packed.apply(tiles.value, rows.size(), head, true, tiles.key_out, get_tile_prefetch(dk, rows.begin),
                 get_tile_prefetch(v, rows.end));
    tiles.key.unpack_gradient(tiles.key_out, k, rows, head, dk);
  });
}

inline float get_min_denominator(Floats summary, Index head) {
  return kMinMeanWeight * std::max(1.0f, summary.row(head)[summary.row_size() - 1]);
}

inline void diffusion_attend(Floats q, Floats summary, Output out) {
  const PackedSummary packed(summary);
  const Index e = out.shape[2];
  TileLoop::run(q.rows(), summary.shape, {}, [&](TileLoop::Tiles& tiles, Range rows, Index head) {
    tiles.key.pack(q, rows, head, true);
    packed.apply(tiles.key, rows.size(), head, false, tiles.value_out, get_tile_prefetch(out, rows.begin),
                 get_tile_prefetch(q, rows.end));
    for (Index i = 0; i < rows.size(); ++i) {
      const float* products = tiles.value_out.row(i);
      copy_scaled(out.row(rows.begin + i) + head * e, products,
                  1 / std::max(products[e], get_min_denominator(summary, head)), e);
    }
  });
}

// With g = grad / denominator, the denominator's gradient is −g·numerator / denominator. Both that and the
// denominator are dot products of existing intermediates, so the numerators are not recomputed.
inline void diffusion_attend_backward(Floats q, Floats summary, Floats grad, Output dq, Output dsummary) {
  const PackedSummary packed(summary);
  const Index d = q.shape[2], e = grad.shape[2];
  TileLoop::run(q.rows(), summary.shape, dsummary, [&](TileLoop::Tiles& tiles, Range rows, Index head) {
    const float* key_sum = packed.transposed + (head * (e + 1) + e) * pad_to_lanes(d + 1);  // [Σ k̂, N]
    const float min_denominator = get_min_denominator(summary, head);
    RowTile &query = tiles.key, &dproducts = tiles.value, &dquery = tiles.key_out;
    float denominators[kDiffusionRows];
    query.pack(q, rows, head, true);
    for (Index i = 0; i < rows.size(); ++i) {
      denominators[i] = dot(query.row(i), key_sum, d) + key_sum[d];
      copy_scaled(dproducts.row(i), grad.row(rows.begin + i) + head * e, 1 / std::max(denominators[i], min_denominator),
                  e);
      dproducts.row(i)[e] = 0;
    }
    packed.apply(dproducts, rows.size(), head, true, dquery, get_tile_prefetch(dq, rows.begin));
    for (Index i = 0; i < rows.size(); ++i) {
      if (denominators[i] < min_denominator) continue;
      dproducts.row(i)[e] = -dot(query.row(i), dquery.row(i), d + 1) / denominators[i];
      add_scaled(dquery.row(i), key_sum, dproducts.row(i)[e], query.stride);
    }
    query.unpack_gradient(dquery, q, rows, head, dq);
    tiles.add_outer_product(query, dproducts, rows.size(), head, get_tile_prefetch(q, rows.end),
                            get_tile_prefetch(grad, rows.end));
  });
}

}  // namespace fastsess
