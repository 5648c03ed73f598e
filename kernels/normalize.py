"""Row-wise L2 normalization. A program reads its rows twice, the second time from cache."""

import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.normalize import MIN_NORM

from .launch import cdiv, get_block_size, get_launch_options, scale_block_for_interpreter
from .tiles import get_program_rows, load, store

_MIN_NORM = tl.constexpr(MIN_NORM)
_TILE = 1024


@triton.jit
def clamp_norm(norm: tl.tensor) -> tl.tensor:
    return tl.where(norm < _MIN_NORM, _MIN_NORM, norm)  # unlike tl.maximum, this keeps a NaN


@triton.jit
def compute_row_norms(starts: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    squares = tl.zeros(valid.shape, tl.float32)
    for first in range(0, WIDTH, BLOCK):
        tile = load(starts, valid, first + tl.arange(0, BLOCK), WIDTH)
        squares += tl.sum(tile * tile, 1)
    return tl.sqrt_rn(squares)


@triton.jit
def normalize_vjp(grad: tl.tensor, normalized: tl.tensor, radial_component: tl.tensor, norm: tl.tensor) -> tl.tensor:
    """Vector-Jacobian product of L2 normalization, given radial_component = grad · normalized."""
    return (grad - normalized * tl.where(norm < _MIN_NORM, 0.0, radial_component)[:, None]) / clamp_norm(norm)[:, None]


@triton.jit(do_not_specialize=["row_count"])
def _forward(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = get_program_rows(ROWS)
    valid = rows < row_count
    norm = compute_row_norms(x + rows * WIDTH, valid, WIDTH, BLOCK)
    tl.store(norms + rows, norm, valid)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        normalized = load(x + rows * WIDTH, valid, columns, WIDTH) / clamp_norm(norm)[:, None]
        store(out + rows * WIDTH, valid, columns, WIDTH, normalized * scale)


@triton.jit(do_not_specialize=["row_count"])
def _backward(
    x: tl.tensor,
    norms: tl.tensor,
    grad: tl.tensor,
    scale: tl.tensor,
    dx: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = get_program_rows(ROWS)
    valid, starts = rows < row_count, rows * WIDTH
    norm = tl.load(norms + rows, valid, other=1.0)
    radial_component = tl.zeros((ROWS,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        normalized = load(x + starts, valid, columns, WIDTH) / clamp_norm(norm)[:, None]
        radial_component += tl.sum(normalized * load(grad + starts, valid, columns, WIDTH), 1)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        normalized = load(x + starts, valid, columns, WIDTH) / clamp_norm(norm)[:, None]
        gradient = normalize_vjp(load(grad + starts, valid, columns, WIDTH), normalized, radial_component, norm)
        store(dx + starts, valid, columns, WIDTH, gradient * scale)


def _launch(kernel: triton.JITFunction, x: Tensor, *arguments: Tensor | float) -> None:
    columns = get_block_size(x.shape[1], _TILE)
    rows = scale_block_for_interpreter(_TILE // columns)
    kernel[(cdiv(x.shape[0], rows),)](x, *arguments, *x.shape, rows, columns, **get_launch_options())


def normalize_forward(x: Tensor, scale: float, out: Tensor, norm: Tensor) -> None:
    _launch(_forward, x, scale, out, norm)


def normalize_backward(x: Tensor, norm: Tensor, grad: Tensor, scale: float, dx: Tensor) -> None:
    _launch(_backward, x, norm, grad, scale, dx)
