// Each session's sum of its clicks' states, weighted elementwise by position.
#pragma once

#include "dense.h"

namespace fastsess {

inline void add_product(float* to, const float* a, const float* b, Index n) {
  for_lanes(
      n, [&](Index i, auto lanes) { lanes.store(to + i, lanes.load(to + i) + lanes.load(a + i) * lanes.load(b + i)); });
}

inline void position_pool_forward(Floats states, Floats positions, Indices nodes, Indices ages, Indices /*sessions*/,
                                  Indices offsets, Output out) {
  const Index width = states.row_size();
  check_argument(positions.row_size() == width && positions.rows() > 0 && ages.rows() == nodes.rows(),
                 "position_pool: expected states [N, D], positions [P, D] with P > 0, and nodes and ages [T]");
  check_indices(nodes, states.rows()), check_indices(ages, std::numeric_limits<Index>::max());
  check_indices(offsets, nodes.rows() + 1);
  parallel_segments(offsets, 2 * nodes.rows() * width, [&](Range sessions) {
    for (Index session = sessions.begin; session < sessions.end; ++session) {
      std::fill_n(out.row(session), width, 0.0f);
      for (Index t = offsets[session]; t < offsets[session + 1]; ++t)
        add_product(out.row(session), states.row(nodes[t]), positions.row(std::min(ages[t], positions.rows() - 1)),
                    width);
    }
  });
}

inline void position_pool_backward(Floats states, Floats positions, Indices nodes, Indices ages, Indices sessions,
                                   Indices /*offsets*/, Floats grad, Output dstates, Output dpositions) {
  const Index width = states.row_size(), size = positions.size();
  const Index partition_count = choose_partition_count(states.rows(), 4 * nodes.rows() * width);
  check_argument(sessions.rows() == nodes.rows(), "position_pool: expected sessions [T]");
  check_indices(sessions, grad.rows());
  PartialSums sums(partition_count, size);
  parallel(partition_count, [&](Index partition) {
    const Range owned = partition_range(states.rows(), partition, partition_count);
    Buffer accumulator(size);
    std::fill(dstates.row(owned.begin), dstates.row(owned.end), 0.0f);
    for (Index t = 0; t < nodes.rows(); ++t) {
      if (!owned.contains(nodes[t])) continue;
      const Index position = std::min(ages[t], positions.rows() - 1);
      add_product(dstates.row(nodes[t]), grad.row(sessions[t]), positions.row(position), width);
      add_product(accumulator + position * width, grad.row(sessions[t]), states.row(nodes[t]), width);
    }
    sums.flush(partition, accumulator);
  });
  for (Index i = 0; i < size; ++i) dpositions[i] = sums.total(i);
}

}  // namespace fastsess
