"""One tile of the scores that `fastsess.ops.scores` defines, for cross-entropy, top-k and rank.

A tile is ROWS slots by ITEMS items. Slot s holds row s, or with target attention the row with the s-th longest
session, since a tile runs as many steps as its longest session has keys. Slots and items are padded to whole tiles.

Triton compiles a kernel again for an integer that is 1 or a multiple of 16, and cannot be told otherwise inside a
tuple. So `Terms` holds only multiples of 16, and the exact sizes are separate, unspecialized arguments.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.scores import Scores

from .launch import (
    cdiv,
    get_dot_precision,
    get_launch_options,
    is_hopper,
    scale_block_for_interpreter,
    split_across_programs,
)
from .operands import Block, Operands, allocate_operands, choose_encoding, load_block, multiply_rows, pack_rows
from .target_attention import Attention, compute_attention
from .tiles import get_program_rows

_MAX_ITEMS = 2**30  # indices of packed rows are int32
_MAX_BUCKETS = 1 << 22
_PADDING = 128  # every tile's sides divide this
_PACKED_ROWS = min(scale_block_for_interpreter(16), _PADDING)  # per program


class TileShape(NamedTuple):
    rows: int
    items: int
    warps: int
    stages: int
    programs_per_processor: int


# By sweep and number of planes. "item_grad" keeps its items and streams the rows; the others keep their rows.
HOPPER_SHAPES = {
    ("softmax", 1): TileShape(128, 64, 8, 3, 1),
    ("softmax", 2): TileShape(128, 64, 8, 3, 1),
    ("item_grad", 1): TileShape(64, 64, 4, 2, 2),
    ("item_grad", 2): TileShape(32, 64, 4, 3, 2),
    ("ranking", 1): TileShape(128, 64, 8, 3, 2),
    ("ranking", 2): TileShape(128, 64, 8, 3, 1),
}
# Other GPUs multiply from registers, and may have under 100 KB of shared memory.
_DEFAULT_SHAPES = {
    "softmax": TileShape(32, 32, 8, 2, 2),
    "item_grad": TileShape(32, 64, 8, 2, 2),
    "ranking": TileShape(64, 32, 4, 2, 2),
}
_ATTENTION_SHAPES = {
    "softmax": TileShape(16, 32, 8, 2, 2),
    "item_grad": TileShape(16, 32, 8, 2, 2),
    "ranking": TileShape(16, 64, 8, 2, 2),
}


class PairBuckets(NamedTuple):
    """Pairs grouped into buckets of ROWS slots by ITEMS items. A tile lies in one bucket and visits its pairs."""

    bounds: Tensor  # [slots / ROWS · stride + 1] into `order`
    stride: int
    order: Tensor  # [P]
    slots: Tensor  # [P]
    items: Tensor  # [P]
    addends: Tensor  # [P]
    ROWS: tl.constexpr
    ITEMS: tl.constexpr


class Terms(NamedTuple):
    """The first argument of every kernel on scores. A term that is None is compiled out."""

    operands: Operands  # the slots, then the items
    slot_count: int  # padded
    item_offset: Tensor  # padded with −inf
    pairs: Any  # PairBuckets or None
    attention: Any  # Attention or None
    HAS_ATTENTION: tl.constexpr  # Triton 3.6 cannot compare a tuple that holds None or a string with None
    MASK_DIAGONAL: tl.constexpr  # removes item b from row b
    ROWS: tl.constexpr
    ITEMS: tl.constexpr
    ITEM_AXIS: tl.constexpr  # 1 for tiles of [ROWS, ITEMS], and 0 for their transpose


def get_catalog_limit_reason(_x: Tensor, items: Tensor, *_rest: Any) -> str | None:
    return f"it supports at most {_MAX_ITEMS} items" if items.shape[0] > _MAX_ITEMS else None


@triton.jit(do_not_specialize=["row_count", "item_count"], do_not_specialize_on_alignment=["item_offset"])
def _pack_terms(
    operands: Operands,
    x: tl.tensor,
    items: tl.tensor,
    item_offset: tl.tensor,
    padded_offset: tl.tensor,
    slot_count: tl.tensor,
    row_count: tl.tensor,
    item_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = get_program_rows(ROWS)
    if tl.program_id(0) * ROWS < slot_count:
        pack_rows(operands, rows, x + rows * WIDTH, rows < row_count, WIDTH)
    else:
        indices = rows - slot_count
        pack_rows(operands, rows, items + indices * WIDTH, indices < item_count, WIDTH)
        offsets = tl.where(indices < item_count, 0.0, float("-inf"))
        if item_offset is not None:
            offsets += tl.load(item_offset + indices, indices < item_count, other=0.0)
        tl.store(padded_offset + indices, offsets)


class Tiling(NamedTuple):
    """The terms for one sweep, split into `block_count` blocks of slots and `tile_count` tiles of items."""

    terms: Terms
    shape: TileShape
    block_count: int
    tile_count: int
    options: dict[str, int]

    def split_loop(self, step_count: int, program_count: int) -> tuple[int, int]:
        return split_across_programs(
            step_count, program_count, self.terms.item_offset.device, self.shape.programs_per_processor
        )


def create_tilings(scores: Scores, *sweeps: str, mask_diagonal: bool = False) -> list[Tiling]:
    """Packs the terms once, and returns a tiling for each named sweep."""
    (row_count, width), item_count = scores.x.shape, scores.items.shape[0]
    slot_count, padded_item_count = (cdiv(count, _PADDING) * _PADDING for count in (row_count, item_count))
    operands = allocate_operands(
        choose_encoding(scores.x.dtype), slot_count + padded_item_count, width, scores.x.device
    )
    attention = _create_attention(scores)
    x = scores.x if attention is None else scores.x[attention.slot_rows]
    item_offset = x.new_empty(padded_item_count, dtype=torch.float32)
    _pack_terms[((slot_count + padded_item_count) // _PACKED_ROWS,)](
        operands,
        x,
        scores.items,
        scores.item_offset,
        item_offset,
        slot_count,
        row_count,
        item_count,
        width,
        _PACKED_ROWS,
        **get_launch_options(),
    )
    has_attention = attention is not None
    shapes = [_get_tile_shape(sweep, operands, has_attention) for sweep in sweeps]
    pairs, tilings = _create_pair_buckets(scores, attention, shapes), []
    for sweep, shape in zip(sweeps, shapes, strict=True):
        # A product's first operand can stay in registers, so the axis that a sweep sums over comes second.
        item_axis = int(sweep != "item_grad" or has_attention)
        constants = map(tl.constexpr, (has_attention, mask_diagonal, shape.rows, shape.items, item_axis))
        terms = Terms(operands, slot_count, item_offset, pairs, attention, *constants)
        # Scores must agree to the bit between kernels. Fusion can change only attention's: scales multiply exactly.
        launch_options = get_launch_options(shape.warps, shape.stages, fused=not has_attention)
        tilings.append(Tiling(terms, shape, cdiv(row_count, shape.rows), cdiv(item_count, shape.items), launch_options))
    return tilings


def _get_tile_shape(sweep: str, operands: Operands, has_attention: bool) -> TileShape:
    if has_attention:
        return _ATTENTION_SHAPES[sweep]
    is_narrow = operands.planes.shape[2] == operands.BLOCK.value
    return HOPPER_SHAPES[sweep, operands.encoding.PLANES.value] if is_narrow and is_hopper() else _DEFAULT_SHAPES[sweep]


def _create_attention(scores: Scores) -> Attention | None:
    if scores.keys is None or scores.values is None or scores.key_offsets is None:
        return None
    slot_rows = scores.key_offsets.diff().argsort(descending=True, stable=True)
    sizes = len(scores.x), len(scores.items), *map(tl.constexpr, (scores.x.shape[1], get_dot_precision(scores.x.dtype)))
    return Attention(scores.keys, scores.values, scores.key_offsets, scores.key_counts, scores.items, slot_rows, *sizes)


def _create_pair_buckets(scores: Scores, attention: Attention | None, shapes: list[TileShape]) -> PairBuckets | None:
    offsets, items, addends = scores.pair_offsets, scores.pair_items, scores.pair_values
    if offsets is None or items is None or addends is None or not len(items):
        return None
    slots = torch.searchsorted(offsets[1:], torch.arange(len(items), device=items.device), right=True)
    if attention:
        slots = attention.slot_rows.argsort()[slots]
    height, width = max(shape.rows for shape in shapes), max(shape.items for shape in shapes)
    block_count, item_count = cdiv(len(scores.x), height), len(scores.items)
    width <<= (block_count * cdiv(item_count, width) // _MAX_BUCKETS).bit_length()
    stride = 16 * cdiv(item_count, 16 * width)
    buckets, order = torch.add(items // width, slots // height, alpha=stride).sort(stable=True)
    bounds = torch.searchsorted(buckets, torch.arange(block_count * stride + 1, device=items.device))
    return PairBuckets(bounds, stride, order, slots, items, addends, tl.constexpr(height), tl.constexpr(width))


@triton.jit
def get_slots(terms: Terms, row_block: tl.tensor) -> tl.tensor:
    return row_block * terms.ROWS + tl.arange(0, terms.ROWS)


@triton.jit
def get_items(terms: Terms, tile: tl.tensor) -> tl.tensor:
    return tile * terms.ITEMS + tl.arange(0, terms.ITEMS)


@triton.jit
def get_rows(terms: Terms, slots: tl.tensor, row_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows that some slots hold, in 64 bits, and their validity mask."""
    rows, valid = slots.to(tl.int64), slots < row_count
    if terms.HAS_ATTENTION:
        rows = tl.load(terms.attention.slot_rows + slots, valid, other=0)
    return rows, valid


