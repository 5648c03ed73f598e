"""Softmax cross-entropy over the full catalog, with no batch × catalog matrix."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, kernel, operator
from fastsess.ops.runtime.sampling import Sampler
from fastsess.ops.scores import (
    Pairs,
    Scores,
    TargetAttention,
    check_scores,
    flatten_scores_argument,
    iter_score_chunks,
    sample_with_targets,
    split_scores,
)

Reduction = Literal["mean", "sum", "none"]
IGNORE_INDEX = -100  # the default of F.cross_entropy
_ITEM_BLOCK_SIZE = 2048  # items per partial sum in the fallback's gradients


def linear_cross_entropy(
    x: Tensor,
    items: Tensor,
    targets: Tensor,
    *,
    item_offset: Tensor | None = None,
    pairs: Pairs | None = None,
    attention: TargetAttention | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """`F.cross_entropy(x @ items.T, targets)`, without storing the [B, V] scores.

    Args:
        x: [B, D] queries.
        items: [V, D] item embeddings.
        targets: [B] item indices.
        item_offset: [V] added to every row's scores; -inf removes an item. A constant.
        pairs: Offsets for single (row, item) scores; see `Pairs`.
        attention: A target attention term; see `TargetAttention`.
        reduction: "mean", "sum" or "none". The mean of no rows is 0, where PyTorch's is NaN.
        ignore_index: A row with this target has loss 0 and no gradient, and "mean" does not count it.

    Returns:
        A scalar, or [B] for "none": float32, or float64 for float64 inputs.

    Raises:
        IndexError: A target or pair item is out of range, or offsets do not cover their rows.
        ValueError: `reduction` is unknown, or `attention.counts` is not positive.

    Example:
        >>> ops.linear_cross_entropy(torch.zeros(2, 8), torch.ones(4, 8), torch.tensor([3, -100]), reduction="none")
        tensor([1.3863, 0.0000])
    """
    validator = ArgumentValidator("linear_cross_entropy")
    scores = check_scores(validator, x, items, item_offset, pairs, attention)
    return _reduce_losses(validator, scores, targets, reduction, ignore_index)


def target_attention_cross_entropy(
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    items: Tensor,
    targets: Tensor,
    *,
    counts: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """TAGNN's loss: the cross-entropy of `x_b·E_j + Σ_t softmax_t(keys_t·E_j)(values_t·E_j)`, over session b's rows t.

    Args:
        x: [B, D] queries.
        keys: [T, D] packed by session.
        values: [T, D] packed by session.
        offsets: [B + 1]; session b is rows `offsets[b]:offsets[b + 1]`, and may be empty.
        items: [V, D] item embeddings E.
        targets: [B] item indices.
        counts: [T] the number of equal clicks that each row represents. A constant.
        reduction: As in `linear_cross_entropy`.
        ignore_index: As in `linear_cross_entropy`.

    Returns:
        A scalar, or [B] for "none": float32, or float64 for float64 inputs.

    Raises:
        IndexError: A target is out of range, or `offsets` is not non-decreasing from 0 to T.
        ValueError: `reduction` is unknown, or a count is not positive.

    Example:
        >>> x, clicks, items = torch.randn(2, 8), torch.randn(5, 8), torch.zeros(4, 8)
        >>> ops.target_attention_cross_entropy(x, clicks, clicks, torch.tensor([0, 3, 5]), items, torch.tensor([1, 2]))
        tensor(1.3863)
    """
    validator = ArgumentValidator("target_attention_cross_entropy")
    scores = check_scores(validator, x, items, attention=TargetAttention(keys, values, offsets, counts))
    return _reduce_losses(validator, scores, targets, reduction, ignore_index)


def _reduce_losses(
    validator: ArgumentValidator, scores: Scores, targets: Tensor, reduction: Reduction, ignore_index: int
) -> Tensor:
    targets, ignore_index = (
        validator.check_indices("targets", targets, "B"),
        validator.check_integer("ignore_index", ignore_index),
    )
    if reduction == "mean":
        return compute_mean_cross_entropy(scores, targets, ignore_index)
    if reduction == "sum":
        ones = scores.x.new_ones(targets.shape, dtype=get_accumulation_dtype(scores.x))
        return _cross_entropy(*scores, targets, ignore_index, ones, *_get_required_gradients(scores))[0]
    if reduction == "none":
        return _row_cross_entropy(*scores, targets, ignore_index)
    raise ValueError(f"{validator.op}: reduction must be one of {get_args(Reduction)}, got {reduction!r}")


def _get_required_gradients(scores: Scores) -> tuple[bool, bool]:
    """The kernel's `needs_query_grad` and `needs_item_grad` for a forward pass."""
    return _find_trainable_terms(scores) if torch.is_grad_enabled() else (False, False)


