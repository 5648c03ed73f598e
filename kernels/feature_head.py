"""A head over summed feature embeddings. A program processes a tile of rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_block_size, get_dot_precision, get_launch_options
from .tiles import add_atomically, dot, get_program_rows, load, store

_ROWS = tl.constexpr(32)
_MAX_WIDTH, _MAX_TABLE_ROWS = 64, 256


class Inputs(NamedTuple):
    hidden: Tensor
    table: Tensor
    weight: Tensor
    bias: Tensor
    feature_rows: Tensor
    FEATURES: tl.constexpr
    WIDTH: tl.constexpr
    BLOCK: tl.constexpr
    TABLE_ROWS: tl.constexpr
    TABLE_BLOCK: tl.constexpr
    PRECISION: tl.constexpr


@triton.jit
def _compute_activations(inputs: Inputs, row_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rectified sums [ROWS, BLOCK] and the output weight [1, BLOCK]."""
    rows, columns = get_program_rows(_ROWS), tl.arange(0, inputs.BLOCK)
    total = load(inputs.hidden + rows * inputs.WIDTH, rows < row_count, columns, inputs.WIDTH)
    for feature in tl.static_range(inputs.FEATURES):
        table_rows = tl.load(inputs.feature_rows + rows * inputs.FEATURES + feature, rows < row_count, other=0)
        total += load(inputs.table + table_rows * inputs.WIDTH, rows < row_count, columns, inputs.WIDTH)
    weight = tl.load(inputs.weight + columns, columns < inputs.WIDTH, other=0.0)
    return tl.where(total < 0, 0.0, total), weight[None, :]  # unlike tl.maximum, this keeps a NaN


@triton.jit(do_not_specialize=["row_count"])
def _forward(inputs: Inputs, row_count: tl.tensor, out: tl.tensor) -> None:
    activations, weight = _compute_activations(inputs, row_count)
    rows = get_program_rows(_ROWS)
    tl.store(out + rows, tl.sum(activations * weight, 1) + tl.load(inputs.bias), rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _backward(
    inputs: Inputs,
    row_count: tl.tensor,
    grad: tl.tensor,
    dhidden: tl.tensor,
    dtable: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
) -> None:
    W: tl.constexpr = inputs.WIDTH
    rows, columns, table_rows = get_program_rows(_ROWS), tl.arange(0, inputs.BLOCK), tl.arange(0, inputs.TABLE_BLOCK)
    activations, weight = _compute_activations(inputs, row_count)
    upstream = tl.load(grad + rows, rows < row_count, other=0.0)
    dtotal = tl.where(activations > 0, upstream[:, None] * weight, 0.0)
    store(dhidden + rows * W, rows < row_count, columns, W, dtotal)
    # Most rows share a few feature values. A product with their one-hot matrix sums them before the atomic additions.
    one_hot = tl.zeros((inputs.TABLE_BLOCK, _ROWS), tl.float32)
    for feature in tl.static_range(inputs.FEATURES):
        selected = tl.load(inputs.feature_rows + rows * inputs.FEATURES + feature, rows < row_count, other=-1).to(
            tl.int32
        )
        one_hot += (table_rows[:, None] == selected[None, :]).to(tl.float32)
    sums = dot(one_hot, dtotal, tl.zeros((inputs.TABLE_BLOCK, inputs.BLOCK), tl.float32), inputs.PRECISION)
    add_atomically(dtable + table_rows * W, table_rows < inputs.TABLE_ROWS, columns, W, sums)
    tl.atomic_add(dweight + columns, tl.sum(upstream[:, None] * activations, 0), columns < W, sem="relaxed")
    tl.atomic_add(dbias, tl.sum(upstream), sem="relaxed")


def get_feature_head_forward_unsupported_reason(_hidden: Tensor, table: Tensor, *_rest: Any) -> str | None:
    fits = table.dtype == torch.float32 and table.shape[0] <= _MAX_TABLE_ROWS and table.shape[1] <= _MAX_WIDTH
    return None if fits else f"it supports a float32 table of at most {_MAX_TABLE_ROWS} × {_MAX_WIDTH}"


get_feature_head_backward_unsupported_reason = get_feature_head_forward_unsupported_reason


def _launch(kernel: triton.JITFunction, arguments: tuple[Tensor, ...]) -> None:
    hidden, table, weight, bias, rows, *outputs = arguments
    sizes = (rows.shape[1], table.shape[1], get_block_size(table.shape[1]), len(table), get_block_size(len(table)))
    inputs = Inputs(hidden, table, weight, bias, rows, *map(tl.constexpr, (*sizes, get_dot_precision(hidden.dtype))))
    kernel[(cdiv(len(hidden), _ROWS.value),)](inputs, len(hidden), *outputs, **get_launch_options(warps=8))


def feature_head_forward(*arguments: Tensor) -> None:
    _launch(_forward, arguments)


def feature_head_backward(*arguments: Tensor) -> None:
    torch._foreach_zero_(list(arguments[-3:]))
    _launch(_backward, arguments)