@triton.jit
def get_split_range(steps_per_split: tl.tensor, step_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's part of a loop, by the second axis of the grid."""
    first = tl.program_id(1) * steps_per_split
    return first, tl.minimum(first + steps_per_split, step_count)


@triton.jit
def broadcast_per_row(terms: Terms, values: tl.tensor) -> tl.tensor:
    """[ROWS] as an operand for a tile."""
    return tl.expand_dims(values, terms.ITEM_AXIS)


@triton.jit
def broadcast_per_item(terms: Terms, values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(values, 1 - terms.ITEM_AXIS)


@triton.jit
def load_queries(terms: Terms, row_block: tl.tensor) -> Block:
    """The columns on the third axis of the grid."""
    first, first_column = row_block * terms.ROWS, tl.program_id(2) * terms.operands.BLOCK
    return load_block(terms.operands, first, first_column, terms.ROWS, terms.operands.BLOCK)


@triton.jit
def load_items(terms: Terms, tile: tl.tensor) -> Block:
    first, first_column = terms.slot_count + tile * terms.ITEMS, tl.program_id(2) * terms.operands.BLOCK
    return load_block(terms.operands, first, first_column, terms.ITEMS, terms.operands.BLOCK)


@triton.jit
def get_bucket_range(terms: Terms, row_block: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bucket = row_block * terms.ROWS // terms.pairs.ROWS * terms.pairs.stride + tile * terms.ITEMS // terms.pairs.ITEMS
    return tl.load(terms.pairs.bounds + bucket), tl.load(terms.pairs.bounds + bucket + 1)


@triton.jit
def locate_pair(terms: Terms, pair: tl.tensor, row_block: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile mask that is true only at the pair's position, and whether that position is in the tile."""
    slot, item = tl.load(terms.pairs.slots + pair).to(tl.int32), tl.load(terms.pairs.items + pair).to(tl.int32)
    pair_mask = broadcast_per_row(terms, get_slots(terms, row_block) == slot) & broadcast_per_item(
        terms, get_items(terms, tile) == item
    )
    return pair_mask, (slot // terms.ROWS == row_block) & (item // terms.ITEMS == tile)


@triton.jit
def combine_terms(
    terms: Terms, row_block: tl.tensor, tile: tl.tensor, queries: Block, items: Block, attention_term: tl.tensor
) -> tl.tensor:
    """`compute_scores` for a caller that already holds the attention term."""
    offsets = tl.load(terms.item_offset + get_items(terms, tile))
    if terms.operands.PADDED_WIDTH == terms.operands.BLOCK and not terms.HAS_ATTENTION:
        scores = multiply_rows(terms.operands.encoding, queries, items, terms.ITEM_AXIS == 0)
    else:  # whole rows would not fit in registers
        scores = tl.zeros((terms.ROWS, terms.ITEMS) if terms.ITEM_AXIS else (terms.ITEMS, terms.ROWS), tl.float32)
        for first in range(0, terms.operands.PADDED_WIDTH, 32):
            left = load_block(terms.operands, row_block * terms.ROWS, first, terms.ROWS, 32)
            right = load_block(terms.operands, terms.slot_count + tile * terms.ITEMS, first, terms.ITEMS, 32)
            scores += multiply_rows(terms.operands.encoding, left, right, terms.ITEM_AXIS == 0)
    scores = scores * broadcast_per_row(terms, queries.scales) * broadcast_per_item(terms, items.scales)
    if terms.HAS_ATTENTION:
        scores += attention_term
    scores += broadcast_per_item(terms, offsets)
    if terms.MASK_DIAGONAL:
        is_diagonal = broadcast_per_row(terms, get_slots(terms, row_block)) == broadcast_per_item(
            terms, get_items(terms, tile)
        )
        scores = tl.where(is_diagonal, float("-inf"), scores)
    if terms.pairs is not None:
        first_entry, last_entry = get_bucket_range(terms, row_block, tile)
        for entry in tl.range(first_entry, last_entry, num_stages=1):
            pair = tl.load(terms.pairs.order + entry)
            pair_mask, _in_tile = locate_pair(terms, pair, row_block, tile)
            scores = tl.where(pair_mask, scores + tl.load(terms.pairs.addends + pair), scores)
    return scores


@triton.jit
def compute_scores(terms: Terms, row_block: tl.tensor, tile: tl.tensor, queries: Block, items: Block) -> tl.tensor:
    """A tile in float32, from the results of `load_queries` and `load_items`.

    Past the last item it is −inf, or NaN in a row that is not finite.
    """
    attention_term = 0.0
    if terms.HAS_ATTENTION:
        slots, item_indices = get_slots(terms, row_block), get_items(terms, tile)
        attention_term, _shift, _total = compute_attention(terms.attention, slots, item_indices)
    return combine_terms(terms, row_block, tile, queries, items, attention_term)
