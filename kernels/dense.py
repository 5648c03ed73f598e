"""A small dense layer. The backward pass computes all three gradients in one launch, each by its own range of programs.

Operands are converted in registers, so float32 weights and half-precision activations need no cast kernel.
Sizes are passed in units of ALIGNMENT elements, which gives wide loads without compiling for each layer's shape.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_dot_precision, get_launch_options
from .tiles import dot

_LONG_REDUCTION = 1024  # past this, small tiles spread a product over more programs
_BIAS_COLUMNS, _BIAS_ROWS = tl.constexpr(16), tl.constexpr(512)
_SIZES = ["row_count", "input_units", "output_units"]
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Tile(NamedTuple):
    SIDE: tl.constexpr
    DEPTH: tl.constexpr
    DTYPE: tl.constexpr  # of the operands
    PRECISION: tl.constexpr


@triton.jit
def _load_block(
    matrix: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, column_count: tl.tensor
) -> tl.tensor:
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(matrix + rows[:, None] * column_count + columns[None, :], mask, other=0.0)


@triton.jit
def _multiply(
    index: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile: Tile,
    TRANSPOSE_A: tl.constexpr,
    TRANSPOSE_B: tl.constexpr,
) -> None:
    """Tile `index` of out [m, n] = a [m, k] · b [k, n] + bias. A transposed operand is stored column-major."""
    rows = index // tl.cdiv(n, tile.SIDE) * tile.SIDE + tl.arange(0, tile.SIDE)
    columns = index % tl.cdiv(n, tile.SIDE) * tile.SIDE + tl.arange(0, tile.SIDE)
    total = tl.zeros((tile.SIDE, tile.SIDE), tl.float32)
    for step in range(tl.cdiv(k, tile.DEPTH)):
        inner = step * tile.DEPTH + tl.arange(0, tile.DEPTH)
        left = tl.trans(_load_block(a, inner, k, rows, m)) if TRANSPOSE_A else _load_block(a, rows, m, inner, k)
        right = tl.trans(_load_block(b, columns, n, inner, k)) if TRANSPOSE_B else _load_block(b, inner, k, columns, n)
        total = dot(left.to(tile.DTYPE), right.to(tile.DTYPE), total, tile.PRECISION)
    if bias is not None:
        total += tl.load(bias + columns, columns < n, other=0.0).to(tl.float32)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], total, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tile: Tile,
    row_count: tl.tensor,
    input_units: tl.tensor,
    output_units: tl.tensor,
    ALIGNMENT: tl.constexpr,
) -> None:
    inputs, outputs = input_units * ALIGNMENT, output_units * ALIGNMENT
    _multiply(tl.program_id(0), x, weight, bias, out, row_count, outputs, inputs, tile, False, True)


@triton.jit(do_not_specialize=_SIZES)
def _backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    dx: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    x_tile: Tile,
    weight_tile: Tile,
    row_count: tl.tensor,
    input_units: tl.tensor,
    output_units: tl.tensor,
    ALIGNMENT: tl.constexpr,
) -> None:
    inputs, outputs, index = input_units * ALIGNMENT, output_units * ALIGNMENT, tl.program_id(0)
    weight_stop = tl.cdiv(outputs, weight_tile.SIDE) * tl.cdiv(inputs, weight_tile.SIDE)
    bias_stop = weight_stop
    if dbias is not None:
        bias_stop += tl.cdiv(outputs, _BIAS_COLUMNS)
    if index < weight_stop:
        _multiply(index, grad, x, None, dweight, outputs, inputs, row_count, weight_tile, True, False)
    elif index >= bias_stop:
        _multiply(index - bias_stop, grad, weight, None, dx, row_count, inputs, outputs, x_tile, False, False)
    elif dbias is not None:
        columns = (index - weight_stop) * _BIAS_COLUMNS + tl.arange(0, _BIAS_COLUMNS)
        total = tl.zeros((_BIAS_ROWS, _BIAS_COLUMNS), tl.float32)
        for first in range(0, row_count, _BIAS_ROWS):
            total += _load_block(grad, first + tl.arange(0, _BIAS_ROWS), row_count, columns, outputs).to(tl.float32)
        tl.store(dbias + columns, tl.sum(total, 0), columns < outputs)


def _choose_tile(reduction_length: int, dtype: torch.dtype) -> Tile:
    side, depth = (32, 128) if reduction_length > _LONG_REDUCTION else (64, 64)
    if dtype == torch.float32:
        depth //= 2  # tf32x3 holds each operand twice
    return Tile(*map(tl.constexpr, (side, depth, _DTYPES[dtype], get_dot_precision(dtype))))


def _count_tiles(matrix: Tensor, tile: Tile) -> int:
    return math.prod(cdiv(size, tile.SIDE.value) for size in matrix.shape)


def _get_sizes(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    alignment = math.gcd(4, *weight.shape)
    return len(x), weight.shape[1] // alignment, weight.shape[0] // alignment, alignment


def dense_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, _: torch.dtype, out: Tensor
) -> None:
    tile = _choose_tile(x.shape[1], dtype)
    _forward[(_count_tiles(out, tile),)](
        x, weight, bias, out, tile, *_get_sizes(x, weight), **get_launch_options(stages=3)
    )


def dense_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    _: torch.dtype,
    grad: Tensor,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
) -> None:
    x_tile, weight_tile = _choose_tile(len(weight), dtype), _choose_tile(len(x), dtype)
    bias_programs = 0 if bias is None else cdiv(len(bias), _BIAS_COLUMNS.value)
    grid = (_count_tiles(weight, weight_tile) + bias_programs + _count_tiles(x, x_tile),)
    sizes = _get_sizes(x, weight)
    _backward[grid](x, weight, grad, dx, dweight, dbias, x_tile, weight_tile, *sizes, **get_launch_options(stages=3))
