"""The search of the session kNN model: an inverted index of the training sessions, on the CPU.

Each prefix is scored alone and in a fixed order, so its result depends neither on its batch nor on the thread count.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.prefixes import Prefixes
from fastsess.inference.heaps import sift_down
from fastsess.models.sknn import NeighborWeights, SessionKNN, SessionKNNSettings
from fastsess.utils.jit import compile_loop

ROWS_PER_TASK = 512
_INDEX_MASK = 2**32 - 1

Floats = NDArray[np.float32]


class SparseRows(NamedTuple):
    """A sessions × items matrix or its transpose, with the index of each item's last click in each session."""

    offsets: Indices
    columns: NDArray[np.int32]
    click_indices: Indices


class SessionIndex:
    def __init__(self, store: SessionKNN, settings: SessionKNNSettings) -> None:
        clicks, offsets = store.clicks.cpu().numpy(), store.offsets.cpu().numpy()
        lengths = np.diff(offsets)
        click_sessions = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        items, by_item = np.divmod(np.sort(clicks * np.int64(len(clicks)) + np.arange(len(clicks))), len(clicks))
        is_last = np.append((np.diff(items) != 0) | (np.diff(click_sessions[by_item]) != 0), True)
        by_item, by_session = by_item[is_last], np.sort(by_item[is_last])
        item_offsets = lengths_to_offsets(np.bincount(items[is_last], minlength=store.item_count))
        self._postings = SparseRows(item_offsets, click_sessions[by_item], by_item)  # oldest session first
        self._sessions = SparseRows(np.searchsorted(by_session, offsets), clicks[by_session], by_session)
        item_clicks = np.bincount(clicks, minlength=store.item_count)
        self._weights = settings.compute_weights(lengths, np.diff(self._sessions.offsets), item_clicks)
        self._limits = min(settings.recent_sessions, len(lengths)), settings.nearest_sessions

    def search(
        self,
        prefixes: Prefixes,
        k: int,
        mask: NDArray[np.bool_] | None,
        exclude_seen: bool,
        fallback: tuple[Indices, Floats],
    ) -> tuple[Indices, Floats]:
        """Return items and scores [prefixes, k], padded with -1 and -inf. Equal scores rank the lower index first.

        The items with a positive score are followed by the others of `fallback`, which must satisfy `mask`.
        """
        items, scores = np.full((len(prefixes), k), -1), np.full((len(prefixes), k), -np.inf, np.float32)
        is_allowed = np.ones(len(self._weights.items), bool) if mask is None else mask
        index = self._postings, self._sessions, self._weights, *self._limits

        def search_rows(first: int) -> None:
            rows = slice(first, first + ROWS_PER_TASK)
            ranges = prefixes.clicks, prefixes.starts[rows], prefixes.ends[rows]
            _search(*index, *ranges, is_allowed, exclude_seen, *fallback, items[rows], scores[rows])

        if len(prefixes) <= ROWS_PER_TASK:
            search_rows(0)
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # per call, so that no thread is alive at a fork
                list(pool.map(search_rows, range(0, len(prefixes), ROWS_PER_TASK)))
        return items, scores


