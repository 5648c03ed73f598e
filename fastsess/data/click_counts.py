"""Count statistics of the training clicks, and the features that they give to a prefix's candidate items."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastsess.data.cooccurrence import (
    NEXT,
    WIDE,
    CooccurrenceTable,
    PairCounter,
    build_cooccurrence_table,
    count_pairs_on_host,
)
from fastsess.data.ids import Indices
from fastsess.data.session_history import SessionHistory
from fastsess.utils.hash_table import EMPTY, SLOTS_PER_KEY, clear_slots, find_slot
from fastsess.utils.jit import compile_loop

SUCCESSOR_TOP_K = 20
COOCCURRENCE_TOP_K = 32
# Additive smoothing: added to a frequency's denominator, which shrinks the frequencies of rarely clicked items.
SUCCESSOR_SMOOTHING = 2
COOCCURRENCE_SMOOTHING = 5
RECENT_FRACTION = 0.1  # a click's weight in `recent` decays by a factor e over this fraction of all clicks
AGE_DECAY = 0.75  # a node's recency weight is AGE_DECAY ** age, normalized over its prefix
FREQUENCY_COUNT = 3
_STORED_TABLE_NAMES = ("successors", "companions")

Floats = NDArray[np.float32]


class CountFeatures(NamedTuple):
    """For B prefixes with N nodes, P entries: each prefix's nodes in order, then their other neighbors, once each.

    The columns of `frequencies` are the item's frequency as a successor of the last click, and its co-occurrence
    frequency averaged over the prefix's nodes, first with recency weights and then uniformly.
    """

    offsets: Indices  # [B + 1]
    items: Indices  # [P]
    node_entry: Indices  # [N] the entry of each node's item
    frequencies: Floats  # [P, FREQUENCY_COUNT]


class ClickCounts(NamedTuple):
    clicks: Indices  # [items]
    recent: Floats  # [items] clicks, each decayed by the number of later clicks
    successors: CooccurrenceTable  # the next click
    cooccurrences: CooccurrenceTable  # other items within ten clicks, weighted by distance ** -0.5
    history: SessionHistory | None = None  # only for a model with a ranker

    @classmethod
    def from_sessions(
        cls,
        clicks: Indices,
        offsets: Indices,
        item_count: int,
        previous: "ClickCounts | None" = None,
        count_pairs: PairCounter = count_pairs_on_host,
        keep_history: bool = False,
    ) -> Self:
        """Count the sessions in `offsets`, which are sorted oldest first and follow those counted in `previous`."""
        clicks = clicks[: offsets[-1]]
        counts, recent = _count_clicks(clicks, item_count, previous), np.zeros(item_count)
        if previous is not None:
            recent[: len(previous.clicks)] = previous.recent
        decay_weights = np.exp(np.arange(-len(clicks), 0) / (RECENT_FRACTION * counts.sum()))
        recent = recent * decay_weights[0] + np.bincount(clicks, decay_weights, item_count)
        successors = build_cooccurrence_table(
            clicks, offsets, item_count, SUCCESSOR_TOP_K, NEXT, previous and previous.successors, count_pairs
        )
        cooccurrences = build_cooccurrence_table(
            clicks, offsets, item_count, COOCCURRENCE_TOP_K, WIDE, previous and previous.cooccurrences, count_pairs
        )
        history = SessionHistory.from_sessions(clicks, offsets, previous and previous.history) if keep_history else None
        return cls(counts, recent.astype(np.float32), successors, cooccurrences, history)

    @classmethod
    def from_totals(cls, clicks: Indices, item_count: int, previous: "ClickCounts | None" = None) -> Self:
        """Only the field `clicks` of `from_sessions`. The other arrays have no rows."""
        table = CooccurrenceTable(np.zeros((0, 0), np.int32), np.zeros((0, 0), np.float32), np.zeros(0, np.float32))
        return cls(_count_clicks(clicks, item_count, previous), np.zeros(0, np.float32), table, table)

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray]) -> Self:
        successors, cooccurrences = (
            CooccurrenceTable(*(arrays[f"{name}.{field}"] for field in CooccurrenceTable._fields))
            for name in _STORED_TABLE_NAMES
        )
        history = None
        if "history.clicks" in arrays:
            history = SessionHistory(arrays["history.clicks"], arrays["history.offsets"])
        return cls(arrays["clicks"], arrays["recent"], successors, cooccurrences, history)

    def to_arrays(self) -> dict[str, NDArray]:
        """The arrays under their keys in a saved model."""
        tables = {
            f"{name}.{field}": array
            for name, table in zip(_STORED_TABLE_NAMES, (self.successors, self.cooccurrences), strict=True)
            for field, array in table._asdict().items()
        }
        if self.history is not None:
            tables |= {f"history.{field}": array for field, array in self.history._asdict().items()}
        return {"clicks": self.clicks, "recent": self.recent, **tables}

    def compute_trend(self) -> Floats:
        """[items]: the log ratio of `recent` to its expected value if the item's clicks came at a constant rate."""
        expected = self.clicks * (self.recent.sum() / self.clicks.sum())
        return np.log((self.recent + 0.3) / (expected + 0.3)).astype(np.float32)

    def compute_features(self, node_offsets: Indices, node_item: Indices, node_age: Indices) -> CountFeatures:
        """A node whose item index is beyond the tables is a cold item, and has no neighbors."""
        arrays = _compute_features(node_offsets, node_item, node_age, *self.successors, *self.cooccurrences)
        return CountFeatures(*arrays)


