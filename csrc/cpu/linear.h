// Linear layer with cache-resident weights and streamed input rows.
#pragma once

#include "dense.h"

namespace fastsess {

constexpr Index kLinearRows = 48;
constexpr Index kLinearDepth = 128;  // K per GEMM, so that a weight panel fits in L1
constexpr Index kLinearFlushInterval = 16;

// out[rows] = in[rows] · right + bias. `right` is [depth, stride]; `tile` is a [rows, stride] workspace.
inline void multiply_row_tile(Floats in, Range rows, const float* right, Floats bias, float* tile, Output out) {
  const Index depth = in.row_size(), width = out.row_size(), stride = pad_to_lanes(width);
  const Index k_block_count = ceil_div(depth, kLinearDepth);
  const PrefetchRange next{in.row(rows.end), std::min(kLinearRows, in.rows() - rows.end) * depth};
  for (Index k_block = 0; k_block < k_block_count; ++k_block) {
    const Range k = partition_range(depth, k_block, k_block_count);
    GemmParams product{
        rows.size(), stride, k.size(),   in.row(rows.begin) + k.begin, depth, 1, right + k.begin * stride, stride,
        tile,        stride, k_block > 0};
    if (k_block == 0)
      product.prefetch_ranges[0] = next, product.prefetch_ranges[1] = {out.row(rows.begin), rows.size() * width};
    gemm(product);
  }
  for (Index row = rows.begin; row < rows.end; ++row, tile += stride) {
    for_lanes(width, [&](Index i, auto lanes) {
      lanes.store(out.row(row) + i, bias ? load(tile + i) + lanes.load(bias.data + i) : load(tile + i));
    });
  }
}

template <class Body>
void for_row_tiles(Range rows, Body body) {
  for (Index first = rows.begin; first < rows.end; first += kLinearRows)
    body(Range{first, std::min(first + kLinearRows, rows.end)});
}

inline Index choose_linear_partitions(Floats x, Floats weight) {
  return choose_partition_count(ceil_div(x.rows(), kLinearRows), x.rows() * weight.size() / 8);
}

inline void linear_forward(Floats x, Floats weight, Floats bias, Output out) {
  const Index inputs = weight.row_size(), outputs = weight.rows(), stride = pad_to_lanes(outputs);
  const Index partition_count = choose_linear_partitions(x, weight);
  parallel(partition_count, [&](Index partition) {
    Buffer workspace;  // each thread packs the weights into its own cache
    float *right = workspace.reserve((inputs + kLinearRows) * stride), *tile = right + inputs * stride;
    pack_transposed(right, stride, outputs, inputs, [&](Index i) { return weight.row(i); });
    for_row_tiles(partition_range(x.rows(), partition, partition_count),
                  [&](Range rows) { multiply_row_tile(x, rows, right, bias, tile, out); });
  });
}

// A column of ones after x makes the bias's gradient the last column of the weight's.
inline void linear_backward(Floats x, Floats weight, Floats grad, Output dx, Output dweight, Output dbias) {
  const Index inputs = weight.row_size(), outputs = weight.rows(), stride = pad_to_lanes(inputs),
              padded_stride = pad_to_lanes(inputs + 1);
  const Index partition_count = choose_linear_partitions(x, weight), size = outputs * padded_stride;
  Buffer totals(partition_count * size);
  parallel(partition_count, [&](Index partition) {
    Buffer workspace, tile(kLinearRows * padded_stride), accumulator(size);
    float *right = workspace.reserve((outputs + kLinearRows) * stride), *total = totals + partition * size;
    for (Index i = 0; i < outputs; ++i) copy_padded(right + i * stride, weight.row(i), inputs);
    const Range thread_range = partition_range(x.rows(), partition, partition_count);
    Index tile_count = 0;
    for_row_tiles(thread_range, [&](Range rows) {
      for (Index i = 0; i < rows.size(); ++i) {
        copy_padded(tile + i * padded_stride, x.row(rows.begin + i), inputs);
        tile[i * padded_stride + inputs] = 1;
      }
      GemmParams outer{outputs, padded_stride, rows.size(),   grad.row(rows.begin), 1,
                       outputs, tile,          padded_stride, accumulator,          padded_stride};
      outer.accumulate = tile_count++ % kLinearFlushInterval > 0;  // two-level summation limits rounding error
      outer.prefetch_ranges[0] = {x.row(rows.end), std::min(kLinearRows, thread_range.end - rows.end) * inputs};
      gemm(outer);
      if (tile_count % kLinearFlushInterval == 0 || rows.end == thread_range.end)
        add_scaled(total, accumulator, 1, size);
      multiply_row_tile(grad, rows, right, {}, right + outputs * stride, dx);
    });
  });
  for (Index partition = 1; partition < partition_count; ++partition)
    add_scaled(totals, totals + partition * size, 1, size);
  for (Index i = 0; i < outputs; ++i) {
    copy_scaled(dweight.row(i), totals + i * padded_stride, 1, inputs);
    dbias[i] = totals[i * padded_stride + inputs];
  }
}

}  // namespace fastsess
