"""Pair counting as tensor operations, for a GPU. The CPU uses the numba loop in `fastsess.data`.

Every sum is a segmented reduction over stably sorted keys. None uses atomics, so the results are deterministic.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from fastsess.batching.batch import to_device
from fastsess.data.cooccurrence import CooccurrenceTable, PairCounter, Window, count_pairs_on_host
from fastsess.data.ids import Indices
from fastsess.data.packing import lengths_to_offsets
from fastsess.ops.segments import iter_segment_chunks, offsets_to_segment_ids

MAX_CHUNK_PAIRS = 2**23  # a pair takes about 100 bytes of temporary memory
_COLUMN_BITS = 31  # a key is row << _COLUMN_BITS | column; a column is an item index or a positive float32's bits
_COLUMN_MASK = 2**_COLUMN_BITS - 1


def select_pair_counter(device: torch.device) -> PairCounter:
    return count_pairs_on_host if device.type == "cpu" else functools.partial(count_pairs_on_device, device=device)


def count_pairs_on_device(
    table: CooccurrenceTable,
    clicks: Indices,
    offsets: Indices,
    window: Window,
    device: torch.device,
    max_chunk_pairs: int = MAX_CHUNK_PAIRS,
) -> None:
    """A `PairCounter`. Device memory is O(clicks + table + max_chunk_pairs), however the clicks are distributed."""
    pairs = _ClickPairs(clicks, offsets, window, device)
    items, counts, totals = (to_device(array, device) for array in table)
    item_count, k = items.shape
    click_counts = np.bincount(clicks, minlength=item_count)
    item_offsets, chunk_clicks = lengths_to_offsets(click_counts), max(1, max_chunk_pairs // len(pairs.weights))
    cumulative_pairs = torch.from_numpy(lengths_to_offsets(click_counts * len(pairs.weights) + k))
    for rows in iter_segment_chunks(cumulative_pairs, max_chunk_pairs):
        row_ids = torch.arange(rows.start, rows.stop, device=device)
        listed = (items[rows] >= 0).nonzero().unbind(1)
        keys, sums = _pack_keys(row_ids[listed[0]], items[rows][listed]), counts[rows][listed].double()
        row_totals = totals[rows].double()
        start, stop = int(item_offsets[rows.start]), int(item_offsets[rows.stop])
        if start == stop:
            continue
        # There are several iterations only for a single item with more than max_chunk_pairs pairs.
        for chunk_start in range(start, stop, chunk_clicks):
            pair_keys, weights = pairs.gather(slice(chunk_start, min(stop, chunk_start + chunk_clicks)))
            row_totals += _sum_segments(weights, _find_row_offsets(pair_keys, rows))
            keys, sums = _sum_by_key(torch.cat([keys, pair_keys]), torch.cat([sums, weights]))
        if len(keys):
            items[rows], counts[rows] = _select_top_k(keys, sums.float(), rows, k)
            totals[rows] = row_totals
    for array, tensor in zip(table, (items, counts, totals), strict=True):
        torch.from_numpy(array).copy_(tensor)


class _ClickPairs:
    """The weighted (item, neighbor) pairs of the clicks, which are enumerated in order of item."""

    def __init__(self, clicks: Indices, offsets: Indices, window: Window, device: torch.device) -> None:
        columns = np.flatnonzero(window.weights)
        self.distances = to_device(columns - len(window.weights) // 2, device)  # [W]
        self.weights = to_device(np.array(window.weights, np.float64)[columns], device)  # [W]
        self.include_self = window.include_self
        self.clicks, self.offsets = to_device(clicks, device), to_device(offsets, device)
        self.session_ids = offsets_to_segment_ids(self.offsets, len(clicks))
        self.order = self.clicks.argsort(stable=True)

    def gather(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """Keys and weights of the pairs of the clicks `order[chunk]`, grouped by item."""
        positions = self.order[chunk].unsqueeze(1)  # [C, 1]
        session_ids, others = self.session_ids[positions], positions + self.distances
        valid = (others >= self.offsets[session_ids]) & (others < self.offsets[session_ids + 1])  # [C, W]
        items, neighbors = self.clicks[positions], self.clicks[others.where(valid, positions)]
        if not self.include_self:
            valid &= neighbors != items
        rows, columns = valid.nonzero().unbind(1)
        return _pack_keys(items[rows, 0], neighbors[rows, columns]), self.weights[columns]


def _select_top_k(keys: Tensor, counts: Tensor, rows: slice, k: int) -> tuple[Tensor, Tensor]:
    """The table rows [rows, k] for sorted, unique `keys` with positive float32 `counts`."""
    # Positive floats are ordered like their bit patterns. The stable sort leaves equal counts in ascending order of
    # neighbor, and each row is read backward.
    order = _pack_keys(keys >> _COLUMN_BITS, counts.view(torch.int32)).argsort(stable=True)
    offsets = _find_row_offsets(keys, rows).unsqueeze(1)
    positions = offsets[1:] - torch.arange(1, k + 1, device=keys.device)
    valid, entries = positions >= offsets[:-1], order[positions.clamp_min(0)]
    return (keys[entries] & _COLUMN_MASK).where(valid, -1), counts[entries] * valid


def _pack_keys(rows: Tensor, columns: Tensor) -> Tensor:
    return rows << _COLUMN_BITS | columns.long()


def _find_row_offsets(keys: Tensor, rows: slice) -> Tensor:
    """[rows + 1] for `keys` that are sorted by row."""
    return torch.searchsorted(keys >> _COLUMN_BITS, torch.arange(rows.start, rows.stop + 1, device=keys.device))


def _sum_by_key(keys: Tensor, addends: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted, unique `keys` [n], and the sum of the rows of `addends` [n, ...] for each."""
    if not len(keys):
        return keys, addends
    keys, order = keys.sort(stable=True)
    unique_keys, lengths = keys.unique_consecutive(return_counts=True)
    return unique_keys, _sum_segments(addends[order], torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))


def _sum_segments(addends: Tensor, offsets: Tensor) -> Tensor:
    if not len(addends):
        return addends.new_zeros(len(offsets) - 1, *addends.shape[1:])
    # unsafe skips the validation of the segment lengths, which would synchronize.
    return torch.segment_reduce(addends, "sum", offsets=offsets, unsafe=True)