def _find_trainable_terms(scores: Scores) -> tuple[bool, bool]:
    return any(term is not None and term.requires_grad for term in scores), scores.items.requires_grad


def compute_mean_cross_entropy(scores: Scores, targets: Tensor, ignore_index: int | None = None) -> Tensor:
    return _cross_entropy(*scores, targets, ignore_index, None, *_get_required_gradients(scores))[0]


def compute_log_partition(backend: str, scores: Scores, with_gradient: bool) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp [B], and the gradient of their mean in x [B, D]. Neither is differentiable."""
    _, losses, dx, *_ = _cross_entropy.op(backend, *scores, None, None, None, with_gradient, False)
    return losses, dx


def _sample_cross_entropy(sampler: Sampler, *arguments: Any) -> tuple[Any, ...]:
    sample = sample_with_targets(sampler, *arguments)
    _scores, (_targets, row_weights, *_rest) = split_scores(sample)
    row_weights[1::4] = 0  # ignored rows
    return sample


@kernel("cross_entropy", outputs=6, sample=_sample_cross_entropy)
def cross_entropy_forward(*arguments: Any) -> None:
    """losses[b] = logsumexp_j score[b, j] − score[b, targets[b]], and the gradients of Σ_b row_weights[b] losses[b].

    `row_weights` [B] has the dtype of `losses`, and the loss of a row of weight 0 is written as 0. Without targets the
    second term is 0. The gradients are computed with the loss, which saves computing the scores twice.
    `needs_query_grad` enables dx, dkeys, dvalues and dpairs; `needs_item_grad` enables ditems and implies the former.
    An output that is not enabled, or whose input is None, is empty.
    """
    scores, (targets, row_weights, needs_query_grad, needs_item_grad, *outputs) = split_scores(arguments)
    losses, dx, ditems, dkeys, dvalues, dpairs = outputs

    def accumulate_gradients(dlogits: Tensor, source: Tensor, dsource: Tensor) -> None:
        # Some BLAS builds accumulate directly into the output, which rounds away the small terms of a long sum.
        dsource.zero_()
        for first in range(0, len(scores.items), _ITEM_BLOCK_SIZE):
            block = slice(first, first + _ITEM_BLOCK_SIZE)
            dsource += dlogits[:, block] @ scores.items[block]
            if needs_item_grad:
                ditems[block].add_(dlogits[:, block].T @ source)

    ditems.zero_()
    for chunk in iter_score_chunks(scores):
        rows, logits = chunk.rows, chunk.logits
        logits -= (max_logit := logits.amax(1, keepdim=True))
        target_logit = -max_logit if targets is None else logits.gather(1, targets[rows, None])
        total = logits.exp_().sum(1, keepdim=True)
        losses[rows] = (total.log() - target_logit).squeeze(1).masked_fill_(row_weights[rows] == 0, 0)
        if not needs_query_grad:
            continue
        if targets is not None:
            logits.scatter_add_(1, targets[rows, None], -total)
        dlogits = logits.mul_(row_weights[rows, None] / total)
        accumulate_gradients(dlogits, scores.x[rows], dx[rows])
        if scores.pair_values is not None:
            dpairs[chunk.pairs] = dlogits[chunk.pair_indices]
        if scores.keys is not None and scores.values is not None:
            upstream = dlogits.index_select(0, chunk.key_row)  # [keys, V]
            centered = chunk.terms.addcmul_(chunk.attention, chunk.attended.index_select(0, chunk.key_row), value=-1)
            accumulate_gradients(centered.mul_(upstream), scores.keys[chunk.keys], dkeys[chunk.keys])
            accumulate_gradients(upstream.mul_(chunk.attention), scores.values[chunk.keys], dvalues[chunk.keys])


def _mask_targets(scores: Scores, targets: Tensor | None, ignore_index: int | None) -> tuple[Tensor | None, Any]:
    """Validate the inputs. Return the targets with 0 for `ignore_index`, and a [B] mask of the rows not ignored.

    The mask is None if no row is ignored and that is known without a device sync, which saves several small ops.
    """
    mask = None
    if targets is not None and ignore_index is not None and (not targets.is_cpu or ignore_index in targets.numpy()):
        mask = targets != ignore_index
        targets = targets * mask
    scores.require_valid(targets)
    return targets, mask


def _run_reduced(backend: str, *arguments: Any) -> None:
    scores, (targets, ignore_index, row_weights, *rest) = split_scores(arguments)
    flags, total, outputs = rest[:2], rest[2], rest[3:]
    losses = outputs[0]
    targets, mask = _mask_targets(scores, targets, ignore_index)
    if row_weights is None:
        row_count = max(1, losses.shape[0]) if mask is None else mask.sum(dtype=losses.dtype).clamp_min_(1)
        row_weights = torch.full_like(losses, 1 / row_count) if mask is None else mask / row_count
        cross_entropy_forward(backend, *scores, targets, row_weights, *flags, *outputs)
        torch.div(losses.sum(), row_count, out=total)
    else:
        row_weights = row_weights if mask is None else row_weights.where(mask, 0)
        cross_entropy_forward(backend, *scores, targets, row_weights, *flags, *outputs)
        torch.sum(losses * row_weights, 0, out=total)


@operator(_run_reduced)
@flatten_scores_argument
def _cross_entropy(
    scores: Scores,
    targets: Tensor | None,
    ignore_index: int | None,
    row_weights: Tensor | None,
    needs_query_grad: bool,
    needs_item_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The weighted sum of the losses (their mean if `row_weights` is None), then the kernel's outputs."""
    x = scores.x

    def allocate_gradient(source: Tensor | None, required: bool) -> Tensor:
        return x.new_empty(source.shape if required and source is not None else (0,), dtype=get_accumulation_dtype(x))

    return (
        x.new_empty((), dtype=get_accumulation_dtype(x)),
        x.new_empty(x.shape[0], dtype=get_accumulation_dtype(x)),
        allocate_gradient(x, needs_query_grad),
        allocate_gradient(scores.items, needs_item_grad),
        allocate_gradient(scores.keys, needs_query_grad),
        allocate_gradient(scores.values, needs_query_grad),
        allocate_gradient(scores.pair_values, needs_query_grad),
    )


