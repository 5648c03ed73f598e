// The table rows of the repeat score's features; see get_repeat_features in ops/repeat_rows.py.
#pragma once

#include "runtime.h"

namespace fastsess {

constexpr Index kPatternBits = 6;
constexpr Index kRepeatRowCounts[] = {32, 8, 1 << kPatternBits, 32, 16, 1 << kPatternBits};

// `states` [N, D] gives the node count. The clicks of each session refer to its own nodes only.
inline void write_repeat_rows(Floats states, Indices click_offsets, Indices click_node, Indices node_offsets,
                              Indices node_age, Indices node_count, Indices /*click_session*/, Indices /*click_age*/,
                              Indices /*node_session*/, Array<Index> out) {
  check_argument(node_age.size() == states.rows() && node_count.size() == states.rows() &&
                     node_offsets.size() == click_offsets.size(),
                 "repeat score: expected one row of states for each node of the batch");
  check_indices(click_offsets, click_node.size() + 1), check_indices(node_offsets, states.rows() + 1);
  for (Index session = 0; session + 1 < click_offsets.size(); ++session) {
    const Range clicks{click_offsets[session], click_offsets[session + 1]};
    const Range nodes{node_offsets[session], node_offsets[session + 1]};
    const Index pattern_length = std::min(kPatternBits, clicks.size());
    const auto get_pattern = [&](auto is_set) {
      Index pattern = 0;
      for (Index age = 0; age < pattern_length; ++age) pattern |= Index(is_set(clicks.end - 1 - age)) << age;
      return pattern;
    };
    const Index consecutive_bits =
        get_pattern([&](Index t) { return t > clicks.begin && click_node[t] == click_node[t - 1]; });
    for (Index node = nodes.begin; node < nodes.end; ++node) {
      const Index features[] = {node_age[node],
                                node_count[node] - 1,
                                get_pattern([&](Index t) { return click_node[t] == node; }),
                                clicks.size() - 1,
                                std::max<Index>(0, clicks.size() - nodes.size()),
                                consecutive_bits};
      for (Index i = 0, first_row = 0; i < Index(std::size(features)); first_row += kRepeatRowCounts[i++])
        out.row(node)[i] = first_row + std::min(features[i], kRepeatRowCounts[i] - 1);
    }
  }
}

}  // namespace fastsess
