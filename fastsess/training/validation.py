"""Evaluates a network on held-out sessions, and calibrates its scores on them."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsess import ops
from fastsess.batching.batch import to_device
from fastsess.batching.scoring import iter_batches
from fastsess.data.click_counts import ClickCounts
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.evaluation.metrics import compute_ranking_metrics
from fastsess.inference.calibration import to_host
from fastsess.nn.next_item import NextItemModel
from fastsess.training.calibration_fit import fit_weights
from fastsess.training.held_out import HeldOutScorer, select_rankable

MAX_EXAMPLES = 10_000


class Validation(NamedTuple):
    score: float  # the early stopping criterion
    metrics: dict[str, float]
    calibration: Tensor  # the weights under which they were measured


@torch.no_grad()
def validate(network: NextItemModel, examples: Prefixes, max_clicks: int, counts: ClickCounts | None) -> Validation:
    """With `counts`, which must exclude these examples, the metrics are those of newly calibrated scores.

    Items that the counts lack are untrained. They are then skipped as clicks and missed as targets.
    """
    examples = examples.take(slice(None, None, -(-len(examples) // MAX_EXAMPLES)))
    ranks, weights = np.zeros(len(examples), np.int64), network.calibration
    if len(rankable := select_rankable(examples, counts)):
        ranks[: len(rankable)], weights = _compute_ranks(network, rankable, max_clicks, counts)
    metrics = compute_ranking_metrics(ranks)
    # NDCG with no cut-off still varies when few or all examples are hits.
    return Validation(
        metrics["ndcg@20"] + float((1 / np.log2(1 + ranks[: len(rankable)])).sum()) / len(ranks), metrics, weights
    )


def _compute_ranks(
    network: NextItemModel, examples: Prefixes, max_clicks: int, counts: ClickCounts | None
) -> tuple[Indices, Tensor]:
    weights, item_offset = network.calibration, None
    if counts is None:
        vectors = network.encoder.get_item_vectors()
        batches = iter_batches(examples, max_clicks, weights.device)
        queries = [(network.build_query(batch, vectors), examples.targets[rows]) for rows, batch in batches]
    else:
        scorer = HeldOutScorer(network, counts, max_clicks)
        vectors, held_out = scorer.vectors, list(scorer.iter_batches(examples))
        weights = fit_weights(weights, scorer, held_out)
        host_weights = to_host(weights)
        item_offset = scorer.build_index(host_weights).item_offset
        queries = [
            (features.replace_pairs(query, features.compute_values(host_weights)), targets)
            for query, features, targets in held_out
        ]
    rank_targets = functools.partial(ops.rank, items=vectors.candidates, item_offset=item_offset)
    ranks = [
        rank_targets(x, targets=to_device(targets, x.device), pairs=pairs, attention=attention)
        for (x, pairs, attention), targets in queries
    ]
    return torch.cat(ranks).cpu().numpy(), weights
