"""The patch transformer in one kernel per pass. Tiles are [series, patches, channels]; patches are never stored.

A head's channels are taken a few at a time, so registers grow with the number of patches alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_block_size, get_dot_precision, get_launch_options, scale_block_for_interpreter
from .tiles import add_atomically, get_program_rows, load, store

_MAX_PATCHES = 64  # a series' attention weights stay in registers
_CHANNELS = tl.constexpr(16)
_QUERY, _KEY, _VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Layer(NamedTuple):
    series: Tensor  # [B, LENGTH]
    folded: Tensor  # [PATCH + PATCHES, 3·HEADS·HEAD_WIDTH]
    head: Tensor  # [PATCHES·HEADS·HEAD_WIDTH, OUTPUTS]
    batch: int
    scale: float
    LENGTH: tl.constexpr
    PATCH: tl.constexpr
    STRIDE: tl.constexpr
    PATCHES: tl.constexpr
    HEADS: tl.constexpr
    HEAD_WIDTH: tl.constexpr
    OUTPUTS: tl.constexpr
    BLOCK_S: tl.constexpr
    BLOCK_P: tl.constexpr
    BLOCK_O: tl.constexpr
    PRECISION: tl.constexpr


@triton.jit
def _get_patch_offsets(t: Layer, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[S, P]: the offset in `series` of element `index` of each patch, clamped to the series' last value."""
    rows, patches = get_program_rows(t.BLOCK_S), tl.arange(0, t.BLOCK_P)
    series_offsets = rows[:, None] * t.LENGTH + tl.minimum(patches * t.STRIDE + index, t.LENGTH - 1)[None, :]
    return series_offsets, (rows < t.batch)[:, None] & (patches < t.PATCHES)[None, :]


@triton.jit
def _get_folded_offset(t: Layer, row: tl.tensor, PART: tl.constexpr, head: tl.tensor) -> tl.tensor:
    """The offset of one head's queries, keys or values in a row of `folded`."""
    return ((row * 3 + PART) * t.HEADS + head) * t.HEAD_WIDTH


@triton.jit
def _project(t: Layer, PART: tl.constexpr, head: tl.tensor, first: tl.tensor) -> tl.tensor:
    """[S, P, C]: some channels of a head's queries, keys or values; zero in the padding."""
    patches, channels = tl.arange(0, t.BLOCK_P), first + tl.arange(0, _CHANNELS)
    position_term = load(
        t.folded + _get_folded_offset(t, t.PATCH + patches, PART, head), patches < t.PATCHES, channels, t.HEAD_WIDTH
    )
    projected = tl.broadcast_to(position_term[None, :, :], (t.BLOCK_S, t.BLOCK_P, _CHANNELS))
    for index in range(t.PATCH):
        series_offsets, valid = _get_patch_offsets(t, index)
        weights = tl.load(
            t.folded + _get_folded_offset(t, index, PART, head) + channels, channels < t.HEAD_WIDTH, other=0.0
        )
        projected += (
            tl.load(t.series + series_offsets, valid, other=0.0).to(tl.float32)[:, :, None] * weights[None, None, :]
        )
    return projected


@triton.jit
def _project_backward(
    t: Layer,
    PART: tl.constexpr,
    head: tl.tensor,
    first: tl.tensor,
    dprojected: tl.tensor,
    dseries: tl.tensor,
    dfolded: tl.tensor,
) -> None:
    patches, channels = tl.arange(0, t.BLOCK_P), first + tl.arange(0, _CHANNELS)
    dposition_starts = dfolded + _get_folded_offset(t, t.PATCH + patches, PART, head)
    add_atomically(dposition_starts, patches < t.PATCHES, channels, t.HEAD_WIDTH, tl.sum(dprojected, 0))
    for index in range(t.PATCH):
        series_offsets, valid = _get_patch_offsets(t, index)
        weight_offsets, in_head = _get_folded_offset(t, index, PART, head) + channels, channels < t.HEAD_WIDTH
        values = tl.load(t.series + series_offsets, valid, other=0.0).to(tl.float32)
        weights = tl.load(t.folded + weight_offsets, in_head, other=0.0)
        tl.atomic_add(
            dfolded + weight_offsets, tl.sum(tl.sum(dprojected * values[:, :, None], 1), 0), in_head, sem="relaxed"
        )
        tl.atomic_add(dseries + series_offsets, tl.sum(dprojected * weights[None, None, :], 2), valid, sem="relaxed")