def _count_clicks(clicks: Indices, item_count: int, previous: ClickCounts | None) -> Indices:
    counts = np.bincount(clicks, minlength=item_count)
    if previous is not None:
        counts[: len(previous.clicks)] += previous.clicks
    return counts


@compile_loop
def _compute_features(
    node_offsets: Indices,
    node_item: Indices,
    node_age: Indices,
    successors: NDArray,
    successor_counts: Floats,
    successor_totals: Floats,
    neighbors: NDArray,
    neighbor_counts: Floats,
    neighbor_totals: Floats,
) -> tuple[NDArray, ...]:
    prefix_count, item_count = len(node_offsets) - 1, len(successors)
    capacity = len(node_item) * (1 + neighbors.shape[1]) + prefix_count * successors.shape[1]
    offsets, node_entry = np.zeros(prefix_count + 1, np.int64), np.zeros(len(node_item), np.int64)
    items, frequencies = np.zeros(capacity, np.int64), np.zeros((capacity, FREQUENCY_COUNT), np.float32)
    max_node_count, size = 0, 0
    for b in range(prefix_count):
        max_node_count = max(max_node_count, node_offsets[b + 1] - node_offsets[b])
    slots = np.zeros(SLOTS_PER_KEY * (max_node_count * (1 + neighbors.shape[1]) + successors.shape[1]), np.int32)
    for b in range(prefix_count):
        start, stop, recency_sum = node_offsets[b], node_offsets[b + 1], 0.0
        mask = clear_slots(slots, (stop - start) * (1 + neighbors.shape[1]) + successors.shape[1])
        for node in range(start, stop):
            slots[find_slot(slots, mask, items, node_item[node])] = size
            node_entry[node], items[size] = size, node_item[node]
            size += 1
            recency_sum += AGE_DECAY ** float(node_age[node])
        for node in range(start, stop):
            item, recency = node_item[node], AGE_DECAY ** float(node_age[node]) / recency_sum
            if item >= item_count:
                continue
            # Negative columns index the successors, which apply to the last click only.
            for column in range(-successors.shape[1] if node_age[node] == 0 else 0, neighbors.shape[1]):
                neighbor = successors[item, column] if column < 0 else neighbors[item, column]
                if neighbor < 0:
                    continue
                slot = find_slot(slots, mask, items, np.int64(neighbor))
                if slots[slot] == EMPTY:
                    slots[slot], items[size] = size, neighbor
                    size += 1
                entry = slots[slot]
                if column < 0:
                    frequency = successor_counts[item, column] / (successor_totals[item] + SUCCESSOR_SMOOTHING)
                    frequencies[entry, 0] = frequency
                else:
                    frequency = neighbor_counts[item, column] / (neighbor_totals[item] + COOCCURRENCE_SMOOTHING)
                    frequencies[entry, 1] += frequency * recency
                    frequencies[entry, 2] += frequency / (stop - start)
        offsets[b + 1] = size
    return offsets, items[:size], node_entry, frequencies[:size]
