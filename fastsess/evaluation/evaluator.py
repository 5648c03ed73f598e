"""A model's metrics on test sessions: overall, on slices of the targets, and against the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError
from fastsess.evaluation.baselines import rank_baselines
from fastsess.evaluation.metrics import compute_gains, compute_ranking_metrics, compute_target_ranks, list_metrics
from fastsess.evaluation.uncertainty import compute_interval, find_session_indices
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.item_filter import ItemFilter
from fastsess.inference.ranking import find_top_items

Metrics = dict[str, float]


@dataclass(frozen=True)
class Report:
    """The result of `Recommender.report`. Metrics are fractions, under keys such as "hr@20".

    Attributes:
        metrics: The model's metrics, with the counts of examples and of unknown items.
        baselines: The metrics of "popularity", "transitions" and "recency", under the same filter.
        slices: The model's metrics by target: "head", "middle", "tail", "cold", "repeat", "new" and "unknown".
            An empty slice is omitted.
        intervals: The 95% confidence interval (low, high) of each HR, MRR and NDCG in `metrics`, over test sessions.
    """

    metrics: Metrics
    baselines: dict[str, Metrics]
    slices: dict[str, Metrics]
    intervals: dict[str, tuple[float, float]]


def find_repeated_targets(examples: Prefixes) -> NDArray[np.bool_]:
    """A known target is the click at `ends`; it is a repeat if the item's previous click lies in the prefix."""
    previous_clicks = np.append(examples.find_previous_clicks(), -1)
    return (examples.targets >= 0) & (previous_clicks[examples.ends] >= examples.starts)


class Evaluation:
    """Every example counts, and is ranked against all items that the filter allows.

    An unknown or filtered target is a miss. Unknown clicks are skipped, and a prefix with no known click gets popular
    items.
    """

    def __init__(self, model: FittedModel, sessions: Sessions, cutoffs: Sequence[int], item_filter: ItemFilter) -> None:
        if not sessions.n_examples:
            raise InputError("no test session has two clicks, so there is nothing to predict")
        self.catalogue, self.cutoffs, self.item_filter = model.catalogue, cutoffs, item_filter
        self.sessions, self.candidate_count = sessions, item_filter.candidate_count
        self.examples = model.build_prefixes(sessions, *sessions.get_example_ranges())
        self.top_items = find_top_items(model, self.examples, max(cutoffs), item_filter)[0]
        self.targets = np.where(self.examples.targets < self.candidate_count, self.examples.targets, -1)
        self.ranks = compute_target_ranks(self.top_items, self.targets)
        self.is_empty = self.examples.ends == self.examples.starts

    def compute_metrics(self) -> Metrics:
        counts = {
            "unknown_targets": int((self.targets < 0).sum()),
            "unknown_clicks": self.examples.skipped_clicks,
            "fallback_examples": int(self.is_empty.sum()),
        }
        exclude_seen, allowed = self.item_filter.exclude_seen, self.item_filter.allowed
        if exclude_seen or allowed is not None:
            is_filtered = self._find_repeats() & exclude_seen
            if allowed is not None:
                is_filtered |= (self.targets >= 0) & ~allowed[self.targets]
            counts["filtered_targets"] = int(is_filtered.sum())
        return self._score_rankings(self.top_items) | counts

    def build_report(self) -> Report:
        baselines = rank_baselines(self.catalogue, self.examples, self.top_items.shape[1], self.item_filter)
        baseline_metrics = {name: self._score_rankings(top_items) for name, top_items in baselines.items()}
        masks = self._build_slice_masks()
        slices = {name: self.compute_subset_metrics(mask) for name, mask in masks.items() if mask.any()}
        session_indices = find_session_indices(self.sessions)
        intervals = {
            metric: compute_interval(compute_gains(self.ranks, metric), session_indices)
            for metric in list_metrics(self.cutoffs)
        }
        return Report(self.compute_metrics(), baseline_metrics, slices, intervals)

    def compute_subset_metrics(self, rows: NDArray[np.bool_] | Indices) -> Metrics:
        """Return the model's metrics on the examples `rows`."""
        return self._score_rankings(self.top_items, rows)

    def _score_rankings(self, top_items: Indices, rows: NDArray[np.bool_] | Indices | slice = slice(None)) -> Metrics:
        top_items = top_items[rows]
        histograms = {k: np.bincount(top_items[:, :k].ravel() + 1, minlength=1)[1:] for k in self.cutoffs}
        coverage = {f"coverage@{k}": int(np.count_nonzero(h)) / self.candidate_count for k, h in histograms.items()}
        ranks = compute_target_ranks(top_items, self.targets[rows])
        return compute_ranking_metrics(ranks, self.cutoffs) | coverage | {"examples": len(top_items)}

    def _find_repeats(self) -> NDArray[np.bool_]:
        return (self.targets >= 0) & find_repeated_targets(self.examples)

    def _build_slice_masks(self) -> dict[str, NDArray[np.bool_]]:
        """Head, middle and tail items each hold a third of the training clicks."""
        catalogue = self.catalogue
        known, sorted_counts = self.targets >= 0, catalogue.clicks[catalogue.by_popularity]
        tertile = np.full(self.candidate_count, 3)
        tertile[catalogue.by_popularity] = 3 * (sorted_counts.cumsum() - sorted_counts) // sorted_counts.sum()
        repeat = self._find_repeats()
        names = "head", "middle", "tail", "cold"
        groups = {name: known & (tertile[self.targets] == index) for index, name in enumerate(names)}
        return groups | {"repeat": repeat, "new": known & ~repeat, "unknown": ~known}
