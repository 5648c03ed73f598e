"""The lookup and the RMSprop update of a table's selected rows. A program holds a few whole rows."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.table_rows import EPSILON, SQUARE_DECAY

from .launch import cdiv, get_block_size, scale_block_for_interpreter
from .normalize import clamp_norm, normalize_vjp
from .tiles import get_program_rows, load, store

_TILE = 512
_EPSILON = tl.constexpr(EPSILON)
_LOG_DECAY, _ONE_MINUS_DECAY = tl.constexpr(math.log(SQUARE_DECAY)), tl.constexpr(1 - SQUARE_DECAY)


@triton.jit(do_not_specialize=["row_count"])
def _lookup(
    table: tl.tensor,
    neighbours: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    NEIGHBOURS: tl.constexpr,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    indices, columns = get_program_rows(ROWS), tl.arange(0, BLOCK)
    valid = indices < row_count
    selected = tl.load(rows + indices, valid, other=0)
    vectors = load(table + selected * WIDTH, valid, columns, WIDTH)
    if neighbours is not None:
        total, count = tl.zeros_like(vectors), tl.zeros((ROWS,), tl.float32)
        for slot in tl.range(NEIGHBOURS, loop_unroll_factor=8):
            neighbour = tl.load(neighbours + selected * NEIGHBOURS + slot, valid, other=-1).to(tl.int64)
            total += load(table + neighbour * WIDTH, neighbour >= 0, columns, WIDTH)
            count += (neighbour >= 0).to(tl.float32)
        vectors += total / tl.maximum(count, 1.0)[:, None]
    if norms is not None:
        norm = tl.sqrt_rn(tl.sum(vectors * vectors, 1))
        tl.store(norms + indices, norm, valid)
        vectors /= clamp_norm(norm)[:, None]
    store(out + indices * WIDTH, valid, columns, WIDTH, vectors)


@triton.jit(do_not_specialize=["row_count"])
def _update(
    grad: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    step_number: tl.tensor,
    learning_rate: tl.tensor,
    table: tl.tensor,
    squares: tl.tensor,
    row_steps: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    indices, columns = get_program_rows(ROWS), tl.arange(0, BLOCK)
    valid = indices < row_count
    selected = tl.load(rows + indices, valid, other=0)
    valid &= selected != tl.load(rows + indices - 1, valid & (indices > 0), other=-1)
    gradient = load(grad + indices * WIDTH, valid, columns, WIDTH)
    if norms is not None:
        normalized, norm = (
            load(vectors + indices * WIDTH, valid, columns, WIDTH),
            tl.load(norms + indices, valid, other=1.0),
        )
        gradient = normalize_vjp(gradient, normalized, tl.sum(gradient * normalized, 1), norm)
    step = tl.load(step_number)
    decay = tl.exp((step - tl.load(row_steps + selected, valid, other=0)).to(tl.float32) * _LOG_DECAY)
    moments = tl.load(squares + selected, valid, other=0.0) * decay
    moments += tl.sum(gradient * gradient, 1) * (_ONE_MINUS_DECAY / WIDTH)
    factors = tl.load(learning_rate) / (tl.sqrt_rn(moments) + _EPSILON)
    updated = load(table + selected * WIDTH, valid, columns, WIDTH) - gradient * factors[:, None]
    tl.debug_barrier()  # several warps read a row's moment, and one of them overwrites it
    store(table + selected * WIDTH, valid, columns, WIDTH, updated)
    tl.store(squares + selected, moments, valid)
    tl.store(row_steps + selected, step, valid)


def _launch(kernel: triton.JITFunction, vectors: Tensor, *arguments: Tensor | int | None) -> None:
    columns = get_block_size(vectors.shape[1])
    rows = scale_block_for_interpreter(max(1, _TILE // columns))
    kernel[(cdiv(len(vectors), rows),)](*arguments, *vectors.shape, rows, columns)


def lookup_rows(table: Tensor, neighbours: Tensor | None, rows: Tensor, out: Tensor, norms: Tensor | None) -> None:
    _launch(_lookup, out, table, neighbours, rows, out, norms, 0 if neighbours is None else neighbours.shape[1])


def update_rows(grad: Tensor, *arguments: Tensor | None) -> None:
    _launch(_update, grad, grad, *arguments)
