"""`max_per`: a limit on the number of results that share an attribute value."""

from collections.abc import Callable, Sequence

import numpy as np

from fastsess.data.ids import Indices
from fastsess.inference.attribute_index import AttributeIndex
from fastsess.inference.host_query import Floats
from fastsess.inference.item_filter import ItemFilter
from fastsess.inference.quantized_search import Mask
from fastsess.utils.jit import compile_loop

# (positions in a batch, k, mask of admitted items) -> item indices and scores [positions, at most k]
Search = Callable[[Sequence[int], int, Mask | None], tuple[Indices, Floats]]
CAPPED_SEARCH_FACTOR = 4  # a search retrieves this many times k items


def search_with_caps(
    index: AttributeIndex, search: Search, positions: Sequence[int], k: int, item_filter: ItemFilter
) -> tuple[Indices, Floats]:
    """Select items in score order, skipping those with an attribute value that has reached its cap.

    If a row's retrieved items do not suffice, it is searched again without them and without the saturated values.
    """
    caps, mask, depth = dict(item_filter.caps), item_filter.build_mask(), CAPPED_SEARCH_FACTOR * k
    leaf_caps = np.array([min(caps.get(field, k), k) for field in index.fields])[index.leaf_parents]
    items, scores = np.full((len(positions), k), -1), np.full((len(positions), k), -np.inf, np.float32)
    for row, ranking in enumerate(zip(*search(positions, depth, mask), strict=True)):
        size, row_mask, capacities = 0, None, leaf_caps.copy()
        while True:
            size = _take_items(
                index.item_offsets, index.item_leaves, capacities, *ranking, items[row], scores[row], size
            )
            if size == k or len(ranking[0]) < depth or ranking[1][-1] == -np.inf:
                break
            if row_mask is None:
                row_mask = np.ones(item_filter.candidate_count, bool) if mask is None else mask.copy()
            for excluded in (ranking[0], *map(index.get_items, np.flatnonzero(capacities == 0).tolist())):
                row_mask[excluded[excluded < len(row_mask)]] = False
            (ranking,) = zip(*search([positions[row]], depth, row_mask), strict=True)
    return items, scores


@compile_loop
def _take_items(
    item_offsets: Indices,
    item_leaves: Indices,
    capacities: Indices,
    ranked_items: Indices,
    ranked_scores: Floats,
    items: Indices,
    scores: Floats,
    size: int,
) -> int:
    """Append to `items[:size]` the ranked items whose leaves all have a capacity left, and return the new size."""
    for rank in range(len(ranked_items)):
        if size == len(items) or ranked_scores[rank] == -np.inf:
            break
        item, is_admitted = ranked_items[rank], True
        for entry in range(item_offsets[item], item_offsets[item + 1]):
            is_admitted &= capacities[item_leaves[entry]] > 0
        if is_admitted:
            for entry in range(item_offsets[item], item_offsets[item + 1]):
                capacities[item_leaves[entry]] -= 1
            items[size], scores[size], size = item, ranked_scores[rank], size + 1
    return size
