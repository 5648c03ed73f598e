"""The baselines that need no training, under the same filter as the model."""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.catalogue import Catalogue
from fastsess.data.cooccurrence import backfill_rows
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.inference.item_filter import ItemFilter
from fastsess.utils.jit import compile_loop

BASELINE_NAMES = ("popularity", "transitions", "recency")
CHUNK_ELEMENTS = 2**21


def rank_baselines(catalogue: Catalogue, prefixes: Prefixes, k: int, item_filter: ItemFilter) -> dict[str, Indices]:
    """Return each baseline's item indices [prefixes, k], padded with -1."""
    popular, successors = catalogue.by_popularity, catalogue.counts.successors.items.astype(np.int64)
    if item_filter.allowed is not None:
        popular = popular[item_filter.allowed[popular]]
        successors = _compact_rows(np.where(item_filter.allowed[successors], successors, -1))
    # Row -1 is empty. It serves the popularity baseline, and prefixes whose last click is absent or cold.
    successors = np.concatenate([successors, np.full((1, successors.shape[1]), -1)])
    last_items = np.append(prefixes.clicks, -1)[prefixes.ends - 1]
    last_items[(prefixes.ends == prefixes.starts) | (last_items >= len(catalogue))] = -1
    by_popularity, by_transitions = (
        _rank_unseen(successors, popular, rows, k, prefixes)
        if item_filter.exclude_seen
        else _rank_successors(successors, popular, rows, k)
        for rows in (np.full(len(prefixes), -1), last_items)
    )
    by_recency = by_transitions
    if not item_filter.exclude_seen:
        is_allowed = np.ones(item_filter.candidate_count, bool) if item_filter.allowed is None else item_filter.allowed
        by_recency = _rank_recent(prefixes.clicks, prefixes.starts, prefixes.ends, is_allowed, by_transitions)
    return dict(zip(BASELINE_NAMES, (by_popularity, by_transitions, by_recency), strict=True))


@compile_loop
def _rank_recent(
    clicks: Indices, starts: Indices, ends: Indices, is_allowed: NDArray[np.bool_], fallbacks: Indices
) -> Indices:
    """Return each prefix's allowed items, latest first, followed by the other items of its row of `fallbacks`.

    A prefix that extends the previous one continues its move-to-front list, so the cost is linear in the clicks.
    """
    k = fallbacks.shape[1]
    result, recent = np.empty_like(fallbacks), np.empty(k + 1, np.int64)
    recent_count = start = end = 0
    for row in range(len(starts)):
        if starts[row] != start or ends[row] < end:
            recent_count, start, end = 0, starts[row], starts[row]
        for click in range(end, ends[row]):
            item = clicks[click]
            if item < len(is_allowed) and is_allowed[item]:
                recent[recent_count], displaced, index = item, item, 0
                while index == 0 or displaced != item:
                    displaced, recent[index] = recent[index], displaced
                    index += 1
                recent_count = min(k, max(recent_count, index))
        end, count = ends[row], recent_count
        for column in range(k):
            result[row, column] = recent[column] if column < recent_count else -1
        for item in fallbacks[row]:
            is_absent = count < k
            for column in range(recent_count):
                is_absent &= recent[column] != item
            if is_absent:
                result[row, count] = item
                count += 1
    return result


def _rank_successors(successors: Indices, popular: Indices, rows: Indices, k: int) -> Indices:
    distinct_rows, inverse = np.unique(rows, return_inverse=True)
    return backfill_rows(successors[distinct_rows], popular[:k], k)[inverse]


def _rank_unseen(successors: Indices, popular: Indices, rows: Indices, k: int, prefixes: Prefixes) -> Indices:
    """Rank `width` items and drop the seen ones. Prefixes left with fewer than `k` are redone at twice the width."""
    stride = len(prefixes.clicks) + 1
    click_keys = np.sort(prefixes.clicks * stride + np.arange(stride - 1))
    result, pending, width = np.full((len(rows), k), -1), np.arange(len(rows)), 2 * k
    while len(pending) and k:
        for chunk in np.array_split(pending, -(-len(pending) * width // CHUNK_ELEMENTS)):
            items = _rank_successors(successors, popular, rows[chunk], width)
            first, last = (
                np.searchsorted(click_keys, items * stride + bound[chunk, None])
                for bound in (prefixes.starts, prefixes.ends)
            )
            result[chunk] = _compact_rows(np.where(first < last, -1, items))[:, :k]
        if width >= len(popular):
            break
        pending, width = pending[result[pending, -1] < 0], 2 * width
    return result


def _compact_rows(items: Indices) -> Indices:
    """Move each row's -1 entries to its end."""
    return np.take_along_axis(items, np.argsort(items < 0, axis=1, kind="stable"), axis=1)
