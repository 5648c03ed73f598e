"""LSTM over packed sessions. A lane is one factor of one session; a program iterates its lanes to their last click.

Each step passes its state to the next through global memory, so the product with the weights supports any width.
Every element is written once, and a barrier ends each step, since other threads of the program read it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_block_size, get_dot_precision, get_launch_options
from .tiles import dot, get_program_rows, load, load_stored, store, tanh

_LANES = tl.constexpr(16)


class Lanes(NamedTuple):
    offsets: Tensor
    n_sessions: int
    FACTORS: tl.constexpr
    WIDTH: tl.constexpr
    BLOCK: tl.constexpr
    PRECISION: tl.constexpr


@triton.jit
def _get_program_lanes(lanes: Lanes) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's first click, its factor and its number of clicks."""
    lane = get_program_rows(_LANES)
    session = lane // lanes.FACTORS
    start = tl.load(lanes.offsets + session, session < lanes.n_sessions, other=0)
    stop = tl.load(lanes.offsets + session + 1, session < lanes.n_sessions, other=0)
    return start, lane % lanes.FACTORS, (stop - start).to(tl.int32)


@triton.jit
def _forward(
    lanes: Lanes,
    from_input: tl.tensor,
    recurrent: tl.tensor,
    shifts: tl.tensor,
    states: tl.tensor,
    previous_states: tl.tensor,
    gates: tl.tensor,
) -> None:
    W: tl.constexpr = lanes.WIDTH
    start, factor, length = _get_program_lanes(lanes)
    for position in tl.range(tl.max(length), disable_licm=True):  # hoisted addresses would spill
        is_active, rows = position < length, (start + position) * lanes.FACTORS + factor
        has_previous = is_active & (position > 0)
        shift = tl.load(shifts + start + position, is_active, other=0.0).to(tl.float32)
        for first in tl.range(0, W, lanes.BLOCK, disable_licm=True):
            columns, gate_offsets = first + tl.arange(0, lanes.BLOCK), rows * (3 * W)
            forget_gate = load(from_input + gate_offsets, is_active, columns, W)
            input_gate = load(from_input + gate_offsets + W, is_active, columns, W)
            candidate_state = load(from_input + gate_offsets + 2 * W, is_active, columns, W)
            for first_inner in range(0, W, 32):
                inner = first_inner + tl.arange(0, 32)
                shifted = load(previous_states + rows * W, has_previous, inner, W) + shift[:, None]
                weights = recurrent + inner * (3 * W)
                forget_gate = dot(shifted, load_stored(weights, inner < W, columns, W), forget_gate, lanes.PRECISION)
                input_gate = dot(shifted, load_stored(weights + W, inner < W, columns, W), input_gate, lanes.PRECISION)
                candidate_state = dot(
                    shifted, load_stored(weights + 2 * W, inner < W, columns, W), candidate_state, lanes.PRECISION
                )
            forget_gate, input_gate, candidate_state = (
                tl.sigmoid(forget_gate),
                tl.sigmoid(input_gate),
                tanh(candidate_state),
            )
            store(gates + gate_offsets, is_active, columns, W, forget_gate)
            store(gates + gate_offsets + W, is_active, columns, W, input_gate)
            store(gates + gate_offsets + 2 * W, is_active, columns, W, candidate_state)
            previous = load(previous_states + rows * W, has_previous, columns, W)
            state = forget_gate * previous + input_gate * candidate_state
            store(states + rows * W, is_active, columns, W, state)
            store(previous_states + rows * W, is_active & (position == 0), columns, W, previous)
            store(previous_states + (rows + lanes.FACTORS) * W, position + 1 < length, columns, W, state)
        tl.debug_barrier()


@triton.jit
def _backward(
    lanes: Lanes,
    grad: tl.tensor,
    recurrent: tl.tensor,
    previous_states: tl.tensor,
    gates: tl.tensor,
    dgates: tl.tensor,
    dstate_next: tl.tensor,
) -> None:
    """dstate_next [T, F, W] is a workspace for the gradient that flows through a forget gate to the previous click."""
    W: tl.constexpr = lanes.WIDTH
    start, factor, length = _get_program_lanes(lanes)
    for from_end in tl.range(tl.max(length), disable_licm=True):
        is_active, rows = from_end < length, (start + length - 1 - from_end) * lanes.FACTORS + factor
        has_next, next_rows = is_active & (from_end > 0), rows + lanes.FACTORS
        for first in tl.range(0, W, lanes.BLOCK, disable_licm=True):
            columns, gate_offsets = first + tl.arange(0, lanes.BLOCK), rows * (3 * W)
            weights = recurrent + columns * (3 * W)
            dstate = load(dstate_next + next_rows * W, has_next, columns, W) + load(
                grad + rows * W, is_active, columns, W
            )
            # The last click has no gates after it. With a constant bound ptxas would also unroll this, and spill.
            for first_inner in range(0, tl.minimum(from_end, 1) * (3 * W), 32):
                inner = first_inner + tl.arange(0, 32)
                dgates_next = load_stored(dgates + next_rows * (3 * W), has_next, inner, 3 * W)
                dstate = dot(
                    dgates_next, tl.trans(load_stored(weights, columns < W, inner, 3 * W)), dstate, lanes.PRECISION
                )
            forget_gate = load(gates + gate_offsets, is_active, columns, W)
            input_gate = load(gates + gate_offsets + W, is_active, columns, W)
            candidate_state = load(gates + gate_offsets + 2 * W, is_active, columns, W)
            previous = load(previous_states + rows * W, is_active, columns, W)
            store(dgates + gate_offsets, is_active, columns, W, dstate * previous * forget_gate * (1 - forget_gate))
            store(
                dgates + gate_offsets + W,
                is_active,
                columns,
                W,
                dstate * candidate_state * input_gate * (1 - input_gate),
            )
            store(
                dgates + gate_offsets + 2 * W,
                is_active,
                columns,
                W,
                dstate * input_gate * (1 - candidate_state * candidate_state),
            )
            store(dstate_next + rows * W, is_active, columns, W, dstate * forget_gate)
        tl.debug_barrier()


def _launch(kernel: triton.JITFunction, offsets: Tensor, previous_states: Tensor, first: Tensor, *rest: Tensor) -> None:
    if not previous_states.numel():
        return
    (_, factors, width), sessions = previous_states.shape, len(offsets) - 1
    lanes = Lanes(
        offsets,
        sessions,
        *map(tl.constexpr, (factors, width, get_block_size(width, 64), get_dot_precision(first.dtype))),
    )
    # One stage: a pipelined loop would fetch the next step's state before this step has written it.
    kernel[(cdiv(sessions * factors, _LANES.value),)](
        lanes, first, *rest, **get_launch_options(warps=4 if width <= 32 else 8, stages=1)
    )


def lstm_forward(
    from_input: Tensor,
    recurrent: Tensor,
    shift: Tensor,
    offsets: Tensor,
    states: Tensor,
    previous_states: Tensor,
    gates: Tensor,
) -> None:
    _launch(_forward, offsets, previous_states, from_input, recurrent, shift, states, previous_states, gates)


def lstm_backward(
    grad: Tensor, recurrent: Tensor, offsets: Tensor, previous_states: Tensor, gates: Tensor, dfrom_input: Tensor
) -> None:
    _launch(
        _backward,
        offsets,
        previous_states,
        grad,
        recurrent,
        previous_states,
        gates,
        dfrom_input,
        torch.empty_like(previous_states),
    )
