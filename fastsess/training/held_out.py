"""A network's queries for held-out examples, and their top items under a linear calibration."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fastsess.batching.batch import Batch, to_device
from fastsess.batching.host import build_session_graphs, compute_log_gaps
from fastsess.batching.scoring import iter_click_ranges
from fastsess.data.click_counts import ClickCounts, Floats
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.inference import calibration
from fastsess.inference.item_index import ItemIndex
from fastsess.nn.next_item import NextItemModel, Query


class HeldOutBatch(NamedTuple):
    query: Query
    features: calibration.CalibrationFeatures
    targets: Indices  # [B]


class Shortlists(NamedTuple):
    """The top k items of the n examples of a batch whose target is among them."""

    items: Indices  # [n, k]
    scores: Floats  # [n, k]
    entries: Indices  # [n, k] in the batch's features, or -1
    target_indices: Indices  # [n] from 0 to k - 1

    @classmethod
    def select_hits(cls, items: Indices, scores: Floats, entries: Indices, targets: Indices) -> Self:
        rows, target_indices = np.nonzero(items == targets[:, None])
        return cls(items[rows], scores[rows], entries[rows], target_indices)


class HeldOutScorer:
    """`counts` must exclude the examples that it scores."""

    def __init__(self, network: NextItemModel, counts: ClickCounts, max_clicks: int) -> None:
        self.network, self.counts, self.max_clicks = network, counts, max_clicks
        self.vectors, self.item_terms = network.encoder.get_item_vectors(), calibration.compute_item_terms(counts)
        self.host_vectors, self.device = calibration.to_host(self.vectors.candidates), self.vectors.candidates.device

    def iter_batches(self, examples: Prefixes) -> Iterator[HeldOutBatch]:
        for rows, starts, ends in iter_click_ranges(examples, self.max_clicks, self.device):
            graphs = build_session_graphs(examples.clicks, starts, ends)
            gaps = None if examples.times is None else compute_log_gaps(examples.times, ends, graphs)
            query = self.network.build_query(Batch.from_graphs(graphs, gaps, self.device), self.vectors)
            arrays = calibration.split_query(query, graphs)
            features = calibration.compute_features(self.counts, self.host_vectors, graphs, *arrays)
            yield HeldOutBatch(query, features, examples.targets[rows])

    def build_index(self, weights: Floats) -> ItemIndex:
        item_offset = calibration.compute_item_offset(self.item_terms, weights)
        return ItemIndex(self.vectors.candidates, to_device(item_offset, self.device))


def find_shortlists(index: ItemIndex, batch: HeldOutBatch, values: Floats, k: int) -> Shortlists:
    """`values` [P] are the offsets of the batch's entries."""
    (query, features, targets), item_count = batch, len(index.vectors)
    items, scores = index.search(features.replace_pairs(query, values), min(k, item_count), item_count, None)
    entries = calibration.find_entries(features.offsets, features.items, items)
    return Shortlists.select_hits(items, scores, entries, targets)


def select_rankable(examples: Prefixes, counts: ClickCounts | None) -> Prefixes:
    """Drop the examples with no known click or an unknown target. Items that `counts` lacks are untrained."""
    if counts is not None:
        examples = examples.restrict_to_items(counts.clicks > 0)
    return examples.take((examples.targets >= 0) & (examples.ends > examples.starts))
