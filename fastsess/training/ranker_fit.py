"""Fits the weights of `inference.ranker` on held-out sessions, with a softmax over each example's top items."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsess.data.click_counts import ClickCounts, Floats
from fastsess.data.prefixes import Prefixes
from fastsess.inference.calibration import gather_entries, to_host
from fastsess.inference.ranker import map_chunks
from fastsess.inference.ranker_features import FEATURE_COUNT, SCORE, RankerFeatureExtractor
from fastsess.nn.next_item import NextItemModel
from fastsess.ops.adam import AdamTensors, step_adam
from fastsess.training.held_out import HeldOutBatch, HeldOutScorer, Shortlists, find_shortlists, select_rankable

MAX_EXAMPLES = 40_000
MIN_EXAMPLES = 2_000  # with 1,000, overfitting cancels the gain
SHRINKAGE_PSEUDO_COUNT = 1_000
SHORTLIST = 48
# Searching the catalog is the slowest part. It is needed only to learn how entries compare with the other items.
BATCHES_PER_SEARCH = 4
PADDING_SCORE = -1e4  # finite, for the gradient of the temperature
EPOCHS, BATCH_SIZE, WARM_UP_STEPS = 5, 128, 10
LEARNING_RATE, WEIGHT_DECAY = 0.02, 0.1
RECIPROCAL_RANK_WEIGHT, RANK_SHARPNESS = 4, 2
MIN_DEVIATION = 0.1  # of a feature, so that a nearly constant one gets no large weight


class RankerExamples(NamedTuple):
    """The shortlists of the n examples whose target is in theirs, on the CPU."""

    features: Tensor  # [n, k, FEATURE_COUNT] float16
    is_entry: Tensor  # [n, k] the other items have no features and get no residual
    scores: Tensor  # [n, k] after the calibration
    target_indices: Tensor  # [n]


@torch.no_grad()
def fit_ranker(
    network: NextItemModel, examples: Prefixes, max_clicks: int, counts: ClickCounts, calibration: Tensor, seed: int
) -> Tensor:
    """Return new weights for `network.ranker`, as a residual to `calibration`. `counts` must exclude `examples`."""
    assert network.ranker is not None
    examples = select_rankable(examples, counts)
    if len(examples) < MIN_EXAMPLES:
        return network.ranker
    if len(examples) > MAX_EXAMPLES:
        examples = examples.take(np.arange(MAX_EXAMPLES) * len(examples) // MAX_EXAMPLES)
    scorer = HeldOutScorer(network, counts, max_clicks)
    ranker_examples = collect_examples(scorer, examples, to_host(calibration))
    return fit_perceptron(network.ranker.cpu(), ranker_examples, seed).to(network.ranker.device)


def collect_examples(scorer: HeldOutScorer, examples: Prefixes, calibration: Floats) -> RankerExamples:
    index, parts, size = scorer.build_index(calibration), [], 0
    extractor = RankerFeatureExtractor(scorer.counts, scorer.host_vectors, to_host(index.item_offset))
    # Only the rows that are written take memory.
    features = torch.empty(len(examples), min(SHORTLIST, len(index.vectors)), FEATURE_COUNT, dtype=torch.float16)
    for batch_index, batch in enumerate(scorer.iter_batches(examples)):
        values = batch.features.compute_values(calibration)
        compute_chunk = functools.partial(extractor.compute_features, batch.features, values)
        entry_features = map_chunks(compute_chunk, len(batch.targets))
        # The features lack target attention, and a GPU searches quickly.
        if batch_index % BATCHES_PER_SEARCH == 0 or batch.query.attention is not None or not index.vectors.is_cpu:
            _, scores, entries, target_indices = find_shortlists(index, batch, values, SHORTLIST)
        else:
            _, scores, entries, target_indices = find_top_entries(batch, entry_features[:, SCORE], features.shape[1])
        features[size : size + len(entries)] = torch.from_numpy(gather_entries(entry_features, entries))
        parts.append((entries >= 0, scores, target_indices))
        size += len(entries)
    return RankerExamples(features[:size], *(torch.from_numpy(np.concatenate(p)) for p in zip(*parts, strict=True)))


def find_top_entries(batch: HeldOutBatch, entry_scores: Floats, k: int) -> Shortlists:
    """`find_shortlists` among the entries alone, whose scores are `entry_scores` [P]. Short rows are padded."""
    offsets, entry_items = batch.features.offsets, batch.features.items
    entries = offsets[:-1, None] + np.arange(max(k, np.diff(offsets).max()))
    entries[entries >= offsets[1:, None]] = -1
    scores, columns = torch.from_numpy(np.append(entry_scores, np.float32(PADDING_SCORE))[entries]).topk(k)
    entries = np.take_along_axis(entries, columns.numpy(), 1)
    return Shortlists.select_hits(np.append(entry_items, -1)[entries], scores.numpy(), entries, batch.targets)


def fit_perceptron(start: Tensor, examples: RankerExamples, seed: int) -> Tensor:
    """Train from `start`, which is zero for a new ranker. Shrink toward it by n / (n + SHRINKAGE_PSEUDO_COUNT)."""
    count, generator = len(examples.scores), torch.Generator().manual_seed(seed)
    if count < BATCH_SIZE:
        return start
    rows = slice(None, None, math.ceil(count / 2000))
    sample = examples.features[rows][examples.is_entry[rows]].float()
    mean, deviation = sample.mean(0), sample.std(0).clamp_min(MIN_DEVIATION)
    # Training sees standardized features, and the stored weights take raw ones: raw = to_raw @ standardized.
    to_raw = torch.eye(len(start), dtype=torch.float64)
    to_raw.diagonal()[:FEATURE_COUNT], to_raw[FEATURE_COUNT, :FEATURE_COUNT] = 1 / deviation, -mean / deviation
    weights, is_new = torch.linalg.solve(to_raw, start.double()).float().contiguous(), not start.any()
    if is_new:
        weights[:-1].uniform_(-(FEATURE_COUNT**-0.5), FEATURE_COUNT**-0.5, generator=generator)
    _run_adam(weights, examples, mean, deviation, generator)
    weights = (to_raw @ weights.double()).float()
    if is_new:  # shrink the output weights only
        start = torch.cat([weights[:-1], start[-1:]])
    return start.lerp(weights, count / (count + SHRINKAGE_PSEUDO_COUNT))


def compute_loss(logits: Tensor, target_indices: Tensor) -> Tensor:
    """Cross-entropy, minus a weighted MRR in which a sigmoid replaces each comparison with the target."""
    margins = logits - logits.gather(1, target_indices.unsqueeze(1))
    ranks = (RANK_SHARPNESS * margins).sigmoid().sum(1) + 0.5  # the target's own sigmoid is the other half
    return (margins.logsumexp(1) - RECIPROCAL_RANK_WEIGHT / ranks).mean()


def _run_adam(
    weights: Tensor, examples: RankerExamples, mean: Tensor, deviation: Tensor, generator: torch.Generator
) -> None:
    """Update `weights` in place. The softmax also learns a temperature, which does not affect a ranking."""
    parameters = [weights.requires_grad_(), weights.new_zeros((), requires_grad=True)]
    means, squares = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    steps, count = [weights.new_zeros(()) for _ in parameters], len(examples.scores)
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(EPOCHS)])
    batches = order[: len(order) // BATCH_SIZE * BATCH_SIZE].view(-1, BATCH_SIZE)
    for step, rows in enumerate(batches):
        features, is_entry, scores, target_indices = (tensor.index_select(0, rows) for tensor in examples)
        features = features.float().sub_(mean).div_(deviation).flatten(0, 1)
        with torch.enable_grad():
            residuals = torch.addmm(weights[-2], features, weights[:-2]).relu_() @ weights[-1]
            logits = (scores + residuals.view_as(scores) * is_entry) * parameters[1].exp()
            gradients = torch.autograd.grad(compute_loss(logits, target_indices), parameters)
        learning_rate = LEARNING_RATE * min((step + 1) / WARM_UP_STEPS, 1 - step / len(batches))
        with torch.no_grad():
            weights.mul_(1 - learning_rate * WEIGHT_DECAY)
            step_adam(AdamTensors(parameters, gradients, means, squares, steps), learning_rate, 0)
    weights.requires_grad_(False)
