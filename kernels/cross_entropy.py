"""Softmax cross-entropy and its gradients in two sweeps over the scores.

The first keeps a block of rows and streams a split of the catalog past it, for the log-sum-exp and Σ_j p_j E_j.
The second, in `cross_entropy_gradients`, computes every gradient but x's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastsess.ops.scores import split_scores

from .cross_entropy_gradients import Softmax, compute_item_gradients, compute_pair_gradients
from .launch import get_launch_options, scale_block_for_interpreter
from .operands import add_weighted_rows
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
from .tiles import exp, get_program_rows, load, store, update_running_max

get_cross_entropy_forward_unsupported_reason = get_catalog_limit_reason

_MERGED_SPLITS = tl.constexpr(32)  # per iteration


class Partials(NamedTuple):
    """What each split of the catalog contributes to each slot."""

    statistics: Tensor  # [slots, splits, 3]: the maximum score, Σ exp(score − maximum), and the target's score or 0
    item_sums: Tensor | None  # [slots, splits, padded width]: Σ exp(score − maximum) E


@triton.jit(
    do_not_specialize=["row_count", "tile_count", "tiles_per_split"], do_not_specialize_on_alignment=["targets"]
)
def _sweep_items(
    terms: Terms,
    targets: tl.tensor,
    partials: Partials,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    tiles_per_split: tl.tensor,
) -> None:
    row_block = tl.program_id(0)
    slots, queries = get_slots(terms, row_block), load_queries(terms, row_block)
    if targets is not None:
        rows, valid = get_rows(terms, slots, row_count)
        target = tl.load(targets + rows, valid, other=-1).to(tl.int32)
    running_max = tl.full((terms.ROWS,), float("-inf"), tl.float32)
    total, target_logit = tl.zeros_like(running_max), tl.zeros_like(running_max)
    item_sum = tl.zeros((terms.ROWS, terms.operands.BLOCK), tl.float32)
    first, last = get_split_range(tiles_per_split, tile_count)
    for step in tl.range(last - first, disable_licm=True):  # hoisted addresses would spill
        tile = first + step
        items = load_items(terms, tile)
        scores = compute_scores(terms, row_block, tile, queries, items)
        if targets is not None:
            target_logit += tl.sum(tl.where(target[:, None] == get_items(terms, tile)[None, :], scores, 0.0), 1)
        running_max, shift, rescale = update_running_max(running_max, tl.max(scores, 1))
        weights = exp(scores - shift[:, None])
        total = total * rescale + tl.sum(weights, 1)
        if partials.item_sums is not None:
            ones = tl.full((terms.ITEMS,), 1.0, tl.float32)
            item_sum = add_weighted_rows(terms.operands.encoding, weights, ones, items, item_sum * rescale[:, None])
    partial_indices = slots.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    if tl.program_id(2) == 0:
        tl.store(partials.statistics + 3 * partial_indices, running_max)
        tl.store(partials.statistics + 3 * partial_indices + 1, total)
        tl.store(partials.statistics + 3 * partial_indices + 2, target_logit)
    if partials.item_sums is not None:
        columns = tl.program_id(2) * terms.operands.BLOCK + tl.arange(0, terms.operands.BLOCK)
        tl.store(
            partials.item_sums + partial_indices[:, None] * terms.operands.PADDED_WIDTH + columns[None, :], item_sum
        )


@triton.jit
def _merge_partials(
    terms: Terms, partials: Partials, slots: tl.tensor, valid: tl.tensor, columns: tl.tensor, split_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The three statistics and the item sum of some slots, over the full catalog."""
    running_max = tl.full(slots.shape, float("-inf"), tl.float32)
    total, target_logit = tl.zeros_like(running_max), tl.zeros_like(running_max)
    item_sum = tl.zeros((slots.shape[0], columns.shape[0]), tl.float32)
    for first in range(0, split_count, _MERGED_SPLITS):
        splits = first + tl.arange(0, _MERGED_SPLITS)
        partial_indices = slots[:, None] * split_count + splits[None, :]
        mask = valid[:, None] & (splits < split_count)[None, :]
        maxima = tl.load(partials.statistics + 3 * partial_indices, mask, other=float("-inf"))
        running_max, shift, rescale = update_running_max(running_max, tl.max(maxima, 1))
        weights = exp(maxima - shift[:, None])
        total = total * rescale + tl.sum(
            weights * tl.load(partials.statistics + 3 * partial_indices + 1, mask, other=0.0), 1
        )
        target_logit += tl.sum(tl.load(partials.statistics + 3 * partial_indices + 2, mask, other=0.0), 1)
        if partials.item_sums is not None:
            starts = partials.item_sums + partial_indices * terms.operands.PADDED_WIDTH
            sums = tl.load(starts[:, :, None] + columns[None, None, :], mask[:, :, None], other=0.0)
            item_sum = item_sum * rescale[:, None] + tl.sum(weights[:, :, None] * sums, 1)
    return running_max, tl.where(valid, total, 1.0), target_logit, item_sum


