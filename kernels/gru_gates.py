"""The elementwise gates of a GRU cell. A program processes a contiguous block of the flattened state."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_launch_options, scale_block_for_interpreter
from .tiles import get_program_rows, tanh

_BLOCK = scale_block_for_interpreter(512)


@triton.jit
def _load_float32(source: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(source, valid, other=0.0).to(tl.float32)


@triton.jit
def _get_gate_offsets(indices: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The offset in [N, 3·D] of the reset gate of each element of [N, D]."""
    return indices // WIDTH * (3 * WIDTH) + indices % WIDTH


@triton.jit
def _compute_gates(
    from_input: tl.tensor, from_state: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    reset = tl.sigmoid(_load_float32(from_input, valid) + _load_float32(from_state, valid))
    update = tl.sigmoid(_load_float32(from_input + WIDTH, valid) + _load_float32(from_state + WIDTH, valid))
    state_projection = _load_float32(from_state + 2 * WIDTH, valid)
    return (
        reset,
        update,
        tanh(_load_float32(from_input + 2 * WIDTH, valid) + reset * state_projection),
        state_projection,
    )


@triton.jit(do_not_specialize=["row_count"])
def _forward(
    from_input: tl.tensor,
    from_state: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    indices = get_program_rows(BLOCK)
    valid, gate = indices // WIDTH < row_count, _get_gate_offsets(indices, WIDTH)
    _reset, update, candidate_state, _state_projection = _compute_gates(
        from_input + gate, from_state + gate, valid, WIDTH
    )
    tl.store(out + indices, (1 - update) * candidate_state + update * _load_float32(state + indices, valid), valid)


@triton.jit(do_not_specialize=["row_count"])
def _backward(
    from_input: tl.tensor,
    from_state: tl.tensor,
    state: tl.tensor,
    grad: tl.tensor,
    dfrom_input: tl.tensor,
    dfrom_state: tl.tensor,
    dstate: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    indices = get_program_rows(BLOCK)
    valid, gate = indices // WIDTH < row_count, _get_gate_offsets(indices, WIDTH)
    reset, update, candidate_state, state_projection = _compute_gates(
        from_input + gate, from_state + gate, valid, WIDTH
    )
    upstream = _load_float32(grad + indices, valid)
    dcandidate = upstream * (1 - update) * (1 - candidate_state * candidate_state)
    dreset = dcandidate * state_projection * reset * (1 - reset)
    dupdate = upstream * (_load_float32(state + indices, valid) - candidate_state) * update * (1 - update)
    tl.store(dfrom_input + gate, dreset, valid)
    tl.store(dfrom_state + gate, dreset, valid)
    tl.store(dfrom_input + gate + WIDTH, dupdate, valid)
    tl.store(dfrom_state + gate + WIDTH, dupdate, valid)
    tl.store(dfrom_input + gate + 2 * WIDTH, dcandidate, valid)
    tl.store(dfrom_state + gate + 2 * WIDTH, dcandidate * reset, valid)
    tl.store(dstate + indices, upstream * update, valid)


def _launch(kernel: triton.JITFunction, from_input: Tensor, from_state: Tensor, state: Tensor, *rest: Tensor) -> None:
    if state.numel():
        kernel[(cdiv(state.numel(), _BLOCK),)](
            from_input, from_state, state, *rest, *state.shape, _BLOCK, **get_launch_options()
        )


def gru_forward(from_input: Tensor, from_state: Tensor, state: Tensor, out: Tensor) -> None:
    _launch(_forward, from_input, from_state, state, out)


def gru_backward(
    from_input: Tensor,
    from_state: Tensor,
    state: Tensor,
    grad: Tensor,
    dfrom_input: Tensor,
    dfrom_state: Tensor,
    dstate: Tensor,
) -> None:
    _launch(_backward, from_input, from_state, state, grad, dfrom_input, dfrom_state, dstate)
