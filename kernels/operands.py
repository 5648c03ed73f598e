"""Matrices packed for the tensor cores: half precision, aligned, and padded with zeros, so that loads need no mask.

A float32 row is divided by a power of two, which brings it into float16's range, and split into a high and a low
plane. Together they hold 23 significant bits. Three float16 products (low·high, high·low, high·high) then give
float32's accuracy at half the cost of tf32x3, and the split is done once instead of for every tile. The high plane
alone is as precise as tf32. bfloat16 has float32's range, so it is copied without a scale.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_dot_precision
from .tiles import dot, load

_SCALED_EXPONENT = tl.constexpr(14)  # a scaled row's largest magnitude is in [2^14, 2^15)


class Encoding(NamedTuple):
    PLANES: tl.constexpr
    SCALED: tl.constexpr  # float16 with a scale for each row, or else bfloat16


class Operands(NamedTuple):
    planes: Tensor  # [rows, PLANES, PADDED_WIDTH]
    scales: Tensor  # [rows]
    encoding: Encoding
    PADDED_WIDTH: tl.constexpr
    BLOCK: tl.constexpr  # columns that a program holds at once


class Block(NamedTuple):
    """Some rows and columns of the operands, inside a kernel."""

    high: tl.tensor
    low: tl.tensor  # unused if there is one plane
    scales: tl.tensor


def choose_encoding(dtype: torch.dtype) -> Encoding:
    return Encoding(
        tl.constexpr(2 if get_dot_precision(dtype) == "tf32x3" else 1), tl.constexpr(dtype != torch.bfloat16)
    )


def choose_block(width: int) -> int:
    """Widths share two block sizes, and so their compiled kernels."""
    return 64 if width <= 64 else 128


def allocate_operands(encoding: Encoding, row_count: int, width: int, device: torch.device) -> Operands:
    columns, dtype = choose_block(width), torch.float16 if encoding.SCALED.value else torch.bfloat16
    padded_width = max(1, cdiv(width, columns)) * columns
    planes = torch.empty(row_count, encoding.PLANES.value, padded_width, dtype=dtype, device=device)
    scales = planes.new_empty(row_count, dtype=torch.float32)
    return Operands(planes, scales, encoding, tl.constexpr(padded_width), tl.constexpr(columns))


@triton.jit
def _compute_scale(magnitude: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two by which values up to `magnitude` are divided, and its reciprocal. Both are normal numbers."""
    exponent = tl.maximum((magnitude.to(tl.int32, bitcast=True) >> 23 & 255) - _SCALED_EXPONENT, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _split_planes(encoding: Encoding, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = values.to(tl.float16 if encoding.SCALED else tl.bfloat16)
    low = high
    if encoding.PLANES == 2:
        low = (values - high.to(tl.float32)).to(tl.float16)
    return high, low


@triton.jit
def encode_block(encoding: Encoding, values: tl.tensor) -> Block:
    """A float32 tile in a scaled encoding, for an operand that is used once and so not worth packing."""
    scales, reciprocals = _compute_scale(tl.max(tl.abs(values), 1))
    high, low = _split_planes(encoding, values * reciprocals[:, None])
    return Block(high, low, scales)


@triton.jit
def pack_rows(operands: Operands, rows: tl.tensor, starts: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Fills `rows` from the source rows that begin at `starts`, or with zeros where they are not `valid`."""
    reciprocal = tl.full(rows.shape, 1.0, tl.float32)
    if operands.encoding.SCALED:
        magnitude = tl.zeros(rows.shape, tl.float32)
        for first in tl.static_range(0, operands.PADDED_WIDTH, operands.BLOCK):
            values = load(starts, valid, first + tl.arange(0, operands.BLOCK), WIDTH)
            magnitude = tl.maximum(magnitude, tl.max(tl.abs(values), 1))
        scale, reciprocal = _compute_scale(magnitude)
        tl.store(operands.scales + rows, scale)
    destinations = operands.planes + rows * (operands.encoding.PLANES * operands.PADDED_WIDTH)
    for first in tl.static_range(0, operands.PADDED_WIDTH, operands.BLOCK):
        columns = first + tl.arange(0, operands.BLOCK)
        high, low = _split_planes(operands.encoding, load(starts, valid, columns, WIDTH) * reciprocal[:, None])
        tl.store(destinations[:, None] + columns[None, :], high)
        if operands.encoding.PLANES == 2:
            tl.store(destinations[:, None] + operands.PADDED_WIDTH + columns[None, :], low)


@triton.jit
def load_block(
    operands: Operands, first_row: tl.tensor, first_column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Block:
    STRIDE: tl.constexpr = operands.encoding.PLANES * operands.PADDED_WIDTH
    start = operands.planes + first_row.to(tl.int64) * STRIDE + first_column
    pointers = start + (tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :])
    high = tl.load(pointers)
    low = high
    if operands.encoding.PLANES == 2:
        low = tl.load(pointers + operands.PADDED_WIDTH)
    scales = tl.full((ROWS,), 1.0, tl.float32)
    if operands.encoding.SCALED:
        scales = tl.load(operands.scales + first_row + tl.arange(0, ROWS))
    return Block(high, low, scales)


@triton.jit
def _add_row_products(a: tl.tensor, b: tl.tensor, total: tl.tensor, TRANSPOSE: tl.constexpr) -> tl.tensor:
    return dot(b, tl.trans(a), total, None) if TRANSPOSE else dot(a, tl.trans(b), total, None)


@triton.jit
def multiply_rows(encoding: Encoding, a: Block, b: Block, TRANSPOSE: tl.constexpr) -> tl.tensor:
    """a · bᵀ or its transpose, with the same bits either way, before the rows' scales.

    Tensor cores truncate their sums, so the small terms come first.
    """
    M: tl.constexpr = a.high.shape[0]
    N: tl.constexpr = b.high.shape[0]
    total = tl.zeros((N, M) if TRANSPOSE else (M, N), tl.float32)
    if encoding.PLANES == 2:
        total = _add_row_products(a.high, b.low, _add_row_products(a.low, b.high, total, TRANSPOSE), TRANSPOSE)
    return _add_row_products(a.high, b.high, total, TRANSPOSE)


@triton.jit
def add_weighted_rows(
    encoding: Encoding, weights: tl.tensor, factors: tl.tensor, block: Block, total: tl.tensor
) -> tl.tensor:
    """total + (weights · factors) @ block, for weights [M, K] in [−1, 1] and factors [K].

    Scaled operands are summed from zero and then added, so that truncation does not build up over a long loop.
    """
    if encoding.SCALED:
        factors *= block.scales
        scale, reciprocal = _compute_scale(tl.max(tl.abs(factors)))
        high, low = _split_planes(encoding, weights * (factors * reciprocal)[None, :])
        partial = tl.zeros_like(total)
        if encoding.PLANES == 2:
            partial = dot(high, block.low, dot(low, block.high, partial, None), None)
        total += dot(high, block.high, partial, None) * scale
    else:
        total = dot(weights * factors[None, :], block.high, total, None)
    return total
