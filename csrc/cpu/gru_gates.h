// The elementwise gates of a GRU cell.
#pragma once

#include "runtime.h"

namespace fastsess {

struct GruGates {
  Vec reset, update, state_projection, candidate_state;

  template <class Lanes>
  GruGates(Lanes lanes, const float* from_input, const float* from_state, Index width)
      : reset(sigmoid(lanes.load(from_input) + lanes.load(from_state))),
        update(sigmoid(lanes.load(from_input + width) + lanes.load(from_state + width))),
        state_projection(lanes.load(from_state + 2 * width)),
        candidate_state(tanh(lanes.load(from_input + 2 * width) + reset * state_projection)) {}
};

inline void gru_forward(Floats from_input, Floats from_state, Floats state, Output out) {
  const Index width = state.row_size();
  parallel_rows(state.rows(), 16 * state.size(), [&](Index row) {
    for_lanes(width, [&](Index i, auto lanes) {
      const GruGates g(lanes, from_input.row(row) + i, from_state.row(row) + i, width);
      lanes.store(out.row(row) + i,
                  g.candidate_state + g.update * (lanes.load(state.row(row) + i) - g.candidate_state));
    });
  });
}

inline void gru_backward(Floats from_input, Floats from_state, Floats state, Floats grad, Output dfrom_input,
                         Output dfrom_state, Output dstate) {
  const Index width = state.row_size();
  parallel_rows(state.rows(), 16 * state.size(), [&](Index row) {
    for_lanes(width, [&](Index i, auto lanes) {
      const GruGates g(lanes, from_input.row(row) + i, from_state.row(row) + i, width);
      const Vec upstream = lanes.load(grad.row(row) + i), candidate_grad = upstream * (1.0f - g.update);
      const Vec dcandidate = candidate_grad * (1.0f - g.candidate_state * g.candidate_state);
      const Vec dreset = dcandidate * g.state_projection * g.reset * (1.0f - g.reset);
      const Vec dupdate = candidate_grad * g.update * (lanes.load(state.row(row) + i) - g.candidate_state);
      const auto store_gate_grads = [&](float* to, Vec dprojection) {
        lanes.store(to, dreset), lanes.store(to + width, dupdate), lanes.store(to + 2 * width, dprojection);
      };
      store_gate_grads(dfrom_input.row(row) + i, dcandidate);
      store_gate_grads(dfrom_state.row(row) + i, dcandidate * g.reset);
      lanes.store(dstate.row(row) + i, upstream * g.update);
    });
  });
}

}  // namespace fastsess
