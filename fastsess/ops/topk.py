"""Top-k items and target ranks over a catalog. Both break ties by the lower index."""

import numbers
from typing import Any

import torch
from torch import Tensor

from fastsess.errors import DivergenceError
from fastsess.ops.runtime.checks import ArgumentValidator, require
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, kernel, operator
from fastsess.ops.runtime.sampling import Sampler, limit_rows
from fastsess.ops.scores import (
    Pairs,
    Scores,
    TargetAttention,
    check_scores,
    exclude_diagonal,
    flatten_scores_argument,
    iter_score_chunks,
    sample_scores,
    sample_with_targets,
    split_scores,
)


def topk(
    x: Tensor,
    items: Tensor,
    k: int,
    *,
    item_offset: Tensor | None = None,
    pairs: Pairs | None = None,
    attention: TargetAttention | None = None,
) -> tuple[Tensor, Tensor]:
    """`(x @ items.T).topk(k)`, without storing the [B, V] scores. Ties go to the lower index; NaN ranks first.

    Args:
        x: [B, D] queries.
        items: [V, D] item embeddings.
        k: The number of items per row; may be 0.
        item_offset: As in `linear_cross_entropy`.
        pairs: As in `linear_cross_entropy`.
        attention: As in `linear_cross_entropy`.

    Returns:
        Scores and int64 indices, each [B, min(k, V)], best first. They carry no gradient.

    Raises:
        IndexError: A pair item is out of range, or offsets do not cover their rows.
        ValueError: `k` is not a non-negative integer, or `attention.counts` is not positive.

    Example:
        >>> ops.topk(torch.tensor([[1.0]]), torch.tensor([[2.0], [5.0], [2.0]]), 2)
        (tensor([[5., 2.]]), tensor([[1, 0]]))
    """
    k = _validate_k("topk", k)
    scores = check_scores(ArgumentValidator("topk"), x, items, item_offset, pairs, attention)
    return _topk(*_detach_terms(scores), min(k, items.shape[0]))


def rank(
    x: Tensor,
    items: Tensor,
    targets: Tensor,
    *,
    item_offset: Tensor | None = None,
    pairs: Pairs | None = None,
    attention: TargetAttention | None = None,
) -> Tensor:
    """The rank of each row's target in `topk`'s order, from 1.

    Args:
        x: [B, D] queries.
        items: [V, D] item embeddings.
        targets: [B] item indices.
        item_offset: As in `linear_cross_entropy`.
        pairs: As in `linear_cross_entropy`.
        attention: As in `linear_cross_entropy`.

    Returns:
        [B] int64.

    Raises:
        DivergenceError: A score is NaN.
        IndexError: A target or pair item is out of range, or offsets do not cover their rows.
        ValueError: `attention.counts` is not positive.

    Example:
        >>> ops.rank(torch.tensor([[1.0]]), torch.tensor([[2.0], [5.0], [2.0]]), torch.tensor([2]))
        tensor([3])
    """
    validator = ArgumentValidator("rank")
    scores = check_scores(validator, x, items, item_offset, pairs, attention)
    return _rank(*_detach_terms(scores), validator.check_indices("targets", targets, "B"))


def nearest_neighbours(x: Tensor, k: int) -> Tensor:
    """For each row, the other rows nearest in Euclidean distance.

    Args:
        x: [N, D] points.
        k: The number of neighbors per row; may be 0.

    Returns:
        [N, min(k, N − 1)] int64 row indices, nearest first.

    Raises:
        DivergenceError: `x` contains NaN, infinity or a value whose square overflows.
        ValueError: `k` is not a non-negative integer.

    Example:
        >>> ops.nearest_neighbours(torch.tensor([[0.0], [1.0], [5.0]]), 1).flatten()
        tensor([1, 0, 1])
    """
    x = ArgumentValidator("nearest_neighbours").check_floats("x", x, "N D").detach()
    x = x - x.mean(0)  # preserves distances, and avoids cancellation in their expansion far from the origin
    half_squares = x.to(get_accumulation_dtype(x)).square().sum(1) / 2
    neighbor_count = min(_validate_k("nearest_neighbours", k), max(0, x.shape[0] - 1))
    top_scores, indices = topk(
        x, x, neighbor_count, item_offset=-half_squares, pairs=exclude_diagonal(x.shape[0], x.device)
    )
    message = "nearest_neighbours: x contains NaN, infinity or a value whose square overflows"
    require(top_scores.isfinite().all(), DivergenceError, message)
    return indices


