"""Fits the weights of `inference.calibration` on held-out sessions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastsess.batching.batch import to_device
from fastsess.inference.calibration import gather_entries, to_host
from fastsess.nn.next_item import CALIBRATION_TERMS
from fastsess.training.held_out import HeldOutBatch, HeldOutScorer, find_shortlists

SHORTLIST = 30  # the fit ranks each example's top items only; lower ranks barely affect the metrics
ROUNDS = 2  # the second round includes the items that the first moves into the shortlists
SHRINKAGE_PSEUDO_COUNT = 200
RIDGE = 0.3
NEWTON_STEPS = 6
STEP_DIVISORS = (1, 4, 16, 64)  # of the backtracking line search
MIN_SCORE_COEFFICIENT = 0.25  # of the network's score, relative to the corrections


def fit_weights(start: Tensor, scorer: HeldOutScorer, batches: Sequence[HeldOutBatch]) -> Tensor:
    """Fit the weights by softmax regression over each example's top `SHORTLIST` items.

    Return shape [CALIBRATION_TERMS], interpolated from `start` by n / (n + SHRINKAGE_PSEUDO_COUNT), where n counts the
    targets among those items.
    """
    weights = start
    for _ in range(ROUNDS):
        host_weights, parts = to_host(weights), []
        index = scorer.build_index(host_weights)
        for batch in batches:
            values = batch.features.compute_values(host_weights)
            items, scores, entries, indices = find_shortlists(index, batch, values, SHORTLIST)
            columns = scores[..., None], scorer.item_terms[items], gather_entries(batch.features.terms, entries)
            parts.append((np.concatenate(columns, 2), indices))
        terms, target_indices = (to_device(np.concatenate(part), start.device) for part in zip(*parts, strict=True))
        score_coefficient, changes = fit_softmax_regression(terms, target_indices).split([1, CALIBRATION_TERMS])
        weights = weights + changes / score_coefficient.clamp_min(MIN_SCORE_COEFFICIENT)
    return start.lerp(weights, len(terms) / (len(terms) + SHRINKAGE_PSEUDO_COUNT))


def fit_softmax_regression(terms: Tensor, target_indices: Tensor) -> Tensor:
    """Weights [F] for `terms` [n, k, F], by Newton's method. The prior is 1 for the first term and 0 for the rest."""
    # Subtracting the target's terms leaves the loss unchanged, and avoids cancellation in the float32 sums.
    terms = terms - terms[torch.arange(len(terms), device=terms.device), target_indices].unsqueeze(1)
    identity = torch.eye(terms.shape[2], dtype=terms.dtype, device=terms.device)
    weights = prior = identity[0]

    def compute_loss(weights: Tensor) -> Tensor:
        return (terms @ weights).logsumexp(1).sum() + RIDGE / 2 * (weights - prior).square().sum()

    loss = compute_loss(weights)
    for _ in range(NEWTON_STEPS):
        weighted = (terms @ weights).softmax(1).unsqueeze(2) * terms
        means = weighted.sum(1)
        hessian = weighted.flatten(0, 1).T @ terms.flatten(0, 1) - means.T @ means + RIDGE * identity
        step = torch.linalg.solve_ex(hessian, means.sum(0) + RIDGE * (weights - prior))[0]
        # Select the longest step that reduces the loss, without reading a value back from the device.
        previous_weights, previous_loss = weights, loss
        for divisor in reversed(STEP_DIVISORS):
            trial_weights = previous_weights - step / divisor
            trial_loss = compute_loss(trial_weights)
            improved = trial_loss < previous_loss
            weights, loss = trial_weights.where(improved, weights), trial_loss.where(improved, loss)
    return weights
