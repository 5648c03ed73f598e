// weight · relu(hidden + the sum of several table rows) + bias.
#pragma once

#include "dense.h"

namespace fastsess {

// The activations of row `row`, from column `column` on. NaN passes through.
template <class Lanes>
Vec compute_activations(const Floats& hidden, const Floats& table, const Indices& rows, Index row, Index column,
                        Lanes lanes) {
  Vec total = lanes.load(hidden.row(row) + column);
  for (Index feature = 0; feature < rows.row_size(); ++feature)
    total += lanes.load(table.row(rows.row(row)[feature]) + column);
  return maximum(Vec{}, total);
}

inline void feature_head_forward(Floats hidden, Floats table, Floats weight, Floats bias, Indices rows, Output out) {
  const Index width = hidden.row_size();
  check_argument(rows.rows() == hidden.rows() && table.row_size() == width && weight.size() == width,
                 "feature_head: expected hidden [N, H], table [R, H], weight [1, H] and rows [N, F]");
  check_indices(rows, table.rows());
  parallel_rows(hidden.rows(), rows.size() * width, [&](Index row) {
    Vec total{};
    for_lanes(width, [&](Index column, auto lanes) {
      total += compute_activations(hidden, table, rows, row, column, lanes) * lanes.load(weight.data + column);
    });
    out[row] = reduce_sum(total) + bias[0];
  });
}

inline void feature_head_backward(Floats hidden, Floats table, Floats weight, Floats /*bias*/, Indices rows,
                                  Floats grad, Output dhidden, Output dtable, Output dweight, Output dbias) {
  const Index width = hidden.row_size(), size = table.size() + width + 1;  // dtable, dweight, dbias
  const Index partition_count = choose_partition_count(hidden.rows(), 2 * rows.size() * width);
  PartialSums sums(partition_count, size);
  parallel(partition_count, [&](Index partition) {
    const Range range = partition_range(hidden.rows(), partition, partition_count);
    Buffer accumulator(size);
    float* weight_total = accumulator + table.size();
    for (Index row = range.begin; row < range.end; ++row) {
      const float upstream = grad[row];
      for_lanes(width, [&](Index column, auto lanes) {
        const Vec activations = compute_activations(hidden, table, rows, row, column, lanes);
        const Vec gradient = activations > 0.0f ? lanes.load(weight.data + column) * upstream : Vec{};
        lanes.store(dhidden.row(row) + column, gradient);
        lanes.store(weight_total + column, lanes.load(weight_total + column) + activations * upstream);
      });
      for (Index feature = 0; feature < rows.row_size(); ++feature)
        add_scaled(accumulator + rows.row(row)[feature] * width, dhidden.row(row), 1, width);
      weight_total[width] += upstream;
    }
    sums.flush(partition, accumulator);
  });
  for (Index i = 0; i < table.size(); ++i) dtable[i] = sums.total(i);
  for (Index i = 0; i < width; ++i) dweight[i] = sums.total(table.size() + i);
  dbias[0] = sums.total(size - 1);
}

}  // namespace fastsess