def _select_gradients(scores: Scores, gradients: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    return tuple(g if t is not None and t.requires_grad else None for t, g in zip(scores, gradients, strict=False))


def _save_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    return _select_gradients(split_scores(arguments)[0], arguments[-5:])


def _backward(_backend: str, grad: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    # Outside tracing, and unless the graph is retained, nothing reads these again, so scale them in place.
    if type(grad) is not Tensor or torch._C._autograd._get_current_graph_task_keep_graph():
        return tuple(None if g is None else g * grad for g in gradients)
    if grad.device.type == "cpu" and grad == 1:
        return gradients
    return tuple(None if g is None else g.mul_(grad) for g in gradients)


_cross_entropy.register_backward(_save_gradients, _backward)


def _run_unreduced(backend: str, *arguments: Any) -> None:
    scores, (targets, ignore_index, losses) = split_scores(arguments)
    targets, mask = _mask_targets(scores, targets, ignore_index)
    no_gradients = [losses.new_empty(0) for _ in range(5)]
    row_weights = torch.ones_like(losses) if mask is None else mask.to(losses.dtype)
    cross_entropy_forward(backend, *scores, targets, row_weights, False, False, losses, *no_gradients)


@operator(_run_unreduced)
@flatten_scores_argument
def _row_cross_entropy(scores: Scores, targets: Tensor, ignore_index: int) -> Tensor:
    return scores.x.new_empty(targets.shape, dtype=get_accumulation_dtype(scores.x))


def _save_inputs(*arguments: Any) -> tuple[Any, ...]:
    scores, (targets, ignore_index, _losses) = split_scores(arguments)
    return *scores, targets, ignore_index, *_find_trainable_terms(scores)


def _backward_unreduced(backend: str, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    """The rows' weights are the upstream gradient, which the forward pass lacks, so the scores are computed again."""
    scores, (targets, ignore_index, *flags) = split_scores(saved)
    return _select_gradients(scores, _cross_entropy.op(backend, *scores, targets, ignore_index, grad, *flags)[-5:])


_row_cross_entropy.register_backward(_save_inputs, _backward_unreduced)
