"""The patch-enhanced LSTM along each session's clicks, with no padding (EGDLTP-CCL eq. 17)."""

from typing import Any

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator, require_offsets
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, kernel, operator
from fastsess.ops.runtime.sampling import Sampler


def click_lstm(from_input: Tensor, recurrent: Tensor, shift: Tensor, offsets: Tensor) -> Tensor:
    """EGDLTP-CCL's recurrence along each session, for F factors that share their weights.

        [f, i, n] = from_input_t + (h_{t−1} + shift_t) · recurrent
        h_t = sigmoid(f) ⊙ h_{t−1} + sigmoid(i) ⊙ tanh(n), with h = 0 before a session's first click

    Args:
        from_input: [T, F, 3·W] each click's projection, packed by session.
        recurrent: [W, 3·W].
        shift: [T] the time encoding, added to every element of the previous state.
        offsets: [S + 1]; session s is rows `offsets[s]:offsets[s + 1]`, and may be empty.

    Returns:
        [T, F, W] the state after each click, in the dtype of the inputs.

    Raises:
        IndexError: `offsets` is not non-decreasing from 0 to T.

    Example:
        >>> ops.click_lstm(torch.randn(5, 2, 12), torch.randn(4, 12), torch.zeros(5), torch.tensor([0, 3, 5])).shape
        torch.Size([5, 2, 4])
    """
    validator = ArgumentValidator("click_lstm")
    recurrent = validator.check_floats("recurrent", recurrent, "W 3·W")
    if recurrent.shape[1] != 3 * recurrent.shape[0]:
        raise ValueError(f"click_lstm: recurrent must have shape [W, 3·W], got {list(recurrent.shape)}")
    from_input, shift = (
        validator.check_floats("from_input", from_input, "T F 3·W"),
        validator.check_floats("shift", shift, "T"),
    )
    return _click_lstm(from_input, recurrent, shift, validator.check_offsets("offsets", offsets))[0]


def _get_rows_by_time_step(offsets: Tensor) -> list[Tensor]:
    """Return the rows of each time step, longest session first, so that the active sessions are always a prefix."""
    lengths, order = offsets.diff().sort(descending=True, stable=True)
    active_counts = len(lengths) - torch.bincount(lengths).cumsum(0)[:-1]
    starts = offsets[order]
    return [starts[:count] + position for position, count in enumerate(active_counts.tolist())]


def _sample_recurrent(sampler: Sampler, recurrent: Tensor) -> Tensor:
    return sampler.draw_like(recurrent, max(1, len(recurrent)) ** -0.5, keep_rows=True)


def _sample_forward(
    sampler: Sampler, from_input: Tensor, recurrent: Tensor, shift: Tensor, offsets: Tensor, *outputs: Tensor
) -> tuple[Tensor, ...]:
    from_input, shift, recurrent = *map(sampler.draw_like, (from_input, shift)), _sample_recurrent(sampler, recurrent)
    return from_input, recurrent, shift, sampler.draw_offsets(offsets, shift), *map(sampler.draw_like, outputs)


def _sample_backward(
    sampler: Sampler,
    grad: Tensor,
    recurrent: Tensor,
    offsets: Tensor,
    previous_states: Tensor,
    gates: Tensor,
    out: Tensor,
) -> tuple[Tensor, ...]:
    grad, previous_states, out = map(sampler.draw_like, (grad, previous_states, out))
    offsets, gates = sampler.draw_offsets(offsets, grad), sampler.draw_positive(gates)
    return grad, _sample_recurrent(sampler, recurrent), offsets, previous_states, gates, out


@kernel("click_lstm", outputs=3, sample=_sample_forward)
def lstm_forward(
    from_input: Tensor,
    recurrent: Tensor,
    shift: Tensor,
    offsets: Tensor,
    states: Tensor,
    previous_states: Tensor,
    gates: Tensor,
) -> None:
    """Also writes, in the accumulation dtype, each click's h_{t−1} and its three activated gates."""
    width = len(recurrent)
    state = states.new_zeros(len(offsets) - 1, *states.shape[1:])
    for rows in _get_rows_by_time_step(offsets):
        previous_states[rows] = state = state[: len(rows)]
        activations = from_input[rows] + (state + shift[rows, None, None]) @ recurrent
        activations[..., : 2 * width].sigmoid_()
        activations[..., 2 * width :].tanh_()
        forget_gate, input_gate, candidate_state = activations.tensor_split(3, 2)
        gates[rows] = activations
        states[rows] = state = torch.addcmul(forget_gate * state, input_gate, candidate_state)


@kernel("click_lstm", outputs=1, sample=_sample_backward)
def lstm_backward(
    grad: Tensor, recurrent: Tensor, offsets: Tensor, previous_states: Tensor, gates: Tensor, dfrom_input: Tensor
) -> None:
    """dfrom_input is in the accumulation dtype."""
    dstate_next = grad[:0]
    for rows in reversed(_get_rows_by_time_step(offsets)):
        dstate = grad[rows]
        dstate[: len(dstate_next)] += dstate_next
        forget_gate, input_gate, candidate_state = gates[rows].tensor_split(3, 2)
        derivatives = [
            previous_states[rows] * forget_gate * (1 - forget_gate),
            candidate_state * input_gate * (1 - input_gate),
            input_gate * (1 - candidate_state * candidate_state),
        ]
        dfrom_input[rows] = dgates = torch.cat([dstate * derivative for derivative in derivatives], 2)
        dstate_next = torch.addcmul(dgates @ recurrent.T, dstate, forget_gate)


def _run_forward(
    backend: str, from_input: Tensor, recurrent: Tensor, shift: Tensor, offsets: Tensor, *outputs: Any
) -> None:
    require_offsets("offsets", offsets, from_input.shape[0])
    lstm_forward(backend, from_input, recurrent, shift, offsets, *outputs)


@operator(_run_forward)
def _click_lstm(from_input: Tensor, recurrent: Tensor, shift: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape, accumulation_dtype = (*from_input.shape[:2], recurrent.shape[0]), get_accumulation_dtype(from_input)
    return (
        shift.new_empty(shape),
        shift.new_empty(shape, dtype=accumulation_dtype),
        shift.new_empty(from_input.shape, dtype=accumulation_dtype),
    )


@operator(lstm_backward)
def _click_lstm_backward(
    grad: Tensor, recurrent: Tensor, offsets: Tensor, previous_states: Tensor, gates: Tensor
) -> Tensor:
    return gates.new_empty(gates.shape)


def _backward(
    backend: str,
    grad: Tensor,
    recurrent: Tensor,
    shift: Tensor,
    offsets: Tensor,
    previous_states: Tensor,
    gates: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    dgates = _click_lstm_backward.op(backend, grad, recurrent, offsets, previous_states, gates)
    with torch.autocast(grad.device.type, enabled=False):
        drecurrent = (previous_states + shift[:, None, None]).flatten(0, 1).T @ dgates.flatten(0, 1)
        return dgates, drecurrent, (dgates @ recurrent.to(dgates).sum(0)).sum(1)


_click_lstm.register_backward(
    save_for_backward=lambda from_input, recurrent, shift, offsets, states, *intermediates: (
        recurrent,
        shift,
        offsets,
        *intermediates,
    ),
    backward=_backward,
)
