"""Additive attention over packed sessions. A program processes one session, a few clicks at a time."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import get_block_size
from .tiles import add_atomically, load, store

_TILE = 1024  # elements in a tile of clicks
_MAX_WIDTH = 1024


class Inputs(NamedTuple):
    value_rows: Tensor  # Triton's tuples reserve the name `values`
    keys: Tensor
    queries: Tensor
    weight: Tensor
    positions: Any  # Tensor or None
    ages: Tensor
    offsets: Tensor
    position_count: int
    WIDTH: tl.constexpr
    BLOCK: tl.constexpr
    CLICKS: tl.constexpr


@triton.jit
def _load_row(start: tl.tensor, inputs: Inputs) -> tl.tensor:
    columns = tl.arange(0, inputs.BLOCK)
    return tl.load(start + columns, columns < inputs.WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _get_position_rows(inputs: Inputs, clicks: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.load(inputs.ages + clicks, valid, other=0), inputs.position_count - 1)


@triton.jit
def _compute_gates(inputs: Inputs, query: tl.tensor, clicks: tl.tensor, valid: tl.tensor) -> tl.tensor:
    columns = tl.arange(0, inputs.BLOCK)
    hidden = query + load(inputs.keys + clicks * inputs.WIDTH, valid, columns, inputs.WIDTH)
    if inputs.positions is not None:
        starts = inputs.positions + _get_position_rows(inputs, clicks, valid) * inputs.WIDTH
        hidden += load(starts, valid, columns, inputs.WIDTH)
    return tl.sigmoid(hidden)


@triton.jit
def _forward(inputs: Inputs, out: tl.tensor) -> None:
    W: tl.constexpr = inputs.WIDTH
    session, columns = tl.program_id(0).to(tl.int64), tl.arange(0, inputs.BLOCK)
    query, weight = _load_row(inputs.queries + session * W, inputs), _load_row(inputs.weight, inputs)
    stop = tl.load(inputs.offsets + session + 1)
    total = tl.zeros((inputs.CLICKS, inputs.BLOCK), tl.float32)
    for first in range(tl.load(inputs.offsets + session), stop, inputs.CLICKS):
        clicks = tl.arange(0, inputs.CLICKS).to(tl.int64) + first
        values = load(inputs.value_rows + clicks * W, clicks < stop, columns, W)
        total += tl.sum(_compute_gates(inputs, query, clicks, clicks < stop) * weight, 1)[:, None] * values
    tl.store(out + session * W + columns, tl.sum(total, 0), columns < W)


@triton.jit
def _backward(
    inputs: Inputs,
    grad: tl.tensor,
    dvalues: tl.tensor,
    dkeys: tl.tensor,
    dqueries: tl.tensor,
    dweight_total: tl.tensor,
    dpositions: tl.tensor,
) -> None:
    W: tl.constexpr = inputs.WIDTH
    session, columns = tl.program_id(0).to(tl.int64), tl.arange(0, inputs.BLOCK)
    query, weight = _load_row(inputs.queries + session * W, inputs), _load_row(inputs.weight, inputs)
    upstream, stop = _load_row(grad + session * W, inputs), tl.load(inputs.offsets + session + 1)
    dquery = tl.zeros((inputs.CLICKS, inputs.BLOCK), tl.float32)
    dweight = tl.zeros_like(dquery)
    for first in range(tl.load(inputs.offsets + session), stop, inputs.CLICKS):
        clicks = tl.arange(0, inputs.CLICKS).to(tl.int64) + first
        valid = clicks < stop
        dlogits = tl.sum(load(inputs.value_rows + clicks * W, valid, columns, W) * upstream, 1)[:, None]
        gates = _compute_gates(inputs, query, clicks, valid)
        dhidden = dlogits * weight * gates * (1 - gates)
        store(dvalues + clicks * W, valid, columns, W, tl.sum(gates * weight, 1)[:, None] * upstream)
        store(dkeys + clicks * W, valid, columns, W, dhidden)
        if inputs.positions is not None:
            add_atomically(dpositions + _get_position_rows(inputs, clicks, valid) * W, valid, columns, W, dhidden)
        dquery, dweight = dquery + dhidden, dweight + dlogits * gates
    tl.store(dqueries + session * W + columns, tl.sum(dquery, 0), columns < W)
    tl.atomic_add(dweight_total + columns, tl.sum(dweight, 0), columns < W, sem="relaxed")


def get_attention_pool_forward_unsupported_reason(
    values: Tensor, _keys: Tensor, _queries: Tensor, weight: Tensor, *_rest: Any
) -> str | None:
    if weight.dtype != torch.float32:
        return f"it supports float32 weights, not {weight.dtype}"
    return f"it supports rows up to {_MAX_WIDTH} wide" if values.shape[1] > _MAX_WIDTH else None


get_attention_pool_backward_unsupported_reason = get_attention_pool_forward_unsupported_reason


def _launch(kernel: triton.JITFunction, arguments: tuple[Any, ...]) -> None:
    values, keys, queries, weight, positions, _sessions, ages, offsets, *outputs = arguments
    columns, position_count = get_block_size(values.shape[1]), 0 if positions is None else len(positions)
    constants = map(tl.constexpr, (values.shape[1], columns, _TILE // columns))
    inputs = Inputs(values, keys, queries, weight, positions, ages, offsets, position_count, *constants)
    kernel[(len(queries),)](inputs, *outputs)


def attention_pool_forward(*arguments: Any) -> None:
    _launch(_forward, arguments)


def attention_pool_backward(*arguments: Any) -> None:
    torch._foreach_zero_([gradient for gradient in arguments[-2:] if gradient is not None])
    _launch(_backward, arguments)
