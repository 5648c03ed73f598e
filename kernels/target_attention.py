"""The target attention term of a tile of scores. It reads its inputs as they are stored, one key per row at a time."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .tiles import dot, exp, load_stored, update_running_max


class Attention(NamedTuple):
    key_rows: Tensor
    value_rows: Tensor  # the name `values` is reserved in a Triton tuple
    offsets: Tensor
    counts: Tensor | None
    items: Tensor
    slot_rows: Tensor  # [B] the rows by descending number of keys
    row_count: int
    item_count: int
    WIDTH: tl.constexpr
    PRECISION: tl.constexpr


@triton.jit
def get_key_ranges(attention: Attention, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's first key and its number of keys."""
    valid = slots < attention.row_count
    rows = tl.load(attention.slot_rows + slots, valid, other=0)
    first = tl.load(attention.offsets + rows, valid, other=0)
    return first, (tl.load(attention.offsets + rows + 1, valid, other=0) - first).to(tl.int32)


@triton.jit
def load_item_columns(attention: Attention, items: tl.tensor, columns: tl.tensor) -> tl.tensor:
    starts = attention.items + items.to(tl.int64) * attention.WIDTH
    return load_stored(starts, items < attention.item_count, columns, attention.WIDTH)


@triton.jit
def compute_key_logits(
    attention: Attention, keys: tl.tensor, valid: tl.tensor, items: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For one key of each slot, [slots, items] each: key·E + log count (−inf where a slot has none), and value·E."""
    key_logits = tl.zeros((keys.shape[0], items.shape[0]), tl.float32)
    value_logits = tl.zeros_like(key_logits)
    for first in range(0, attention.WIDTH, 16):
        columns = first + tl.arange(0, 16)
        embeddings = tl.trans(load_item_columns(attention, items, columns))
        key = load_stored(attention.key_rows + keys * attention.WIDTH, valid, columns, attention.WIDTH)
        value = load_stored(attention.value_rows + keys * attention.WIDTH, valid, columns, attention.WIDTH)
        key_logits = dot(key, embeddings, key_logits, attention.PRECISION)
        value_logits = dot(value, embeddings, value_logits, attention.PRECISION)
    if attention.counts is not None:
        key_logits += tl.log(tl.load(attention.counts + keys, valid, other=1.0))[:, None]
    return tl.where(valid[:, None], key_logits, float("-inf")), value_logits


@triton.jit
def compute_attention(
    attention: Attention, slots: tl.tensor, items: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The attention term, and the shift and total that give a key's weight as exp(key logit − shift) / total."""
    first, length = get_key_ranges(attention, slots)
    running_max = tl.full((slots.shape[0], items.shape[0]), float("-inf"), tl.float32)
    total, weighted = tl.zeros_like(running_max), tl.zeros_like(running_max)
    for position in tl.range(tl.max(length), disable_licm=True):  # hoisted addresses would spill
        key_logits, value_logits = compute_key_logits(attention, first + position, position < length, items)
        running_max, shift, rescale = update_running_max(running_max, key_logits)
        weight = exp(key_logits - shift)
        total, weighted = total * rescale + weight, weighted * rescale + weight * value_logits
    empty = (length == 0)[:, None]
    total = tl.where(empty, 1.0, total)
    return tl.where(empty, 0.0, weighted / total), tl.where(empty, 0.0, running_max), total
