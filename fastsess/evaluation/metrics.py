"""HR, MRR and NDCG from the ranks of the targets."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices

CUTOFFS = (5, 10, 20)
_GAIN_FUNCTIONS: dict[str, Callable[[NDArray[np.float64]], NDArray[np.float64]]] = {
    "hr": np.ones_like,
    "mrr": np.reciprocal,
    "ndcg": lambda ranks: 1 / np.log2(1 + ranks),
}


def compute_target_ranks(top_items: Indices, targets: Indices) -> Indices:
    """Return each target's 1-based rank [n] in its row of `top_items` [n, k]; 0 if it is absent or unknown."""
    is_target = (top_items == targets[:, None]) & (targets[:, None] >= 0)
    return (is_target * np.arange(1, top_items.shape[1] + 1, dtype=np.int32)).max(1, initial=0).astype(np.int64)


def list_metrics(cutoffs: Sequence[int] = CUTOFFS) -> list[str]:
    return [f"{name}@{k}" for name in _GAIN_FUNCTIONS for k in cutoffs]


def compute_gains(ranks: Indices, metric: str) -> NDArray[np.float64]:
    """Return each example's value of a metric such as "mrr@20", in the shape of `ranks`."""
    name, _, cutoff = metric.partition("@")
    hit_count = min(int(cutoff), int(ranks.max(initial=0)))
    gain_by_rank = np.pad(_GAIN_FUNCTIONS[name](np.arange(1.0, hit_count + 1)), 1)
    return gain_by_rank.take(ranks, mode="clip")


def compute_ranking_metrics(ranks: Indices, cutoffs: Sequence[int] = CUTOFFS) -> dict[str, float]:
    """Return fractions, which are all 0 if `ranks` is empty."""
    hit_ranks, count = ranks[ranks > 0], max(1, len(ranks))
    return {metric: float(compute_gains(hit_ranks, metric).sum() / count) for metric in list_metrics(cutoffs)}
