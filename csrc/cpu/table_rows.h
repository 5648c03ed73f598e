// The lookup and the RMSprop update of a table's selected rows.
#pragma once

#include "normalize.h"

namespace fastsess {

constexpr double kSquareDecay = 0.999;  // SQUARE_DECAY and EPSILON of ops/table_rows.py
constexpr float kRmspropEpsilon = 1e-12f;
constexpr Index kRowPrefetchDistance = 2;  // the rows are scattered, so the hardware prefetcher misses them

inline void prefetch_row(const float* row, Index width) {
  for (Index i = 0; i < width; i += 16) __builtin_prefetch(row + i);
}

inline void lookup_rows(Floats table, Array<const int32_t> neighbours, Indices rows, Output out, Output norms) {
  const Index width = table.row_size(), k = neighbours ? neighbours.row_size() : 0, last = rows.rows() - 1;
  check_indices(rows, table.rows());
  parallel_rows(rows.rows(), (k + 2) * out.size(), [&](Index i) {
    const Index next = rows[std::min(i + kRowPrefetchDistance, last)];
    prefetch_row(table.row(next), width);
    if (k) __builtin_prefetch(neighbours.row(rows[std::min(i + 4 * kRowPrefetchDistance, last)]));
    for (Index slot = 0; slot < k; ++slot) prefetch_row(table.row(std::max(0, neighbours.row(next)[slot])), width);

    const int32_t* first = k ? neighbours.row(rows[i]) : nullptr;
    const Index count = std::count_if(first, first + k, [](int32_t neighbour) { return neighbour >= 0; });
    const float mean_weight = 1.0f / std::max<Index>(1, count), *own = table.row(rows[i]);
    float* vector = out.row(i);
    for_lanes(width, [&](Index column, auto lanes) {
      Vec total{};
      for (Index slot = 0; slot < k; ++slot)
        if (first[slot] >= 0) total += lanes.load(table.data + first[slot] * width + column);
      lanes.store(vector + column, lanes.load(own + column) + total * mean_weight);
    });
    if (norms) copy_scaled(vector, vector, invert_norm(norms[i] = compute_norm(vector, width)), width);
  });
}

// `rows` is sorted, and only the first of equal rows has a gradient.
inline void update_rows(Floats grad, Floats vectors, Floats norms, Indices rows, Indices step_number,
                        Floats learning_rate, Output table, Output squares, Array<Index> row_steps) {
  const Index width = table.row_size(), partition_count = choose_partition_count(rows.rows(), 4 * grad.size());
  const float log_decay = std::log(kSquareDecay), square_weight = (1 - kSquareDecay) / width;
  parallel(partition_count, [&](Index partition) {
    const Range range = partition_range(rows.rows(), partition, partition_count);
    Buffer gradient(width);
    for (Index i = range.begin; i < range.end; ++i) {
      const Index row = rows[i], next = rows[std::min(i + 2 * kRowPrefetchDistance, range.end - 1)];
      prefetch_row(table.row(next), width), __builtin_prefetch(&squares[next]), __builtin_prefetch(&row_steps[next]);
      if (i > 0 && row == rows[i - 1]) continue;
      copy_scaled(gradient, grad.row(i), norms ? invert_norm(norms[i]) : 1, width);
      if (norms && norms[i] >= kMinNorm)
        add_scaled(gradient, vectors.row(i), -dot(gradient, vectors.row(i), width), width);
      const Index elapsed = step_number[0] - std::exchange(row_steps[row], step_number[0]);
      squares[row] = squares[row] * std::exp(elapsed * log_decay) + dot(gradient, gradient, width) * square_weight;
      add_scaled(table.row(row), gradient, -learning_rate[0] / (std::sqrt(squares[row]) + kRmspropEpsilon), width);
    }
  });
}

}  // namespace fastsess
