"""Self-attention within packed sessions.

A program processes a contiguous range of rows, which may span several short sessions. It streams over all rows of
those sessions and masks the products between different ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_block_size, get_dot_precision, get_launch_options
from .tiles import (
    compute_row_products,
    dot,
    exp,
    find_segments,
    get_program_rows,
    load_stored,
    store,
    update_running_max,
)

_ROWS = tl.constexpr(16)
_BLOCK_ROWS = tl.constexpr(32)
_SIZES = ["row_count", "session_count"]


class Sessions(NamedTuple):
    qkv: Tensor
    scale: float
    WIDTH: tl.constexpr
    BLOCK: tl.constexpr
    PRECISION: tl.constexpr


class Softmax(NamedTuple):
    """What the backward pass needs of each query, [T] each."""

    maxima: Tensor
    totals: Tensor
    mean_dweights: Tensor


@triton.jit
def _get_query_rows(
    offsets: tl.tensor, row_count: tl.tensor, session_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, their validity mask, and the bounds of each one's session."""
    rows = get_program_rows(_ROWS)
    session = find_segments(offsets, session_count, tl.minimum(rows, row_count - 1))
    return rows, rows < row_count, tl.load(offsets + session), tl.load(offsets + session + 1)


@triton.jit
def _get_block_rows(first: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block of rows, its validity mask, and the [ROWS, BLOCK_ROWS] mask of pairs in the same session."""
    block_rows = tl.arange(0, _BLOCK_ROWS).to(tl.int64) + first
    return (
        block_rows,
        block_rows < tl.max(stop),
        (block_rows[None, :] >= start[:, None]) & (block_rows[None, :] < stop[:, None]),
    )


@triton.jit
def _get_qkv_starts(s: Sessions, packed: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The starts of some rows' q, k and v in [T, 3, D]."""
    starts = packed + rows * (3 * s.WIDTH)
    return starts, starts + s.WIDTH, starts + 2 * s.WIDTH


@triton.jit
def _compute_logits(
    s: Sessions, starts: tl.tensor, valid: tl.tensor, other: tl.tensor, block_valid: tl.tensor, same_session: tl.tensor
) -> tl.tensor:
    products = compute_row_products(starts, valid, other, block_valid, s.WIDTH, s.PRECISION)
    return tl.where(same_session, products * s.scale, float("-inf"))


@triton.jit
def _add_session_rows(
    s: Sessions,
    weights: tl.tensor,
    same_session: tl.tensor,
    starts: tl.tensor,
    block_valid: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """total + weights @ rows, over each program row's session only.

    A zero weight does not mask a value that is not finite. Such values are left out of the product, and a second
    product finds the results that they belong to, which become NaN.
    """
    rows = load_stored(starts, block_valid, tl.program_id(1) * s.BLOCK + tl.arange(0, s.BLOCK), s.WIDTH)
    is_finite = tl.abs(rows.to(tl.float32)) < float("inf")
    total = dot(
        tl.where(same_session, weights, 0.0), tl.where(is_finite, rows, tl.zeros_like(rows)), total, s.PRECISION
    )
    counts = tl.dot(same_session.to(tl.float16), tl.where(is_finite, 0.0, 1.0).to(tl.float16))
    return tl.where(counts > 0, float("nan"), total)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["offsets"])
def _attend(
    s: Sessions,
    offsets: tl.tensor,
    row_count: tl.tensor,
    session_count: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    softmax: Softmax,
) -> None:
    """Fills `out`, or given `grad` fills `softmax` instead."""
    rows, valid, start, stop = _get_query_rows(offsets, row_count, session_count)
    q, _k, _v = _get_qkv_starts(s, s.qkv, rows)
    running_max = tl.full((_ROWS,), float("-inf"), tl.float32)
    total, dweight = tl.zeros((_ROWS,), tl.float32), tl.zeros((_ROWS,), tl.float32)
    attended = tl.zeros((_ROWS, s.BLOCK), tl.float32)
    for first in range(tl.min(start), tl.max(stop), _BLOCK_ROWS):
        block_rows, block_valid, same_session = _get_block_rows(first, start, stop)
        _q, k, v = _get_qkv_starts(s, s.qkv, block_rows)
        logits = _compute_logits(s, q, valid, k, block_valid, same_session)
        running_max, shift, rescale = update_running_max(running_max, tl.max(logits, 1))
        weights = exp(logits - shift[:, None])
        total = total * rescale + tl.sum(weights, 1)
        if grad is None:
            attended = _add_session_rows(s, weights, same_session, v, block_valid, attended * rescale[:, None])
        else:
            dweights = compute_row_products(grad + rows * s.WIDTH, valid, v, block_valid, s.WIDTH, s.PRECISION)
            dweight = dweight * rescale + tl.sum(tl.where(same_session, weights * dweights, 0.0), 1)
    if grad is None:
        columns = tl.program_id(1) * s.BLOCK + tl.arange(0, s.BLOCK)
        store(out + rows * s.WIDTH, valid, columns, s.WIDTH, attended / total[:, None])
    else:
        tl.store(softmax.maxima + rows, running_max, valid)
        tl.store(softmax.totals + rows, total, valid)
        tl.store(softmax.mean_dweights + rows, dweight / total, valid)


@triton.jit
def _softmax_backward(
    softmax: Softmax, queries: tl.tensor, valid: tl.tensor, logits: tl.tensor, dweights: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The weights and the logits' gradient. `queries` is a row or a column, as the tile has them."""
    weights = exp(logits - tl.load(softmax.maxima + queries, valid, other=0.0))
    weights /= tl.load(softmax.totals + queries, valid, other=1.0)
    return weights, weights * (dweights - tl.load(softmax.mean_dweights + queries, valid, other=0.0))


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["offsets"])
def _backward(
    s: Sessions,
    offsets: tl.tensor,
    row_count: tl.tensor,
    session_count: tl.tensor,
    grad: tl.tensor,
    softmax: Softmax,
    dqkv: tl.tensor,
) -> None:
    """Sharing a session is symmetric, so one loop handles the program's rows both as queries and as keys."""
    rows, valid, start, stop = _get_query_rows(offsets, row_count, session_count)
    q, k, v = _get_qkv_starts(s, s.qkv, rows)
    dq = tl.zeros((_ROWS, s.BLOCK), tl.float32)
    dk, dv = tl.zeros_like(dq), tl.zeros_like(dq)
    for first in range(tl.min(start), tl.max(stop), _BLOCK_ROWS):
        block_rows, block_valid, same_session = _get_block_rows(first, start, stop)
        other_q, other_k, other_v = _get_qkv_starts(s, s.qkv, block_rows)
        logits = _compute_logits(s, q, valid, other_k, block_valid, same_session)
        dweights = compute_row_products(grad + rows * s.WIDTH, valid, other_v, block_valid, s.WIDTH, s.PRECISION)
        weights, dlogits = _softmax_backward(softmax, rows[:, None], valid[:, None], logits, dweights)
        dq = _add_session_rows(s, dlogits, same_session, other_k, block_valid, dq)

        logits = _compute_logits(s, k, valid, other_q, block_valid, same_session)
        dweights = compute_row_products(v, valid, grad + block_rows * s.WIDTH, block_valid, s.WIDTH, s.PRECISION)
        weights, dlogits = _softmax_backward(softmax, block_rows[None, :], block_valid[None, :], logits, dweights)
        dk = _add_session_rows(s, dlogits, same_session, other_q, block_valid, dk)
        dv = _add_session_rows(s, weights, same_session, grad + block_rows * s.WIDTH, block_valid, dv)
    dq_starts, dk_starts, dv_starts = _get_qkv_starts(s, dqkv, rows)
    columns = tl.program_id(1) * s.BLOCK + tl.arange(0, s.BLOCK)
    store(dq_starts, valid, columns, s.WIDTH, dq * s.scale)
    store(dk_starts, valid, columns, s.WIDTH, dk * s.scale)
    store(dv_starts, valid, columns, s.WIDTH, dv)


def _plan_launch(qkv: Tensor, offsets: Tensor) -> tuple[tuple[int, int], tuple[Sessions, Tensor, int, int]]:
    """The grid, and the leading arguments of both kernels."""
    row_count, _, width = qkv.shape
    columns = get_block_size(width, 128)
    sessions = Sessions(qkv, width**-0.5, *map(tl.constexpr, (width, columns, get_dot_precision(qkv.dtype))))
    return (cdiv(row_count, _ROWS.value), cdiv(width, columns)), (sessions, offsets, row_count, len(offsets) - 1)


def session_attention_forward(qkv: Tensor, offsets: Tensor, out: Tensor) -> None:
    if qkv.numel():
        grid, arguments = _plan_launch(qkv, offsets)
        _attend[grid](*arguments, out, None, None, **get_launch_options(warps=8))


def session_attention_backward(qkv: Tensor, offsets: Tensor, grad: Tensor, dqkv: Tensor) -> None:
    if qkv.numel():
        grid, arguments = _plan_launch(qkv, offsets)
        softmax = Softmax(*(qkv.new_empty(len(qkv), dtype=torch.float32) for _ in Softmax._fields))
        _attend[grid[:1]](*arguments, None, grad, softmax, **get_launch_options())
        _backward[grid](*arguments, grad, softmax, dqkv, **get_launch_options(warps=8))
