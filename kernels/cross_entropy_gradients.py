"""Cross-entropy's second sweep: a program keeps a tile of items and streams the rows past it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .operands import Block, add_weighted_rows
from .scores import (
    Terms,
    Tiling,
    broadcast_per_item,
    broadcast_per_row,
    combine_terms,
    get_bucket_range,
    get_items,
    get_slots,
    get_split_range,
    load_items,
    load_queries,
    locate_pair,
)
from .target_attention import Attention, compute_attention, compute_key_logits, get_key_ranges, load_item_columns
from .tiles import add_atomically, dot, exp, load_stored, store


class Softmax(NamedTuple):
    """The first sweep's results, [slots] each. A padding slot has a maximum of +inf and so no probability."""

    maxima: Tensor
    reciprocal_totals: Tensor
    row_weights: Tensor
    targets: Tensor  # −1 for none

    @staticmethod
    def allocate(terms: Terms) -> "Softmax":
        maxima, reciprocal_totals, row_weights, targets = terms.item_offset.new_empty(4, terms.slot_count)
        return Softmax(maxima, reciprocal_totals, row_weights, targets.view(torch.int32))


@triton.jit
def _compute_score_gradients(
    terms: Terms,
    softmax: Softmax,
    row_block: tl.tensor,
    tile: tl.tensor,
    queries: Block,
    items: Block,
    attention_term: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the softmax minus the target's 1, and the rows' weights."""
    slots = get_slots(terms, row_block)
    maxima, reciprocals = tl.load(softmax.maxima + slots), tl.load(softmax.reciprocal_totals + slots)
    targets, row_weights = tl.load(softmax.targets + slots), tl.load(softmax.row_weights + slots)
    scores = combine_terms(terms, row_block, tile, queries, items, attention_term)
    probabilities = exp(scores - broadcast_per_row(terms, maxima)) * broadcast_per_row(terms, reciprocals)
    is_target = broadcast_per_row(terms, targets) == broadcast_per_item(terms, get_items(terms, tile))
    return tl.where(is_target, probabilities - 1, probabilities), row_weights


@triton.jit
def _store_pair_gradients(
    terms: Terms, row_block: tl.tensor, tile: tl.tensor, dscores: tl.tensor, dpairs: tl.tensor
) -> None:
    first, last = get_bucket_range(terms, row_block, tile)
    for entry in tl.range(first, last, num_stages=1):
        pair = tl.load(terms.pairs.order + entry)
        pair_mask, in_tile = locate_pair(terms, pair, row_block, tile)
        tl.store(
            dpairs + pair, tl.sum(tl.sum(tl.where(pair_mask, dscores, 0.0), 1), 0), in_tile & (tl.program_id(2) == 0)
        )


@triton.jit
def _add_key_gradients(
    attention: Attention,
    dlogits: tl.tensor,
    sources: tl.tensor,
    dsources: tl.tensor,
    valid: tl.tensor,
    items: tl.tensor,
    dtile: tl.tensor,
    WITH_ITEMS: tl.constexpr,
) -> tl.tensor:
    """For logits = sources·E: adds this tile's part of the gradient to `dsources`, and returns dtile plus E's."""
    BLOCK: tl.constexpr = dtile.shape[1]
    STEP: tl.constexpr = 64 if attention.WIDTH % 4 == 0 else 32
    for first in tl.range(0, BLOCK, STEP, num_stages=1, disable_licm=True):
        columns = tl.program_id(2) * BLOCK + first + tl.arange(0, STEP)
        zeros = tl.zeros((dlogits.shape[0], STEP), tl.float32)
        partial = dot(dlogits, load_item_columns(attention, items, columns), zeros, attention.PRECISION)
        add_atomically(dsources, valid, columns, attention.WIDTH, partial)
    if WITH_ITEMS:
        block = load_stored(sources, valid, tl.program_id(2) * BLOCK + tl.arange(0, BLOCK), attention.WIDTH)
        dtile = dot(tl.trans(dlogits), block, dtile, attention.PRECISION)
    return dtile


@triton.jit(do_not_specialize=["item_count", "block_count", "blocks_per_split"])
def _sweep_rows(
    terms: Terms,
    softmax: Softmax,
    ditems: tl.tensor,
    dkeys: tl.tensor,
    dvalues: tl.tensor,
    dpairs: tl.tensor,
    item_count: tl.tensor,
    block_count: tl.tensor,
    blocks_per_split: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """ditems is [splits, V, D], or None."""
    WITH_ITEMS: tl.constexpr = ditems is not None
    tile = tl.program_id(0)
    indices, items = get_items(terms, tile), load_items(terms, tile)
    dtile = tl.zeros((terms.ITEMS, terms.operands.BLOCK), tl.float32)
    first, last = get_split_range(blocks_per_split, block_count)
    # With attention, addresses that are hoisted out of these loops would take the registers that the tiles need.
    for step in tl.range(last - first, disable_licm=terms.HAS_ATTENTION):
        row_block = first + step
        slots, queries, attention_term = get_slots(terms, row_block), load_queries(terms, row_block), 0.0
        if terms.HAS_ATTENTION:
            attention_term, shift, total = compute_attention(terms.attention, slots, indices)
        errors, row_weights = _compute_score_gradients(terms, softmax, row_block, tile, queries, items, attention_term)
        dscores = errors * broadcast_per_row(terms, row_weights)
        if terms.pairs is not None:
            _store_pair_gradients(terms, row_block, tile, dscores, dpairs)
        if WITH_ITEMS:
            by_item = tl.trans(errors) if terms.ITEM_AXIS else errors
            dtile = add_weighted_rows(terms.operands.encoding, by_item, row_weights, queries, dtile)
        if terms.HAS_ATTENTION:
            first_key, length = get_key_ranges(terms.attention, slots)
            dscores /= total
            for position in tl.range(tl.max(length), disable_licm=True):
                keys, valid = first_key + position, position < length
                key_logits, value_logits = compute_key_logits(terms.attention, keys, valid, indices)
                dvalue_logits = dscores * exp(key_logits - shift)
                dkey_logits = dvalue_logits * (value_logits - attention_term)
                source, gradient = terms.attention.value_rows + keys * WIDTH, dvalues + keys * WIDTH
                dtile = _add_key_gradients(
                    terms.attention, dvalue_logits, source, gradient, valid, indices, dtile, WITH_ITEMS
                )
                source, gradient = terms.attention.key_rows + keys * WIDTH, dkeys + keys * WIDTH
                dtile = _add_key_gradients(
                    terms.attention, dkey_logits, source, gradient, valid, indices, dtile, WITH_ITEMS
                )
    if WITH_ITEMS:
        columns = tl.program_id(2) * terms.operands.BLOCK + tl.arange(0, terms.operands.BLOCK)
        starts = ditems + (tl.program_id(1).to(tl.int64) * item_count + indices) * WIDTH
        store(starts, indices < item_count, columns, WIDTH, dtile)


@triton.jit(do_not_specialize=["tile_count", "tiles_per_split"])
def _sweep_pairs(
    terms: Terms, softmax: Softmax, dpairs: tl.tensor, tile_count: tl.tensor, tiles_per_split: tl.tensor
) -> None:
    row_block = tl.program_id(0)
    queries = load_queries(terms, row_block)
    first, last = get_split_range(tiles_per_split, tile_count)
    for step in range(last - first):
        tile = first + step
        first_entry, last_entry = get_bucket_range(terms, row_block, tile)
        if first_entry < last_entry:
            items = load_items(terms, tile)
            errors, row_weights = _compute_score_gradients(terms, softmax, row_block, tile, queries, items, 0.0)
            _store_pair_gradients(terms, row_block, tile, errors * broadcast_per_row(terms, row_weights), dpairs)


def compute_pair_gradients(tiling: Tiling, softmax: Softmax, dpairs: Tensor) -> None:
    """For a call in which only the pairs need the second sweep, so that it can skip the tiles that hold none."""
    split_count, tiles_per_split = tiling.split_loop(tiling.tile_count, tiling.block_count)
    _sweep_pairs[(tiling.block_count, split_count)](
        tiling.terms, softmax, dpairs, tiling.tile_count, tiles_per_split, **tiling.options
    )


def compute_item_gradients(
    tiling: Tiling, softmax: Softmax, ditems: Tensor | None, dkeys: Tensor, dvalues: Tensor, dpairs: Tensor
) -> None:
    """Fills `ditems` unless it is None, and the gradients of the pairs and of attention if the terms have them."""
    terms = tiling.terms
    if terms.attention:
        dkeys.zero_()
        dvalues.zero_()
    item_count, width = (terms.attention.items if ditems is None else ditems).shape
    column_blocks = terms.operands.PADDED_WIDTH.value // terms.operands.BLOCK.value
    # Only a catalog too small to fill the GPU is split by rows too, so the copies of its gradient stay small.
    split_count, blocks_per_split = tiling.split_loop(tiling.block_count, tiling.tile_count * column_blocks)
    partials = ditems if ditems is None or split_count == 1 else ditems.new_empty(split_count, *ditems.shape)
    sizes = item_count, tiling.block_count, blocks_per_split, width
    _sweep_rows[(tiling.tile_count, split_count, column_blocks)](
        terms, softmax, partials, dkeys, dvalues, dpairs, *sizes, **tiling.options
    )
    if partials is not None and split_count > 1:
        torch.sum(partials, 0, out=ditems)
