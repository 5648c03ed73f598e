"""Diffusion attention through its summary S [H, D + 1, E + 1], normalizing rows as they are read.

Both passes use three kernels: summarize rows, multiply normalized rows by a summary, and the gradient of those rows.
S[:D, :E] goes through the tensor cores. Its last row and column are plain sums, and stay in float32.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.diffusion_attention import MIN_MEAN_WEIGHT

from .launch import cdiv, get_block_size, get_launch_options, is_hopper, split_across_programs
from .normalize import clamp_norm, compute_row_norms, normalize_vjp
from .operands import (
    Encoding,
    Operands,
    add_weighted_rows,
    allocate_operands,
    choose_block,
    choose_encoding,
    encode_block,
    load_block,
    multiply_rows,
    pack_rows,
)
from .tiles import get_program_rows, load, store

_MIN_MEAN_WEIGHT = tl.constexpr(MIN_MEAN_WEIGHT)
_MAX_WIDTH = 512  # the gradient of a unit row needs the whole row in registers
_SUMMED_ROWS = tl.constexpr(32)  # per iteration
_PACKED_ROWS = tl.constexpr(16)  # per program


class Rows(NamedTuple):
    """Queries or keys [n, H, D], and the width E of the values that go with them."""

    source: Tensor
    encoding: Encoding
    HEADS: tl.constexpr
    D: tl.constexpr
    E: tl.constexpr
    PADDED_D: tl.constexpr  # a power of two: the rows of each head in a packed summary


@triton.jit
def _get_head_rows(r: Rows, rows: tl.tensor) -> tl.tensor:
    """Indices in [n·H] for the head on the second axis of the grid."""
    return rows * r.HEADS + tl.program_id(1)


@triton.jit
def _get_summary(r: Rows, summaries: tl.tensor, index: tl.tensor) -> tl.tensor:
    return summaries + index.to(tl.int64) * ((r.D + 1) * (r.E + 1))


@triton.jit
def _load_units(r: Rows, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Some columns of the normalized rows, and the rows' norms."""
    source = load(r.source + rows * r.D, valid, columns, r.D)
    if columns.shape[0] >= r.D:
        norm = tl.sqrt_rn(tl.sum(source * source, 1))
    else:
        norm = compute_row_norms(r.source + rows * r.D, valid, r.D, columns.shape[0])
    return source / clamp_norm(norm)[:, None], norm