@triton.jit(do_not_specialize=["row_count", "split_count"], do_not_specialize_on_alignment=["targets", "row_weights"])
def _merge_splits(
    terms: Terms,
    partials: Partials,
    softmax: Softmax,
    items: tl.tensor,
    targets: tl.tensor,
    row_weights: tl.tensor,
    losses: tl.tensor,
    dx: tl.tensor,
    row_count: tl.tensor,
    split_count: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    slots, columns = (
        get_program_rows(SLOTS),
        tl.program_id(1) * terms.operands.BLOCK + tl.arange(0, terms.operands.BLOCK),
    )
    rows, valid = get_rows(terms, slots, row_count)
    maximum, total, target_logit, item_sum = _merge_partials(terms, partials, slots, valid, columns, split_count)
    row_weight, target = tl.load(row_weights + rows, valid, other=0.0), tl.full((SLOTS,), -1, tl.int64)
    if targets is not None:
        target = tl.load(targets + rows, valid, other=-1)
    if tl.program_id(1) == 0:
        tl.store(softmax.maxima + slots, tl.where(valid, maximum, float("inf")))
        tl.store(softmax.reciprocal_totals + slots, tl.div_rn(tl.full((SLOTS,), 1.0, tl.float32), total))
        tl.store(softmax.row_weights + slots, row_weight)
        tl.store(softmax.targets + slots, target)
        tl.store(losses + rows, tl.where(row_weight == 0, 0.0, tl.log(total) + (maximum - target_logit)), valid)
    if partials.item_sums is not None:
        gradient = tl.div_rn(item_sum, total[:, None]) - load(items + target * WIDTH, target >= 0, columns, WIDTH)
        store(dx + rows * WIDTH, valid, columns, WIDTH, gradient * row_weight[:, None])


def compute_softmax(
    tiling: Tiling, items: Tensor, targets: Tensor | None, row_weights: Tensor, losses: Tensor, dx: Tensor | None
) -> Softmax:
    """Runs the first sweep. Fills `losses`, and `dx` unless it is None."""
    terms, row_count, slot_count = tiling.terms, len(losses), tiling.block_count * tiling.shape.rows
    padded_width = terms.operands.PADDED_WIDTH.value
    column_blocks = 1 if dx is None else padded_width // terms.operands.BLOCK.value
    split_count, tiles_per_split = tiling.split_loop(tiling.tile_count, tiling.block_count * column_blocks)
    item_sums = None if dx is None else losses.new_empty(slot_count, split_count, padded_width)
    partials = Partials(losses.new_empty(slot_count, split_count, 3), item_sums)
    _sweep_items[(tiling.block_count, split_count, column_blocks)](
        terms, targets, partials, row_count, tiling.tile_count, tiles_per_split, **tiling.options
    )
    softmax, slots, tensors = (
        Softmax.allocate(terms),
        scale_block_for_interpreter(1),
        (items, targets, row_weights, losses, dx),
    )
    _merge_splits[(terms.slot_count // slots, column_blocks)](
        terms, partials, softmax, *tensors, row_count, split_count, items.shape[1], slots, **get_launch_options()
    )
    return softmax


def cross_entropy_forward(*arguments: Any) -> None:
    scores, (targets, row_weights, needs_query_grad, needs_item_grad, *outputs) = split_scores(arguments)
    losses, dx, ditems, dkeys, dvalues, dpairs = outputs
    if not len(losses):
        ditems.zero_()
        return
    tiling, gradient_tiling = create_tilings(scores, "softmax", "item_grad")
    softmax = compute_softmax(tiling, scores.items, targets, row_weights, losses, dx if needs_query_grad else None)
    if needs_item_grad or (needs_query_grad and tiling.terms.attention):
        compute_item_gradients(gradient_tiling, softmax, ditems if needs_item_grad else None, dkeys, dvalues, dpairs)
    elif needs_query_grad and tiling.terms.pairs:
        compute_pair_gradients(tiling, softmax, dpairs)
