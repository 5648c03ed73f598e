"""Cross-entropy over stored logits of sampled candidates. A program holds one whole row in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import get_block_size

_PAIR_BLOCK = tl.constexpr(64)  # per iteration


class Inputs(NamedTuple):
    logits: Tensor
    pair_values: Tensor
    offsets: Tensor
    items: Tensor
    targets: Tensor
    log_weights: Tensor
    scale: float
    candidate_count: int
    BLOCK: tl.constexpr


@triton.jit
def _compute_scores(inputs: Inputs, row: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's scores [BLOCK] less their maximum, and that maximum. Columns past the end are −inf."""
    columns = tl.arange(0, inputs.BLOCK)
    valid = columns < inputs.candidate_count
    logits = tl.load(inputs.logits + row * inputs.candidate_count + columns, valid, other=0.0)
    addends = tl.where(columns == target, 0.0, tl.load(inputs.log_weights + columns, valid, other=float("-inf")))
    first = tl.load(inputs.offsets + row)
    for entry in range(first, tl.where(target < 0, first, tl.load(inputs.offsets + row + 1))):
        item, pair_value = tl.load(inputs.items + entry).to(tl.int32), tl.load(inputs.pair_values + entry)
        addends = tl.where(columns == item, pair_value, addends)
    maximum = tl.max(logits + addends)
    return logits + addends - maximum, maximum


@triton.jit
def _forward(inputs: Inputs, losses: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(inputs.targets + row).to(tl.int32)
    scores, _maximum = _compute_scores(inputs, row, target)
    loss = tl.log(tl.sum(tl.exp(scores))) - tl.sum(tl.where(tl.arange(0, inputs.BLOCK) == target, scores, 0.0))
    tl.store(losses + row, tl.where(target < 0, 0.0, loss * inputs.scale))


@triton.jit
def _backward(inputs: Inputs, grad: tl.tensor, dlogits: tl.tensor, dpair_values: tl.tensor) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, inputs.BLOCK)
    target, start = tl.load(inputs.targets + row).to(tl.int32), row * inputs.candidate_count
    scores, maximum = _compute_scores(inputs, row, target)
    weights, factor = tl.exp(scores), tl.load(grad + row) * inputs.scale
    reciprocal = 1 / tl.sum(weights)
    gradient = (weights * reciprocal - (columns == target)) * factor
    tl.store(dlogits + start + columns, tl.where(target < 0, 0.0, gradient), columns < inputs.candidate_count)
    stop = tl.load(inputs.offsets + row + 1)
    for first in range(tl.load(inputs.offsets + row), stop, _PAIR_BLOCK):
        entries = tl.arange(0, _PAIR_BLOCK).to(tl.int64) + first
        items = tl.load(inputs.items + entries, entries < stop, other=0)
        pair_scores = tl.load(inputs.logits + start + items) + tl.load(inputs.pair_values + entries, entries < stop)
        pair_gradient = (tl.exp(pair_scores - maximum) * reciprocal - (items == target)) * factor
        tl.store(dpair_values + entries, tl.where(target < 0, 0.0, pair_gradient), entries < stop)


def _launch(kernel: triton.JITFunction, arguments: tuple[Any, ...]) -> None:
    (row_count, candidate_count), columns = arguments[0].shape, get_block_size(arguments[0].shape[1])
    inputs = Inputs._make((*arguments[:7], candidate_count, tl.constexpr(columns)))
    kernel[(row_count,)](inputs, *arguments[7:], num_warps=max(4, columns // 1024))


def sampled_softmax_forward(*arguments: Any) -> None:
    _launch(_forward, arguments)


def sampled_softmax_backward(*arguments: Any) -> None:
    _launch(_backward, arguments)
