"""Uniformity: cross-entropy's first sweep without the diagonal, after a normalization and before a reduction."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.scores import Scores

from .cross_entropy import compute_softmax
from .cross_entropy_gradients import Softmax
from .launch import cdiv, get_block_size, get_launch_options, scale_block_for_interpreter
from .normalize import clamp_norm, compute_row_norms, normalize_vjp
from .scores import create_tilings
from .tiles import exp, get_program_rows, load, store, update_running_max

_REDUCED_ROWS = tl.constexpr(2048)  # per iteration


class UnitRows(NamedTuple):
    """−t‖a − b‖² = 2t a·b − t‖a‖² − t‖b‖²."""

    units: Tensor  # [B, D] in the input's dtype
    queries: Tensor  # [B, D] 2t · units
    norms: Tensor  # [B] of the input's rows
    penalties: Tensor  # [B] −t‖unit‖²
    ones: Tensor  # [B]
    t: float
    WIDTH: tl.constexpr
    ROWS: tl.constexpr
    BLOCK: tl.constexpr


@triton.jit
def _load_units(
    u: UnitRows, x: tl.tensor, rows: tl.tensor, valid: tl.tensor, norm: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return tl.div_rn(load(x + rows * u.WIDTH, valid, columns, u.WIDTH), clamp_norm(norm)[:, None])


@triton.jit(do_not_specialize=["row_count"])
def _normalize_rows(u: UnitRows, x: tl.tensor, row_count: tl.tensor) -> None:
    rows = get_program_rows(u.ROWS)
    valid, starts = rows < row_count, rows * u.WIDTH
    norm, squares = compute_row_norms(x + starts, valid, u.WIDTH, u.BLOCK), tl.zeros((u.ROWS,), tl.float32)
    for first in range(0, u.WIDTH, u.BLOCK):
        columns = first + tl.arange(0, u.BLOCK)
        normalized = _load_units(u, x, rows, valid, norm, columns)
        store(u.units + starts, valid, columns, u.WIDTH, normalized)
        store(u.queries + starts, valid, columns, u.WIDTH, normalized * (2 * u.t))
        squares += tl.sum(normalized * normalized, 1)
    tl.store(u.norms + rows, norm, valid)
    tl.store(u.penalties + rows, -u.t * squares, valid)
    tl.store(u.ones + rows, 1.0, valid)


@triton.jit
def _load_row_sums(u: UnitRows, softmax: Softmax, rows: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's sum over its pairs, as exp(exponent) / reciprocal."""
    exponents = tl.load(softmax.maxima + rows, valid, other=float("-inf")) + tl.load(u.penalties + rows, valid, other=0)
    return exponents, tl.load(softmax.reciprocal_totals + rows, valid, other=1.0)


@triton.jit
def _compute_radial_component(
    u: UnitRows, x: tl.tensor, means: tl.tensor, rows: tl.tensor, valid: tl.tensor, norm: tl.tensor, removed: tl.tensor
) -> tl.tensor:
    """unit · (mean − removed · unit) for each row."""
    radial = tl.zeros_like(norm)
    for first in range(0, u.WIDTH, u.BLOCK):
        columns = first + tl.arange(0, u.BLOCK)
        normalized = _load_units(u, x, rows, valid, norm, columns)
        radial += tl.sum(
            normalized * (load(means + rows * u.WIDTH, valid, columns, u.WIDTH) - normalized * removed[:, None]), 1
        )
    return radial


@triton.jit(do_not_specialize=["row_count"])
def _reduce_rows(
    u: UnitRows,
    softmax: Softmax,
    x: tl.tensor,
    means: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    row_count: tl.tensor,
    pair_count: tl.tensor,
) -> None:
    """`means` holds each row's weighted mean of the other unit rows. Every program recomputes the total."""
    running_max, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, row_count, _REDUCED_ROWS):
        other_rows = first + tl.arange(0, _REDUCED_ROWS)
        other_exponents, other_reciprocals = _load_row_sums(u, softmax, other_rows, other_rows < row_count)
        running_max, shift, rescale = update_running_max(running_max, tl.max(other_exponents))
        total = total * rescale + tl.sum(exp(other_exponents - shift) / other_reciprocals)
    tl.store(value, running_max + tl.log(total / pair_count), tl.program_id(0) == 0)
    if gradient is not None:
        rows = get_program_rows(u.ROWS)
        valid, starts = rows < row_count, rows * u.WIDTH
        exponents, reciprocals = _load_row_sums(u, softmax, rows, valid)
        # Pair weights are symmetric, so a row's gradient is twice what it gets as the first of a pair.
        factor = tl.div_rn(4 * u.t * exp(exponents - running_max), reciprocals * total)
        norm = tl.load(u.norms + rows, valid, other=1.0)
        # The radial component can dominate a mean, so it is projected out twice to remove the rounding error too.
        radial = _compute_radial_component(u, x, means, rows, valid, norm, tl.zeros_like(norm))
        remainder = _compute_radial_component(u, x, means, rows, valid, norm, radial)
        for first in range(0, u.WIDTH, u.BLOCK):
            columns = first + tl.arange(0, u.BLOCK)
            normalized = _load_units(u, x, rows, valid, norm, columns)
            mean = load(means + starts, valid, columns, u.WIDTH) - normalized * radial[:, None]
            tangential = normalize_vjp(mean, normalized, remainder, norm)
            store(gradient + starts, valid, columns, u.WIDTH, tangential * factor[:, None])


def uniformity_forward(x: Tensor, t: float, needs_grad: bool, value: Tensor, gradient: Tensor) -> None:
    row_count, width = x.shape
    columns = get_block_size(width, 256)
    rows = scale_block_for_interpreter(2048 // columns)
    norms, penalties, ones, log_sums = (value.new_empty(row_count) for _ in range(4))
    units, queries, means = x.new_empty(x.shape), x.new_empty(x.shape), gradient.new_empty(gradient.shape)
    unit_rows = UnitRows(units, queries, norms, penalties, ones, t, *map(tl.constexpr, (width, rows, columns)))
    _normalize_rows[(cdiv(row_count, rows),)](unit_rows, x, row_count, **get_launch_options())
    scores = Scores._make([queries, units, *[None] * 7, penalties])
    (tiling,) = create_tilings(scores, "softmax", mask_diagonal=True)
    softmax = compute_softmax(tiling, units, None, ones, log_sums, means if needs_grad else None)
    outputs, pair_count = (value, gradient if needs_grad else None), float(row_count * (row_count - 1))
    _reduce_rows[(cdiv(row_count, rows) if needs_grad else 1,)](
        unit_rows, softmax, x, means, *outputs, row_count, pair_count, **get_launch_options()
    )
