"""Device functions that the kernels share. A set of rows is a vector of pointers to their starts, and a mask."""

import triton
import triton.language as tl

from .launch import INTERPRETED


@triton.jit
def get_program_rows(ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows along the first axis of the grid, in 64 bits."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def load_stored(starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, columns] in the stored dtype, with zeros outside."""
    return tl.load(starts[:, None] + columns[None, :], valid[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def load(starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_stored(starts, valid, columns, WIDTH).to(tl.float32)


@triton.jit
def store(starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    tl.store(starts[:, None] + columns[None, :], tile, valid[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def add_atomically(
    starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    tl.atomic_add(starts[:, None] + columns[None, :], tile, valid[:, None] & (columns < WIDTH)[None, :], sem="relaxed")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in float32. A float32 `a` narrows to a bfloat16 `b`, but not to float16, where it would underflow.

    The interpreter has no bfloat16 arithmetic, and unlike a tensor core's, its rounding depends on the operands'
    layout. So there a product with half-precision values is taken in float64.
    """
    if INTERPRETED and b.dtype != tl.float32:
        wide_a, wide_b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(wide_a, wide_b, out_dtype=tl.float64).to(tl.float32)
    elif b.dtype == tl.bfloat16 or (a.dtype == tl.float16 and b.dtype == tl.float16):
        total = tl.dot(a.to(b.dtype), b, total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def compute_row_products(
    a: tl.tensor, a_valid: tl.tensor, b: tl.tensor, b_valid: tl.tensor, WIDTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """[a's rows, b's rows]: every inner product. The width is taken in steps, so registers do not grow with it."""
    # Rows that are not aligned are loaded a value at a time, each through an address of its own.
    STEP: tl.constexpr = 16 if b.shape[0] > 128 or WIDTH % 4 != 0 else 32
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    for first in range(0, WIDTH, STEP):
        columns = first + tl.arange(0, STEP)
        left, right = load_stored(a, a_valid, columns, WIDTH), load_stored(b, b_valid, columns, WIDTH)
        total = dot(left, tl.trans(right), total, PRECISION)
    return total


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` without the three instructions that keep a subnormal result."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def update_running_max(running_max: tl.tensor, candidate: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of a streaming softmax: the new maximum, a finite value to subtract, and the earlier sums' factor."""
    maximum = tl.maximum(running_max, candidate)
    shift = tl.where(maximum == float("-inf"), 0.0, maximum)
    return maximum, shift, exp(running_max - shift)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice. Near 0, where 1 − exp cancels, it uses the Taylor series."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def find_segments(offsets: tl.tensor, segments: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The last s < segments with offsets[s] ≤ position, by bisection."""
    low = tl.zeros(positions.shape, tl.int64)
    span = tl.zeros((), tl.int64) + segments
    # Triton 3.6 fails on a loop of loads that provably never runs, so this one runs for a constant 1 too.
    while span > 0:
        half = span // 2
        low = tl.where(tl.load(offsets + low + half) <= positions, low + half, low)
        span = tl.where(half > 0, span - half, 0)
    return low