@triton.jit
def _dot(t: Layer, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision=t.PRECISION)


@triton.jit
def _transpose(tile: tl.tensor) -> tl.tensor:
    return tl.permute(tile, (0, 2, 1))


@triton.jit
def _compute_attention(t: Layer, head: tl.tensor) -> tl.tensor:
    """[S, P, P]: one head's weights."""
    logits = tl.zeros((t.BLOCK_S, t.BLOCK_P, t.BLOCK_P), tl.float32)
    for first in range(0, t.HEAD_WIDTH, _CHANNELS):
        logits += _dot(t, _project(t, _QUERY, head, first), _transpose(_project(t, _KEY, head, first)))
    logits = tl.where((tl.arange(0, t.BLOCK_P) < t.PATCHES)[None, None, :], logits * t.scale, float("-inf"))
    weights = tl.exp(logits - tl.max(logits, 2)[:, :, None])
    return weights / tl.sum(weights, 2)[:, :, None]


@triton.jit
def _get_head_rows(t: Layer, head: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[P·C]: the offsets of the output matrix's rows for a block of channels, and their validity mask."""
    flat = tl.arange(0, t.BLOCK_P * _CHANNELS)
    patches, channels = flat // _CHANNELS, first + flat % _CHANNELS
    rows = (patches * t.HEADS + head) * t.HEAD_WIDTH + channels
    return rows.to(tl.int64) * t.OUTPUTS, (patches < t.PATCHES) & (channels < t.HEAD_WIDTH)


@triton.jit
def _forward(t: Layer, out: tl.tensor) -> None:
    rows, outputs = get_program_rows(t.BLOCK_S), tl.program_id(1) * t.BLOCK_O + tl.arange(0, t.BLOCK_O)
    total = tl.zeros((t.BLOCK_S, t.BLOCK_O), tl.float32)
    for head in range(t.HEADS):
        weights = _compute_attention(t, head)
        for first in range(0, t.HEAD_WIDTH, _CHANNELS):
            attended = tl.reshape(
                _dot(t, weights, _project(t, _VALUE, head, first)), (t.BLOCK_S, t.BLOCK_P * _CHANNELS)
            )
            starts, valid = _get_head_rows(t, head, first)
            total += tl.sum(attended[:, :, None] * load(t.head + starts, valid, outputs, t.OUTPUTS)[None, :, :], 1)
    store(out + rows * t.OUTPUTS, rows < t.batch, outputs, t.OUTPUTS, total)


@triton.jit
def _head_backward(
    t: Layer, head: tl.tensor, first: tl.tensor, attended: tl.tensor, grad: tl.tensor, dhead: tl.tensor
) -> tl.tensor:
    """Adds to the output matrix's gradient, and returns that of mixed [S, P, C]."""
    rows, flat = get_program_rows(t.BLOCK_S), tl.reshape(attended, (t.BLOCK_S, t.BLOCK_P * _CHANNELS))
    starts, valid = _get_head_rows(t, head, first)
    dflat = tl.zeros_like(flat)
    for first_output in range(0, t.OUTPUTS, t.BLOCK_O):
        outputs = first_output + tl.arange(0, t.BLOCK_O)
        upstream = load(grad + rows * t.OUTPUTS, rows < t.batch, outputs, t.OUTPUTS)[:, None, :]
        dflat += tl.sum(upstream * load(t.head + starts, valid, outputs, t.OUTPUTS)[None, :, :], 2)
        add_atomically(dhead + starts, valid, outputs, t.OUTPUTS, tl.sum(upstream * flat[:, :, None], 0))
    return tl.reshape(dflat, (t.BLOCK_S, t.BLOCK_P, _CHANNELS))


@triton.jit
def _backward(t: Layer, grad: tl.tensor, dseries: tl.tensor, dfolded: tl.tensor, dhead: tl.tensor) -> None:
    head = tl.program_id(1)
    weights = _compute_attention(t, head)
    dweights = tl.zeros_like(weights)
    for first in tl.range(0, t.HEAD_WIDTH, _CHANNELS, disable_licm=True):  # hoisted addresses would spill
        v = _project(t, _VALUE, head, first)
        dattended = _head_backward(t, head, first, _dot(t, weights, v), grad, dhead)
        dweights += _dot(t, dattended, _transpose(v))
        _project_backward(t, _VALUE, head, first, _dot(t, _transpose(weights), dattended), dseries, dfolded)
    dlogits = weights * (dweights - tl.sum(dweights * weights, 2)[:, :, None]) * t.scale
    for first in tl.range(0, t.HEAD_WIDTH, _CHANNELS, disable_licm=True):
        dq = _dot(t, dlogits, _project(t, _KEY, head, first))
        _project_backward(t, _QUERY, head, first, dq, dseries, dfolded)
        dk = _dot(t, _transpose(dlogits), _project(t, _QUERY, head, first))
        _project_backward(t, _KEY, head, first, dk, dseries, dfolded)


def _create_layer(
    series: Tensor, folded: Tensor, head: Tensor, patch: int, stride: int, heads: int, tile_size: int
) -> Layer:
    """`tile_size` is how many (patch, output) pairs of the output matrix a program holds at once."""
    (batch, length), patches, head_width = series.shape, len(folded) - patch, folded.shape[1] // (3 * heads)
    sizes = (length, patch, stride, patches, heads, head_width, head.shape[1])
    blocks = (
        4,
        get_block_size(patches),
        min(32, scale_block_for_interpreter(tile_size) // get_block_size(patches)),
    )  # one series per warp
    return Layer(
        series,
        folded,
        head,
        batch,
        head_width**-0.5,
        *map(tl.constexpr, (*sizes, *blocks, get_dot_precision(series.dtype))),
    )


def _get_patches_unsupported_reason(folded: Tensor, patch: int) -> str | None:
    return f"it supports at most {_MAX_PATCHES} patches" if len(folded) - patch > _MAX_PATCHES else None


def get_patch_forward_unsupported_reason(
    _series: Tensor, folded: Tensor, _head: Tensor, patch: int, *_rest: Any
) -> str | None:
    return _get_patches_unsupported_reason(folded, patch)


def get_patch_backward_unsupported_reason(
    _series: Tensor, folded: Tensor, _head: Tensor, _grad: Tensor, patch: int, *_rest: Any
) -> str | None:
    return _get_patches_unsupported_reason(folded, patch)


def patch_forward(
    series: Tensor, folded: Tensor, head: Tensor, patch: int, stride: int, heads: int, out: Tensor
) -> None:
    layer = _create_layer(series, folded, head, patch, stride, heads, tile_size=128)
    grid = (cdiv(layer.batch, layer.BLOCK_S.value), cdiv(out.shape[1], layer.BLOCK_O.value))
    _forward[grid](layer, out, **get_launch_options(stages=1))


def patch_backward(
    series: Tensor,
    folded: Tensor,
    head: Tensor,
    grad: Tensor,
    patch: int,
    stride: int,
    heads: int,
    dseries: Tensor,
    dfolded: Tensor,
    dhead: Tensor,
) -> None:
    layer = _create_layer(series, folded, head, patch, stride, heads, tile_size=64)
    grid = (cdiv(layer.batch, layer.BLOCK_S.value), heads)
    _backward[grid](layer, grad, dseries.zero_(), dfolded.zero_(), dhead.zero_(), **get_launch_options(stages=1))