@compile_loop
def _search(
    postings: SparseRows,
    sessions: SparseRows,
    weights: NeighborWeights,
    recent_count: int,
    nearest_count: int,
    clicks: Indices,
    starts: Indices,
    ends: Indices,
    is_allowed: NDArray[np.bool_],
    exclude_seen: bool,
    fallback_items: Indices,
    fallback_scores: Floats,
    top_items: Indices,
    top_scores: Floats,
) -> None:
    item_count, max_clicks, k = len(weights.items), len(weights.matches), top_items.shape[1]
    # The prefix's distinct items, latest first, and the unread range of each one's postings.
    node_weights, node_ages = np.empty(max_clicks), np.empty(max_clicks, np.int64)
    cursors, limits = np.empty(max_clicks, np.int64), np.empty(max_clicks, np.int64)
    # The sessions that share an item, newest first.
    candidates, anchors = np.empty(recent_count, np.int64), np.empty(recent_count, np.int64)
    candidate_weights, keys = np.empty(recent_count), np.empty(max(recent_count, item_count), np.int64)
    sums, scored_items = np.zeros(item_count), np.empty(item_count + 1, np.int64)
    is_marked = np.zeros(item_count, np.bool_)  # all false between the steps below
    for row in range(len(starts)):
        end, length = ends[row], min(ends[row] - starts[row], max_clicks)
        node_count, squared_norm = 0, 0.0
        for age in range(length):
            item = clicks[end - 1 - age]
            if not is_marked[item]:
                is_marked[item] = True
                node_weights[node_count], node_ages[node_count] = weights.clicks[length, age], age
                cursors[node_count], limits[node_count] = postings.offsets[item + 1] - 1, postings.offsets[item]
                squared_norm += node_weights[node_count] ** 2
                node_count += 1
        _set_marks(is_marked, clicks[end - length : end], False)
        norm = np.sqrt(squared_norm) if weights.is_cosine else float(node_count)

        candidate_count = 0
        while candidate_count < recent_count:  # a merge of the posting lists
            session = -1
            for node in range(node_count):
                if cursors[node] >= limits[node]:
                    session = max(session, postings.columns[cursors[node]])
            if session < 0:
                break
            overlap, anchor, lowest_age = 0.0, 0, max_clicks
            for node in range(node_count):
                if cursors[node] >= limits[node] and postings.columns[cursors[node]] == session:
                    overlap += node_weights[node]
                    anchor = max(anchor, postings.click_indices[cursors[node]])
                    lowest_age = min(lowest_age, node_ages[node])
                    cursors[node] -= 1
            similarity = weights.sessions[session] * overlap / norm
            candidates[candidate_count], anchors[candidate_count] = session, anchor
            candidate_weights[candidate_count] = similarity * weights.matches[lowest_age]
            keys[candidate_count] = _pack_key(similarity, candidate_count)
            candidate_count += 1

        scored_count = 0
        if candidate_count > nearest_count:
            _select_largest(keys, candidate_count, nearest_count)
        for key in keys[: min(candidate_count, nearest_count)]:
            candidate = ~key & _INDEX_MASK
            session, anchor, weight = candidates[candidate], anchors[candidate], candidate_weights[candidate]
            for entry in range(sessions.offsets[session], sessions.offsets[session + 1]):
                item = sessions.columns[entry]
                sums[item] += weight * weights.distances[abs(sessions.click_indices[entry] - anchor)]
                scored_items[scored_count] = item
                scored_count += not is_marked[item]
                is_marked[item] = True
        _set_marks(is_marked, scored_items[:scored_count], False)

        excluded_items = clicks[starts[row] if exclude_seen else end : end]
        _set_marks(is_marked, excluded_items, True)
        key_count = 0
        for item in scored_items[:scored_count]:
            key, sums[item] = _pack_key(sums[item] * weights.items[item], item), 0.0
            if key > _INDEX_MASK and is_allowed[item] and not is_marked[item]:  # a positive float32 score
                keys[key_count] = key
                key_count += 1
        size = min(k, key_count)
        _select_largest(keys, key_count, size)
        for column in range(size - 1, -1, -1):  # pop the heap's minimum
            top_items[row, column] = ~keys[0] & _INDEX_MASK
            top_scores[row, column] = np.int32(keys[0] >> 32).view(np.float32)
            sift_down(keys, column, 0, keys[column])

        _set_marks(is_marked, top_items[row, :size], True)
        for rank in range(len(fallback_items)):
            if size < k and not is_marked[fallback_items[rank]]:
                top_items[row, size], top_scores[row, size] = fallback_items[rank], fallback_scores[rank]
                size += 1
        _set_marks(is_marked, top_items[row, :size], False)
        _set_marks(is_marked, excluded_items, False)


@compile_loop
def _pack_key(score: float, index: int) -> int:
    """Keys order by the float32 `score`, which is not negative, and then by descending `index`."""
    return int(np.int64(np.float32(score).view(np.int32)) << 32 | (~np.int64(index) & _INDEX_MASK))


@compile_loop
def _set_marks(is_marked: NDArray[np.bool_], items: Indices, value: bool) -> None:
    for item in items:
        is_marked[item] = value


@compile_loop
def _select_largest(keys: Indices, count: int, k: int) -> None:
    """Make `keys[:k]` a min-heap of the `k` largest of `keys[:count]`."""
    for index in range(k // 2 - 1, -1, -1):
        sift_down(keys, k, index, keys[index])
    for index in range(k, count if k else 0):
        if keys[index] > keys[0]:
            sift_down(keys, k, 0, keys[index])
