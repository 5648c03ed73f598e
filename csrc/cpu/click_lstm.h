// LSTM recurrence over packed sessions. Each time step is one GEMM with one row per factor.
#pragma once

#include "dense.h"

namespace fastsess {

inline void lstm_forward(Floats from_input, Floats recurrent, Floats shift, Indices offsets, Output states,
                         Output previous_states, Output gates) {
  const Index factors = states.shape[1], width = states.shape[2], stride = pad_to_lanes(3 * width),
              size = factors * width;
  Buffer weights(width * stride);
  for (Index i = 0; i < width; ++i) copy_padded(weights + i * stride, recurrent.row(i), 3 * width);
  parallel_segments(offsets, 16 * states.size(), [&](Range sessions) {
    Buffer shifted(size), from_state(factors * stride);
    for (Index s = sessions.begin; s < sessions.end; ++s) {
      for (Index t = offsets[s]; t < offsets[s + 1]; ++t) {
        for_lanes(size, [&](Index i, auto lanes) {
          const Vec previous = t > offsets[s] ? lanes.load(states.row(t - 1) + i) : Vec{};
          lanes.store(previous_states.row(t) + i, previous);
          lanes.store(shifted + i, previous + shift[t]);
        });
        gemm({factors, stride, width, shifted, width, 1, weights, stride, from_state, stride});
        for (Index f = 0; f < factors; ++f) {
          for_lanes(width, [&](Index i, auto lanes) {
            const auto get_preactivation = [&](Index gate) {
              return lanes.load(from_input.row(t) + (3 * f + gate) * width + i) +
                     lanes.load(from_state + f * stride + gate * width + i);
            };
            const Vec activations[3] = {sigmoid(get_preactivation(0)), sigmoid(get_preactivation(1)),
                                        tanh(get_preactivation(2))};
            const Vec previous = lanes.load(previous_states.row(t) + f * width + i);
            for (Index gate = 0; gate < 3; ++gate)
              lanes.store(gates.row(t) + (3 * f + gate) * width + i, activations[gate]);
            lanes.store(states.row(t) + f * width + i, activations[0] * previous + activations[1] * activations[2]);
          });
        }
      }
    }
  });
}

inline void lstm_backward(Floats grad, Floats recurrent, Indices offsets, Floats previous_states, Floats gates,
                          Output dfrom_input) {
  const Index factors = grad.shape[1], width = grad.shape[2], stride = pad_to_lanes(width);
  Buffer transposed(3 * width * stride);
  pack_transposed(transposed, stride, width, 3 * width, [&](Index i) { return recurrent.row(i); });
  parallel_segments(offsets, 16 * grad.size(), [&](Range sessions) {
    Buffer dstate_next(factors * stride);
    for (Index s = sessions.begin; s < sessions.end; ++s) {
      std::fill_n(+dstate_next, factors * stride, 0.0f);
      for (Index t = offsets[s + 1] - 1; t >= offsets[s]; --t) {
        for (Index f = 0; f < factors; ++f) {
          for_lanes(width, [&](Index i, auto lanes) {
            const float* activations = gates.row(t) + 3 * f * width + i;
            float* out = dfrom_input.row(t) + 3 * f * width + i;
            const Vec forget_gate = lanes.load(activations), input_gate = lanes.load(activations + width),
                      candidate_state = lanes.load(activations + 2 * width);
            const Vec dstate = lanes.load(grad.row(t) + f * width + i) + load(dstate_next + f * stride + i);
            lanes.store(
                out, dstate * lanes.load(previous_states.row(t) + f * width + i) * forget_gate * (1.0f - forget_gate));
            lanes.store(out + width, dstate * candidate_state * input_gate * (1.0f - input_gate));
            lanes.store(out + 2 * width, dstate * input_gate * (1.0f - candidate_state * candidate_state));
            store(dstate_next + f * stride + i, dstate * forget_gate);
          });
        }
        if (t > offsets[s])
          gemm({factors, stride, 3 * width, dfrom_input.row(t), 3 * width, 1, transposed, stride, dstate_next, stride,
                true});
      }
    }
  });
}

}  // namespace fastsess