@triton.jit
def _compute_denominator(r: Rows, summary: tl.tensor, key_products: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum of a query's weights from q̂·Σk̂, clamped to its minimum, and whether the clamp left it unchanged."""
    key_count = tl.load(summary + r.D * (r.E + 1) + r.E)
    minimum, total = _MIN_MEAN_WEIGHT * tl.maximum(key_count, 1.0), key_products + key_count
    return tl.where(total < minimum, minimum, total), total >= minimum


@triton.jit(do_not_specialize=["row_count", "steps_per_split"])
def _summarize(
    r: Rows,
    values: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    steps_per_split: tl.tensor,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """partials [splits, H, D + 1, E + 1] = Σ [unit, 1]ᵀ [a · value, b], with factors [n, H, 2] = (a, b), or (1, 1)."""
    E_BLOCKS: tl.constexpr = (r.E + BLOCK_E - 1) // BLOCK_E + (r.E == 0)
    d_block, e_block = tl.program_id(2) // E_BLOCKS, tl.program_id(2) % E_BLOCKS
    d_indices, e_indices = d_block * BLOCK_D + tl.arange(0, BLOCK_D), e_block * BLOCK_E + tl.arange(0, BLOCK_E)
    total, b_sums = tl.zeros((BLOCK_D, BLOCK_E), tl.float32), tl.zeros((_SUMMED_ROWS, 1), tl.float32)
    # Sums over rows are finished after the loop. A thread holds rows 8 apart, so it adds those without communication.
    unit_sums, value_sums = tl.zeros((8, BLOCK_D), tl.float32), tl.zeros((8, BLOCK_E), tl.float32)
    for step in range(steps_per_split):
        indices = (tl.program_id(0).to(tl.int64) * steps_per_split + step) * _SUMMED_ROWS + tl.arange(0, _SUMMED_ROWS)
        rows, valid = _get_head_rows(r, indices), indices < row_count
        normalized, _norm = _load_units(r, rows, valid, d_indices)
        value, b = load(values + rows * r.E, valid, e_indices, r.E), valid.to(tl.float32)[:, None]
        if factors is not None:
            value *= tl.load(factors + 2 * rows[:, None], valid[:, None], other=0.0)
            b = tl.load(factors + 2 * rows[:, None] + 1, valid[:, None], other=0.0)
        unit_sums += tl.sum(tl.reshape(normalized * b, (_SUMMED_ROWS // 8, 8, BLOCK_D)), 0)
        value_sums += tl.sum(tl.reshape(value, (_SUMMED_ROWS // 8, 8, BLOCK_E)), 0)
        b_sums += b
        ones = tl.full((_SUMMED_ROWS,), 1.0, tl.float32)
        total = add_weighted_rows(r.encoding, tl.trans(normalized), ones, encode_block(r.encoding, value), total)
    partial = _get_summary(r, partials, tl.program_id(0) * r.HEADS + tl.program_id(1))
    starts, last_row = partial + d_indices * (r.E + 1), partial + r.D * (r.E + 1)
    store(starts, d_indices < r.D, e_indices, r.E, total)
    if e_block == 0:
        tl.store(starts + r.E, tl.sum(unit_sums, 0), d_indices < r.D)
    if d_block == 0:
        tl.store(last_row + e_indices, tl.sum(value_sums, 0), e_indices < r.E)
    tl.store(last_row + r.E, tl.sum(b_sums), tl.program_id(2) == 0)


@triton.jit
def _pack_summaries(r: Rows, summaries: tl.tensor, packed: Operands) -> None:
    d_indices = get_program_rows(_PACKED_ROWS)
    starts = _get_summary(r, summaries, tl.program_id(1)) + d_indices * (r.E + 1)
    pack_rows(packed, tl.program_id(1) * r.PADDED_D + d_indices, starts, d_indices < r.D, r.E)


@triton.jit(do_not_specialize=["row_count"])
def _apply_summary(
    r: Rows,
    summaries: tl.tensor,
    packed: Operands,
    out: tl.tensor,
    row_count: tl.tensor,
    DIVIDE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out = [unit, 1] · S[:, :E], over the sum of the weights if DIVIDE."""
    rows, valid = _get_head_rows(r, get_program_rows(ROWS)), get_program_rows(ROWS) < row_count
    summary, first_column = _get_summary(r, summaries, tl.program_id(1)), tl.program_id(2) * packed.BLOCK
    total, key_products = tl.zeros((ROWS, packed.BLOCK), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, r.D, STEP):
        d_indices = first + tl.arange(0, STEP)
        normalized, _norm = _load_units(r, rows, valid, d_indices)
        if DIVIDE:
            key_sums = tl.load(summary + d_indices * (r.E + 1) + r.E, d_indices < r.D, other=0.0)
            key_products += tl.sum(normalized * key_sums[None, :], 1)
        summary_block = load_block(packed, tl.program_id(1) * r.PADDED_D + first, first_column, STEP, packed.BLOCK)
        total = add_weighted_rows(r.encoding, normalized, tl.full((STEP,), 1.0, tl.float32), summary_block, total)
    e_indices = first_column + tl.arange(0, packed.BLOCK)
    total += tl.load(summary + r.D * (r.E + 1) + e_indices, e_indices < r.E, other=0.0)[None, :]
    if DIVIDE:
        denominator, _is_unclamped = _compute_denominator(r, summary, key_products)
        total /= denominator[:, None]
    store(out + rows * r.E, valid, e_indices, r.E, total)


@triton.jit(do_not_specialize=["row_count"])
def _compute_source_gradient(
    r: Rows,
    values: tl.tensor,
    summaries: tl.tensor,
    packed: Operands,
    factors: tl.tensor,
    dsource: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The unit rows' gradient is [a · value, b] · S[:D]ᵀ. Keys have a = b = 1.

    For queries `values` is the output's gradient; (a, b) carry it through the division, and are left in `factors`.
    """
    rows, valid = _get_head_rows(r, get_program_rows(ROWS)), get_program_rows(ROWS) < row_count
    summary, d_indices = _get_summary(r, summaries, tl.program_id(1)), tl.arange(0, r.PADDED_D)
    dnormalized, numerator_products = tl.zeros((ROWS, r.PADDED_D), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, r.E, STEP):
        e_indices = first + tl.arange(0, STEP)
        value = load(values + rows * r.E, valid, e_indices, r.E)
        if factors is not None:
            value_sums = tl.load(summary + r.D * (r.E + 1) + e_indices, e_indices < r.E, other=0.0)
            numerator_products += tl.sum(value * value_sums[None, :], 1)
        left = encode_block(r.encoding, value)
        right = load_block(packed, tl.program_id(1) * r.PADDED_D, first, r.PADDED_D, STEP)
        dnormalized += multiply_rows(r.encoding, left, right, False) * left.scales[:, None] * right.scales[None, :]
    last_column = tl.load(summary + d_indices * (r.E + 1) + r.E, d_indices < r.D, other=0.0)[None, :]
    normalized, norm = _load_units(r, rows, valid, d_indices)
    value_products, key_products = tl.sum(dnormalized * normalized, 1), tl.sum(normalized * last_column, 1)
    a, b = tl.full((ROWS,), 1.0, tl.float32), tl.full((ROWS,), 1.0, tl.float32)
    if factors is not None:
        denominator, is_unclamped = _compute_denominator(r, summary, key_products)
        a = 1 / denominator
        b = tl.where(is_unclamped, -(numerator_products + value_products) * a * a, 0.0)
        tl.store(factors + 2 * rows, a, valid)
        tl.store(factors + 2 * rows + 1, b, valid)
    dnormalized, radial = a[:, None] * dnormalized + b[:, None] * last_column, a * value_products + b * key_products
    store(dsource + rows * r.D, valid, d_indices, r.D, normalize_vjp(dnormalized, normalized, radial, norm))


class _Launcher:
    """The kernels on one tensor of queries or keys."""

    def __init__(self, source: Tensor, summary: Tensor) -> None:
        (self.row_count, self.heads, self.d), self.e = source.shape, summary.shape[2] - 1
        self.summary, self.padded_d = summary, max(64, get_block_size(self.d))
        # Rows off a 16-byte boundary need an address for every element, which leaves fewer registers.
        self.use_large_tiles = is_hopper() and self.d <= 128 and self.d % 4 == self.e % 4 == 0
        # A summary is float32, so with bfloat16 rows it keeps more bits as scaled float16.
        encoding = choose_encoding(torch.float32 if source.dtype == torch.float32 else torch.float16)
        self.rows = Rows(source, encoding, *map(tl.constexpr, (self.heads, self.d, self.e, self.padded_d)))

    def summarize(self, values: Tensor, factors: Tensor | None, out: Tensor) -> None:
        block_d, block_e = choose_block(self.d), choose_block(self.e) if self.use_large_tiles else 64
        block_count = max(1, cdiv(self.d, block_d)) * max(1, cdiv(self.e, block_e))
        step_count = cdiv(self.row_count, _SUMMED_ROWS.value)
        split_count, steps_per_split = split_across_programs(
            step_count, self.heads * block_count, out.device, per_processor=1
        )
        partials, sizes = out.new_empty(split_count, *out.shape), (self.row_count, steps_per_split, block_d, block_e)
        stages = 3 if self.use_large_tiles and factors is None else 2  # a third stage of factors would spill
        _summarize[(split_count, self.heads, block_count)](
            self.rows, values, factors, partials, *sizes, **get_launch_options(warps=8, stages=stages)
        )
        torch.sum(partials, 0, out=out)

    def pack_summary(self) -> Operands:
        packed = allocate_operands(self.rows.encoding, self.heads * self.padded_d, self.e, self.summary.device)
        _pack_summaries[(self.padded_d // _PACKED_ROWS.value, self.heads)](
            self.rows, self.summary, packed, **get_launch_options()
        )
        return packed

    def apply_summary(self, packed: Operands, out: Tensor, divide: bool) -> None:
        rows, step, warps = (64, choose_block(self.d), 4) if self.use_large_tiles else (32, 64, 8)
        grid = (cdiv(self.row_count, rows), self.heads, cdiv(self.e, packed.BLOCK.value))
        _apply_summary[grid](
            self.rows, self.summary, packed, out, self.row_count, divide, rows, step, **get_launch_options(warps)
        )

    def compute_source_gradient(self, values: Tensor, packed: Operands, factors: Tensor | None, out: Tensor) -> None:
        rows, step, warps = (64, 64, 8) if self.use_large_tiles else (32 if self.d <= 128 else 16, 16, 8)
        _compute_source_gradient[(cdiv(self.row_count, rows), self.heads)](
            self.rows,
            values,
            self.summary,
            packed,
            factors,
            out,
            self.row_count,
            rows,
            step,
            **get_launch_options(warps),
        )


def _get_width_limit_reason(source: Tensor, *_rest: Any) -> str | None:
    return f"it supports queries and keys up to {_MAX_WIDTH} wide" if source.shape[2] > _MAX_WIDTH else None


get_diffusion_summarise_unsupported_reason = _get_width_limit_reason
get_diffusion_summarise_backward_unsupported_reason = _get_width_limit_reason
get_diffusion_attend_unsupported_reason = get_diffusion_attend_backward_unsupported_reason = _get_width_limit_reason


def diffusion_summarise(k: Tensor, v: Tensor, summary: Tensor) -> None:
    _Launcher(k, summary).summarize(v, None, summary)


def diffusion_summarise_backward(k: Tensor, v: Tensor, dsummary: Tensor, dk: Tensor, dv: Tensor) -> None:
    keys = _Launcher(k, dsummary)
    packed = keys.pack_summary()
    keys.apply_summary(packed, dv, divide=False)
    keys.compute_source_gradient(v, packed, None, dk)


def diffusion_attend(q: Tensor, summary: Tensor, out: Tensor) -> None:
    queries = _Launcher(q, summary)
    queries.apply_summary(queries.pack_summary(), out, divide=True)


def diffusion_attend_backward(q: Tensor, summary: Tensor, grad: Tensor, dq: Tensor, dsummary: Tensor) -> None:
    queries, factors = _Launcher(q, summary), summary.new_empty(*q.shape[:2], 2)
    queries.compute_source_gradient(grad, queries.pack_summary(), factors, dq)
    queries.summarize(grad, factors, dsummary)
