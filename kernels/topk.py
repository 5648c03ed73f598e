"""Top-k and rank. Both order items by score, then by lower index.

Top-k sweeps the scores twice. The first sweep takes each row's maximum in every tile. The best k items lie in the k
tiles with the best maxima, so the second sweep stores the scores of those tiles only, and the items are selected there.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.runtime.dispatch import get_row_chunks
from fastsess.ops.scores import split_scores

from .launch import INTERPRETED, cdiv, get_launch_options, scale_block_for_interpreter
from .operands import Block
from .scores import (
    Terms,
    Tiling,
    compute_scores,
    create_tilings,
    get_catalog_limit_reason,
    get_items,
    get_rows,
    get_slots,
    get_split_range,
    load_items,
    load_queries,
)
from .selection import select_largest
from .tiles import get_program_rows

get_topk_forward_unsupported_reason = get_rank_forward_unsupported_reason = get_catalog_limit_reason

_INT32_MAX = tl.constexpr(2**31 - 1)
_SIZES = ["row_count", "item_count", "tile_count", "tiles_per_split"]


@triton.jit
def _compute_item_scores(
    terms: Terms, row_block: tl.tensor, tile: tl.tensor, queries: Block, item_count: tl.tensor
) -> tl.tensor:
    """Scores that are −inf past the last item in every row."""
    scores = compute_scores(terms, row_block, tile, queries, load_items(terms, tile))
    return tl.where((get_items(terms, tile) < item_count)[None, :], scores, float("-inf"))


@triton.jit
def _max_with_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _compute_row_maxima(scores: tl.tensor) -> tl.tensor:
    """NaN for a row that holds one, which `tl.max` would ignore."""
    if INTERPRETED:  # there, a reduction with a custom function takes a Python call per element
        maxima = tl.where(tl.max((scores != scores).to(tl.int32), 1) > 0, float("nan"), tl.max(scores, 1))
    else:
        maxima = tl.reduce(scores, 1, _max_with_nan)
    return maxima


@triton.jit(do_not_specialize=[*_SIZES, "first_block", "kept_count"])
def _sweep_tiles(
    terms: Terms,
    positions: tl.tensor,
    out: tl.tensor,
    first_block: tl.tensor,
    kept_count: tl.tensor,
    row_count: tl.tensor,
    item_count: tl.tensor,
    tile_count: tl.tensor,
    tiles_per_split: tl.tensor,
) -> None:
    """With no `positions`, out [slots, tiles] gets each tile's maximum.

    Otherwise out is [slots, kept_count, ITEMS], and positions [slots, tiles] gives each tile's index in it, or −1.
    """
    row_block, slots = first_block + tl.program_id(0), get_program_rows(terms.ROWS)
    queries, valid = load_queries(terms, row_block), get_slots(terms, row_block) < row_count
    first, last = get_split_range(tiles_per_split, tile_count)
    for step in range(last - first):
        tile = first + step
        if positions is not None:
            position = tl.load(positions + slots * tile_count + tile, valid, other=-1)
        scores = _compute_item_scores(terms, row_block, tile, queries, item_count)
        if positions is None:
            tl.store(out + slots * tile_count + tile, _compute_row_maxima(scores), valid)
        else:
            starts = out + (slots * kept_count + position) * terms.ITEMS
            tl.store(starts[:, None] + tl.arange(0, terms.ITEMS)[None, :], scores, (position >= 0)[:, None])


@triton.jit(do_not_specialize=["element_count", "kept_count", "tile_count"])
def _sort_tiles(
    top_tiles: tl.tensor,
    kept_tiles: tl.tensor,
    positions: tl.tensor,
    element_count: tl.tensor,
    kept_count: tl.tensor,
    tile_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sorts each row of top_tiles [slots, kept_count], so that candidates are in item order, which breaks ties."""
    elements = get_program_rows(BLOCK)
    slots, valid = elements // kept_count, elements < element_count
    tile, position = tl.load(top_tiles + elements, valid, other=0), tl.zeros((BLOCK,), tl.int32)
    for index in range(kept_count):
        position += (tl.load(top_tiles + slots * kept_count + index, valid, other=0) < tile).to(tl.int32)
    tl.store(kept_tiles + slots * kept_count + position, tile, valid)
    tl.store(positions + slots * tile_count + tile, position, valid)