def _validate_k(op: str, k: int) -> int:
    if not isinstance(k, int | torch.SymInt | numbers.Integral) or k < 0:
        raise ValueError(f"{op}: k must be a non-negative integer, got {k!r}")
    return ArgumentValidator(op).check_integer("k", k)


def _detach_terms(scores: Scores) -> list[Tensor | None]:
    return [None if term is None else term.detach() for term in scores]


def _sample_topk(sampler: Sampler, *arguments: Any) -> tuple[Any, ...]:
    scores, (top_scores, indices) = split_scores(arguments)
    keep_items = top_scores.shape[1] > limit_rows(len(scores.items))  # k may not exceed the number of items
    return *sample_scores(sampler, scores, keep_items), sampler.draw_like(top_scores), sampler.draw_like(indices)


@kernel("topk", outputs=2, sample=_sample_topk)
def topk_forward(*arguments: Any) -> None:
    """top_scores [B, k] and indices [B, k], with k ≤ V read from their shape."""
    scores, (top_scores, indices) = split_scores(arguments)
    k = top_scores.shape[1]
    for chunk in iter_score_chunks(scores):
        top_logits, top_indices = chunk.logits.topk(min(k + 1, chunk.logits.shape[1]))
        # torch.topk does not specify the order of ties, so rows with a tie in their top k + 1 are fully sorted.
        tied = (~(top_logits[:, 1:] < top_logits[:, :-1])).any(1).nonzero().squeeze(1)
        if len(tied):
            top_indices[tied] = chunk.logits[tied].argsort(descending=True, stable=True)[:, : top_indices.shape[1]]
        top_scores[chunk.rows], indices[chunk.rows] = top_logits[:, :k], top_indices[:, :k]


@kernel("topk", outputs=1, sample=sample_with_targets)
def rank_forward(*arguments: Any) -> None:
    """ranks[b] = 1 + the number of items ranked above targets[b], or 0 if any score of the row is NaN."""
    scores, (targets, ranks) = split_scores(arguments)
    columns = torch.arange(scores.items.shape[0], device=ranks.device)
    for chunk in iter_score_chunks(scores):
        logits, target = chunk.logits, targets[chunk.rows, None]
        target_logit = logits.gather(1, target)
        ranks_higher = (logits > target_logit) | ((logits == target_logit) & (columns < target))
        ranks[chunk.rows] = (1 + ranks_higher.sum(1, dtype=torch.int32)) * ~logits.amax(1).isnan()


def _run_topk(backend: str, *arguments: Any) -> None:
    scores, (_k, top_scores, indices) = split_scores(arguments)
    scores.require_valid()
    topk_forward(backend, *scores, top_scores, indices)


def _run_rank(backend: str, *arguments: Any) -> None:
    scores, (targets, ranks) = split_scores(arguments)
    scores.require_valid(targets)
    rank_forward(backend, *arguments)
    require(ranks.all(), DivergenceError, "rank: a score is NaN")


@operator(_run_topk)
@flatten_scores_argument
def _topk(scores: Scores, k: int) -> tuple[Tensor, Tensor]:
    x = scores.x
    return x.new_empty(x.shape[0], k, dtype=get_accumulation_dtype(x)), x.new_empty(x.shape[0], k, dtype=torch.int64)


@operator(_run_rank)
@flatten_scores_argument
def _rank(scores: Scores, targets: Tensor) -> Tensor:
    return targets.new_empty(targets.shape)
