"""For each item, the k items most often clicked near it. Neighbor lists are rows of an array, padded with -1."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.utils.jit import compile_loop


class Window(NamedTuple):
    """The weight of a pair of clicks in one session, for each distance from -radius to radius."""

    weights: tuple[float, ...]  # [2·radius + 1]
    include_self: bool = False  # whether an item can be its own neighbor


NEXT = Window((0, 0, 1), include_self=True)
CLOSE = Window((1, 1, 1, 0, 1, 1, 1))
WIDE = Window(tuple(abs(distance) ** -0.5 if distance else 0 for distance in range(-10, 11)))


class CooccurrenceTable(NamedTuple):
    """Each row is sorted by descending count, and equal counts by descending item index."""

    items: NDArray[np.int32]  # [items, k]
    counts: NDArray[np.float32]  # [items, k]
    totals: NDArray[np.float32]  # [items] over all neighbors, including those beyond the top k


# (table, clicks, offsets, window): adds the pairs of the sessions to the table, in place.
PairCounter = Callable[[CooccurrenceTable, Indices, Indices, Window], None]


def count_pairs_on_host(table: CooccurrenceTable, clicks: Indices, offsets: Indices, window: Window) -> None:
    session_ids = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    _count_pairs(clicks, session_ids, np.array(window.weights, np.float64), window.include_self, *table)


def build_cooccurrence_table(
    clicks: Indices,
    offsets: Indices,
    item_count: int,
    k: int,
    window: Window,
    previous: CooccurrenceTable | None = None,
    count_pairs: PairCounter = count_pairs_on_host,
) -> CooccurrenceTable:
    """Count the sessions in `offsets` on top of a copy of `previous`, which may have fewer items."""
    shape = (item_count, k)
    table = CooccurrenceTable(
        np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.zeros(item_count, np.float32)
    )
    for destination, source in zip(table, previous or (), strict=False):
        destination[: len(source)] = source
    count_pairs(table, clicks[: offsets[-1]], offsets, window)
    return table


def cooccurring_items(
    clicks: Indices, offsets: Indices, item_count: int, k: int, count_pairs: PairCounter = count_pairs_on_host
) -> Indices:
    """[item_count, k]: the most frequent other items within three clicks, before or after."""
    return build_cooccurrence_table(clicks, offsets, item_count, k, CLOSE, None, count_pairs).items.astype(np.int64)


def backfill_rows(lists: NDArray[np.integer], fallbacks: NDArray[np.integer], k: int) -> Indices:
    """[n, k]: each list, followed by the items of `fallbacks` ([n, m], or [m] for all rows) that it lacks."""
    filled = np.full((len(lists), k), -1)
    filled[:, : lists.shape[1]] = lists[:, :k]
    lengths = (filled >= 0).sum(1)
    for column in np.broadcast_to(fallbacks, (len(lists), fallbacks.shape[-1])).T:
        rows = np.flatnonzero((lengths < k) & (column >= 0))
        rows = rows[(filled[rows] != column[rows, None]).all(1)]
        filled[rows, lengths[rows]] = column[rows]
        lengths[rows] += 1
    return filled


@compile_loop
def _count_pairs(
    clicks: Indices,
    session_ids: NDArray,
    weights: NDArray,
    include_self: bool,
    items: NDArray,
    counts: NDArray,
    totals: NDArray,
) -> None:
    """Processes one item at a time, so memory is O(clicks + items) and independent of the number of pairs."""
    (item_count, k), radius = items.shape, len(weights) // 2
    # A counting sort of the clicks by item, latest first. Unlike a linked list, it lets cache misses overlap.
    item_offsets, order = np.zeros(item_count + 1, np.int64), np.zeros(len(clicks), np.int64)
    for click in range(len(clicks)):
        item_offsets[clicks[click]] += 1
    for item in range(item_count):
        item_offsets[item + 1] += item_offsets[item]
    for click in range(len(clicks)):
        item_offsets[clicks[click]] -= 1
        order[item_offsets[clicks[click]]] = click
    sums, touched_items = np.zeros(item_count, np.float64), np.zeros(item_count, np.int64)
    for item in range(item_count):
        touched_count, total = 0, 0.0
        while touched_count < k and items[item, touched_count] >= 0:
            neighbor = items[item, touched_count]
            touched_items[touched_count], sums[neighbor] = neighbor, counts[item, touched_count]
            touched_count += 1
        for entry in range(item_offsets[item], item_offsets[item + 1]):
            click = order[entry]
            for other in range(max(0, click - radius), min(len(clicks), click + radius + 1)):
                neighbor, weight = clicks[other], weights[other - click + radius]
                if weight > 0 and session_ids[other] == session_ids[click] and (include_self or neighbor != item):
                    if sums[neighbor] == 0:
                        touched_items[touched_count] = neighbor
                        touched_count += 1
                    sums[neighbor] += weight
                    total += weight
        totals[item] += total
        for n in range(touched_count):  # insertion sort into the top k
            neighbor, count, index = touched_items[n], np.float32(sums[touched_items[n]]), min(n, k)
            sums[neighbor] = 0
            while index and (
                count > counts[item, index - 1]
                or (count == counts[item, index - 1] and neighbor > items[item, index - 1])
            ):
                if index < k:
                    items[item, index], counts[item, index] = items[item, index - 1], counts[item, index - 1]
                index -= 1
            if index < k:
                items[item, index], counts[item, index] = neighbor, count