@triton.jit(do_not_specialize=["first_slot", "row_count", "element_count", "k", "kept_count"])
def _store_results(
    terms: Terms,
    candidates: tl.tensor,
    kept_tiles: tl.tensor,
    selected: tl.tensor,
    top_scores: tl.tensor,
    indices: tl.tensor,
    first_slot: tl.tensor,
    row_count: tl.tensor,
    element_count: tl.tensor,
    k: tl.tensor,
    kept_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """selected [slots, k] indexes each slot's candidates [slots, kept_count · ITEMS]."""
    elements = get_program_rows(BLOCK)
    slots, valid = elements // k, elements < element_count
    rows, _valid = get_rows(terms, first_slot + slots, row_count)
    candidate = slots * kept_count * terms.ITEMS + tl.load(selected + elements, valid, other=0)
    tile = tl.load(kept_tiles + candidate // terms.ITEMS, valid, other=0)
    tl.store(top_scores + rows * k + elements % k, tl.load(candidates + candidate, valid, other=0.0), valid)
    tl.store(indices + rows * k + elements % k, tile * terms.ITEMS + candidate % terms.ITEMS, valid)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["targets"])
def _find_targets(
    terms: Terms,
    targets: tl.tensor,
    target_scores: tl.tensor,
    row_count: tl.tensor,
    item_count: tl.tensor,
    tile_count: tl.tensor,
    tiles_per_split: tl.tensor,
) -> None:
    """Reads each target's score from the tile that holds it, so that it has the same bits in every sweep."""
    rows, valid = get_rows(terms, get_slots(terms, tl.program_id(0)), row_count)
    target, queries = tl.load(targets + rows, valid, other=0).to(tl.int32), load_queries(terms, tl.program_id(0))
    first, last = get_split_range(tiles_per_split, tile_count)
    pending = tl.where(valid & (target // terms.ITEMS >= first), target // terms.ITEMS, last)
    tile = tl.min(pending)
    while tile < last:
        scores = _compute_item_scores(terms, tl.program_id(0), tile, queries, item_count)
        is_target = get_items(terms, tile)[None, :] == target[:, None]
        tl.store(target_scores + rows, tl.sum(tl.where(is_target, scores, 0.0), 1), pending == tile)
        pending = tl.where(pending == tile, last, pending)
        tile = tl.min(pending)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["targets"])
def _count_higher_scores(
    terms: Terms,
    targets: tl.tensor,
    target_scores: tl.tensor,
    ranks: tl.tensor,
    row_count: tl.tensor,
    item_count: tl.tensor,
    tile_count: tl.tensor,
    tiles_per_split: tl.tensor,
) -> None:
    """Adds this split's count to `ranks`; a NaN subtracts more than all splits can add."""
    rows, valid = get_rows(terms, get_slots(terms, tl.program_id(0)), row_count)
    target, queries = tl.load(targets + rows, valid, other=0).to(tl.int32), load_queries(terms, tl.program_id(0))
    target_score = tl.load(target_scores + rows, valid, other=0.0)[:, None]
    count, maximum = tl.zeros((terms.ROWS,), tl.int32), tl.zeros((terms.ROWS,), tl.float32)
    first, last = get_split_range(tiles_per_split, tile_count)
    for step in range(last - first):
        tile = first + step
        scores = _compute_item_scores(terms, tl.program_id(0), tile, queries, item_count)
        wins_ties = get_items(terms, tile)[None, :] < target[:, None]
        count += tl.sum(((scores > target_score) | ((scores == target_score) & wins_ties)).to(tl.int32), 1)
        maximum = _max_with_nan(maximum, _compute_row_maxima(scores))
    tl.atomic_add(ranks + rows, tl.where(maximum == maximum, count, -_INT32_MAX).to(tl.int64), valid, sem="relaxed")


def _select_for_blocks(tiling: Tiling, blocks: slice, item_count: int, top_scores: Tensor, indices: Tensor) -> None:
    (row_count, k), tile_count, block_count = top_scores.shape, tiling.tile_count, blocks.stop - blocks.start
    first_slot, kept_count = blocks.start * tiling.shape.rows, min(k, tile_count)
    slot_count = min(row_count - first_slot, block_count * tiling.shape.rows)
    split_count, tiles_per_split = tiling.split_loop(tile_count, block_count)

    def sweep(positions: Tensor | None, column_count: int) -> Tensor:
        out = top_scores.new_empty(slot_count, column_count)
        sizes = blocks.start, kept_count, row_count, item_count, tile_count, tiles_per_split
        _sweep_tiles[(block_count, split_count)](tiling.terms, positions, out, *sizes, **tiling.options)
        return out

    top_tiles, block_size = select_largest(sweep(None, tile_count), kept_count), scale_block_for_interpreter(256)
    kept_tiles = torch.empty_like(top_tiles)
    positions = top_scores.new_full((slot_count, tile_count), -1, dtype=torch.int32)
    _sort_tiles[(cdiv(top_tiles.numel(), block_size),)](
        top_tiles, kept_tiles, positions, top_tiles.numel(), kept_count, tile_count, block_size, **get_launch_options()
    )
    candidates = sweep(positions, kept_count * tiling.shape.items)
    tensors = candidates, kept_tiles, select_largest(candidates, k), top_scores, indices
    _store_results[(cdiv(slot_count * k, block_size),)](
        tiling.terms, *tensors, first_slot, row_count, slot_count * k, k, kept_count, block_size, **get_launch_options()
    )


def topk_forward(*arguments: Any) -> None:
    scores, (top_scores, indices) = split_scores(arguments)
    if not top_scores.numel():
        return
    (tiling,) = create_tilings(scores, "ranking")
    elements_per_slot = tiling.tile_count + min(top_scores.shape[1], tiling.tile_count) * tiling.shape.items
    for blocks in get_row_chunks(tiling.block_count, tiling.shape.rows * elements_per_slot):
        _select_for_blocks(tiling, blocks, len(scores.items), top_scores, indices)


def rank_forward(*arguments: Any) -> None:
    scores, (targets, ranks) = split_scores(arguments)
    if not ranks.numel():
        return
    (tiling,), target_scores = create_tilings(scores, "ranking"), torch.empty_like(ranks, dtype=torch.float32)
    split_count, tiles_per_split = tiling.split_loop(tiling.tile_count, tiling.block_count)
    grid, sizes = (tiling.block_count, split_count), (len(ranks), len(scores.items), tiling.tile_count, tiles_per_split)
    _find_targets[grid](tiling.terms, targets, target_scores, *sizes, **tiling.options)
    _count_higher_scores[grid](tiling.terms, targets, target_scores, ranks.fill_(1), *sizes, **tiling.options)
    ranks.clamp_min_(0)
