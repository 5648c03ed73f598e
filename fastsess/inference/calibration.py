"""A linear correction of the scores, whose weights are fitted on held-out sessions.

Embeddings overfit their training sessions. Training therefore underweights repeats and co-occurrence counts for new
sessions, and it has no signal for an item's trend. All of this runs on the host, whatever the network's device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsess import ops
from fastsess.batching.batch import to_device
from fastsess.batching.host import SessionGraphs
from fastsess.data.click_counts import FREQUENCY_COUNT, ClickCounts, Floats
from fastsess.data.ids import Indices
from fastsess.inference.dense import compute_dot_product
from fastsess.inference.host_query import HostQuery
from fastsess.nn.next_item import CALIBRATION_TERMS, Query
from fastsess.utils.jit import compile_loop

# The weights are ordered: item terms, count terms, node terms. The last two groups are the pair terms.
ITEM_TERMS = 2
PAIR_TERMS = CALIBRATION_TERMS - ITEM_TERMS
_REPEAT_TERM = FREQUENCY_COUNT + 1  # the network's repeat score, which also counts once without a weight


class CalibrationFeatures(NamedTuple):
    """The terms of B prefixes at the P (prefix, item) entries where any is nonzero. A prefix's nodes come first."""

    graphs: SessionGraphs
    x: Floats  # [B, D] session vectors
    offsets: Indices  # [B + 1]
    items: Indices  # [P]
    terms: Floats  # [P, PAIR_TERMS]

    def compute_values(self, weights: Floats) -> Floats:
        """[P]: each entry's score offset under `weights` [CALIBRATION_TERMS]."""
        return _sum_terms(self.terms, weights)

    def compute_count_values(self, values: Floats, weights: Floats) -> Floats:
        """[P]: the part of `values` that co-occurrence explains. That is all of it, except at a prefix's own items."""
        count_terms = self.terms[:, :FREQUENCY_COUNT] * weights[ITEM_TERMS : ITEM_TERMS + FREQUENCY_COUNT]
        return np.where(self.terms[:, FREQUENCY_COUNT] > 0, count_terms.sum(1), values)

    def replace_pairs(self, query: Query, values: Floats) -> Query:
        """Return `query` with the offsets `values` [P] in place of its repeat scores."""
        arrays = self.offsets, self.items, values
        return query._replace(pairs=ops.Pairs(*(to_device(array, query.x.device) for array in arrays)))


def split_query(query: Query | HostQuery, graphs: SessionGraphs) -> tuple[Floats, Floats]:
    """Return the session vectors [B, D] and the repeat logits [N] of a network's query for `graphs`."""
    if isinstance(query, HostQuery):
        x, logits = query.x, query.pair_values if len(query.pair_values) else None
    else:
        x, logits = to_host(query.x), None if query.pairs is None else to_host(query.pairs.values)
    return x, np.zeros(len(graphs.node_item), np.float32) if logits is None else logits


def compute_features(
    counts: ClickCounts, vectors: Floats, graphs: SessionGraphs, x: Floats, repeat_logits: Floats
) -> CalibrationFeatures:
    """`vectors` [items, D] are the network's candidates; `x` and `repeat_logits` are as from `split_query`."""
    offsets, items, node_entry, frequencies = counts.compute_features(
        graphs.node_offsets, graphs.node_item, graphs.node_age
    )
    nodes = graphs.node_session, graphs.node_item, graphs.node_age, graphs.node_count, node_entry, repeat_logits
    terms = _compute_terms(frequencies, vectors, x, graphs.click_offsets, *nodes)
    return CalibrationFeatures(graphs, x, offsets, items, terms)


def compute_item_terms(counts: ClickCounts) -> Floats:
    """[items, ITEM_TERMS]"""
    return np.stack([np.log1p(counts.clicks, dtype=np.float32), counts.compute_trend()], 1)


def compute_item_offset(item_terms: Floats, weights: Floats) -> Floats:
    """[items]: the part of the calibration that depends on the item alone."""
    return (item_terms * weights[:ITEM_TERMS]).sum(1)


def find_entries(offsets: Indices, entry_items: Indices, items: Indices) -> Indices:
    """Return the entry of each row's `items` [rows, k], or -1. A row's entries list an item at most once."""
    row_keys = np.arange(len(items)) << 32
    keys = row_keys.repeat(np.diff(offsets)) + entry_items
    order, item_keys = np.argsort(keys), row_keys[:, None] + items
    entries = order.take(np.searchsorted(keys[order], item_keys), mode="clip")
    return np.where(keys[entries] == item_keys, entries, -1)


def gather_entries(values: Floats, entries: Indices) -> Floats:
    """Return the rows of `values` [P, ...] at `entries` from `find_entries`, and zeros where there is no entry."""
    gathered = values.take(entries, 0)
    gathered[entries < 0] = 0
    return gathered


def to_host(tensor: Tensor) -> Floats:
    """A contiguous float32 array, which shares the memory of such a tensor on the CPU."""
    return np.ascontiguousarray(tensor.detach().to("cpu", torch.float32).numpy())


@compile_loop
def _compute_terms(
    frequencies: Floats,
    vectors: Floats,
    x: Floats,
    click_offsets: Indices,
    node_session: Indices,
    node_item: Indices,
    node_age: Indices,
    node_count: Indices,
    node_entry: Indices,
    repeat_logits: Floats,
) -> Floats:
    terms = np.zeros((len(frequencies), PAIR_TERMS), np.float32)
    for entry in range(len(terms)):
        for column in range(FREQUENCY_COUNT):
            terms[entry, column] = np.log(np.float32(1 + 100 * frequencies[entry, column]))
    for node in range(len(node_item)):
        prefix, node_terms = node_session[node], terms[node_entry[node], FREQUENCY_COUNT:]
        node_terms[0], node_terms[1] = 1, repeat_logits[node]
        node_terms[2] = compute_dot_product(x, prefix, vectors, node_item[node]) / 6
        node_terms[3], node_terms[4] = np.log(1.0 + node_age[node]), node_age[node] == 0
        node_terms[5] = np.log(float(node_count[node]))
        node_terms[6] = np.log(float(click_offsets[prefix + 1] - click_offsets[prefix]))
    return terms


@compile_loop
def _sum_terms(terms: Floats, weights: Floats) -> Floats:
    """Unlike a BLAS product, this rounds an entry in the same way in every batch."""
    values = np.zeros(len(terms), np.float32)
    for entry in range(len(terms)):
        value = terms[entry, _REPEAT_TERM]
        for column in range(PAIR_TERMS):
            value += terms[entry, column] * weights[ITEM_TERMS + column]
        values[entry] = value
    return values
