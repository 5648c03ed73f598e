"""The batch × catalog scores that cross-entropy, top-k and rank reduce without materializing them.

    score[b, j] = x_b·E_j + item_offset[j] + pairs[b, j] + Σ_t softmax_t(keys_t·E_j + log counts_t) (values_t·E_j)

Every term after the first is optional. An offset of -inf removes an item.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator, require_in_range, require_offsets, require_positive
from fastsess.ops.runtime.dispatch import CHUNK_ELEMENTS
from fastsess.ops.runtime.sampling import Sampler
from fastsess.ops.segments import iter_segment_chunks, segment_softmax, slice_segments


class Pairs(NamedTuple):
    """Sparse offsets for single (row, item) scores. The op that receives them validates them.

    Args:
        offsets: [B + 1]; row b has the entries `offsets[b]:offsets[b + 1]`.
        items: [P] each entry's item index, in any order. Repeated items are summed.
        values: [P] each entry's score offset; -inf removes the item. Differentiable.

    Example:
        >>> pairs = ops.Pairs(torch.tensor([0, 1]), torch.tensor([1]), torch.tensor([-torch.inf]))
        >>> ops.topk(torch.ones(1, 1), torch.tensor([[2.0], [5.0]]), 1, pairs=pairs)
        (tensor([[2.]]), tensor([[0]]))
    """

    offsets: Tensor
    items: Tensor
    values: Tensor


class TargetAttention(NamedTuple):
    """TAGNN's attention from each candidate item over the rows of a session. The op that receives it validates it.

    Args:
        keys: [T, D] packed by session. Differentiable.
        values: [T, D] packed by session. Differentiable.
        offsets: [B + 1]; session b is rows `offsets[b]:offsets[b + 1]`. An empty session adds nothing to its scores.
        counts: [T] the positive number of clicks that each row represents. A constant.

    Example:
        >>> attention = ops.TargetAttention(torch.zeros(2, 1), torch.tensor([[1.0], [3.0]]), torch.tensor([0, 2]))
        >>> ops.topk(torch.zeros(1, 1), torch.tensor([[5.0]]), 1, attention=attention)
        (tensor([[10.]]), tensor([[0]]))
    """

    keys: Tensor
    values: Tensor
    offsets: Tensor
    counts: Tensor | None = None


class Scores(NamedTuple):
    """The terms, flat, as the leading arguments of every kernel that reduces scores."""

    x: Tensor
    items: Tensor
    keys: Tensor | None
    values: Tensor | None
    pair_values: Tensor | None
    key_offsets: Tensor | None
    key_counts: Tensor | None
    pair_offsets: Tensor | None
    pair_items: Tensor | None
    item_offset: Tensor | None

    def require_valid(self, targets: Tensor | None = None) -> None:
        require_in_range("targets", targets, self.items.shape[0])
        require_in_range("pairs.items", self.pair_items, self.items.shape[0])
        if self.pair_offsets is not None and self.pair_items is not None:
            require_offsets("pairs.offsets", self.pair_offsets, self.pair_items.shape[0])
        if self.key_offsets is not None and self.keys is not None:
            require_offsets("offsets", self.key_offsets, self.keys.shape[0])
        if self.key_counts is not None:
            require_positive("counts", self.key_counts)


def split_scores(arguments: tuple[Any, ...]) -> tuple[Scores, tuple[Any, ...]]:
    count = len(Scores._fields)
    return Scores(*arguments[:count]), arguments[count:]


def flatten_scores_argument(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """Expand a function's first parameter, a `Scores`, into the tensors that an operator's schema needs."""

    @functools.wraps(allocate)
    def flat(*arguments: Any) -> Any:
        scores, rest = split_scores(arguments)
        return allocate(scores, *rest)

    signature = inspect.signature(allocate)
    parameters = [*inspect.signature(Scores).parameters.values(), *list(signature.parameters.values())[1:]]
    flat.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return flat


def check_scores(
    validator: ArgumentValidator,
    x: Tensor,
    items: Tensor,
    item_offset: Tensor | None = None,
    pairs: Pairs | None = None,
    attention: TargetAttention | None = None,
) -> Scores:
    x, items = validator.check_floats("x", x, "B D"), validator.check_floats("items", items, "V D")
    keys = values = key_offsets = key_counts = pair_values = pair_offsets = pair_items = None
    if attention is not None:
        keys, values = (
            validator.check_floats("keys", attention.keys, "T D"),
            validator.check_floats("values", attention.values, "T D"),
        )
        key_offsets = validator.check_offsets("offsets", attention.offsets, x.shape[0])
        key_counts = None if attention.counts is None else validator.check_constants("counts", attention.counts, "T")
    if pairs is not None:
        pair_offsets = validator.check_offsets("pairs.offsets", pairs.offsets, x.shape[0])
        pair_items = validator.check_indices("pairs.items", pairs.items, "P")
        pair_values = validator.cast_to_accumulation_dtype("pairs.values", pairs.values, "P")
    if item_offset is not None:
        item_offset = validator.check_constants("item_offset", item_offset, "V")
    return Scores(x, items, keys, values, pair_values, key_offsets, key_counts, pair_offsets, pair_items, item_offset)


def sample_scores(sampler: Sampler, scores: Scores, keep_items: bool = False) -> Scores:
    """Terms for a kernel's check. Without attention the scores are exact, so every backend must order them alike."""
    scale = 2 * max(1, scores.x.shape[1]) ** -0.5
    x, keys, values = (sampler.draw_like(term, scale) for term in (scores.x, scores.keys, scores.values))
    items, pair_values = sampler.draw_like(scores.items, keep_rows=keep_items), sampler.draw_like(scores.pair_values)
    sampler.has_near_ties = keys is not None
    return Scores(
        *(x, items, keys, values, pair_values),
        sampler.draw_offsets(scores.key_offsets, keys),
        sampler.draw_positive(scores.key_counts),
        sampler.draw_offsets(scores.pair_offsets, pair_values),
        sampler.draw_indices(scores.pair_items, len(items)),
        sampler.draw_like(scores.item_offset, keep_rows=keep_items),
    )


def sample_with_targets(sampler: Sampler, *arguments: Any) -> tuple[Any, ...]:
    """The sample function of a kernel whose arguments are the scores' terms, the targets, then flags and floats."""
    scores, (targets, *rest) = split_scores(arguments)
    scores = sample_scores(sampler, scores)
    return *scores, sampler.draw_indices(targets, len(scores.items)), *map(sampler.draw_like, rest)


def exclude_diagonal(rows: int, device: torch.device) -> Pairs:
    """Removes item b from row b."""
    steps = torch.arange(rows + 1, device=device)
    return Pairs(steps, steps[:-1], torch.full((rows,), -torch.inf, device=device))


class ScoreChunk:
    """The fallback's dense scores for a range of rows, with the intermediates that their gradients need."""

    def __init__(self, scores: Scores, rows: slice, buffer: Tensor) -> None:
        self.rows, count = rows, rows.stop - rows.start
        self.logits = torch.mm(scores.x[rows], scores.items.T, out=buffer[:count])  # [rows, V]
        if scores.keys is not None and scores.values is not None and scores.key_offsets is not None:
            self.keys, self.key_row = slice_segments(scores.key_offsets, rows)
            key_logits = scores.keys[self.keys] @ scores.items.T  # [keys, V]
            if scores.key_counts is not None:
                key_logits += scores.key_counts[self.keys].log().unsqueeze(1)
            self.attention = segment_softmax(key_logits, self.key_row, count)
            self.terms = (scores.values[self.keys] @ scores.items.T).mul_(self.attention)
            self.attended = torch.zeros_like(self.logits).index_add_(0, self.key_row, self.terms)
            self.logits += self.attended
        if scores.item_offset is not None:
            self.logits += scores.item_offset
        if scores.pair_offsets is not None and scores.pair_items is not None and scores.pair_values is not None:
            self.pairs, pair_row = slice_segments(scores.pair_offsets, rows)
            self.pair_indices = (pair_row, scores.pair_items[self.pairs])
            self.logits.index_put_(self.pair_indices, scores.pair_values[self.pairs], accumulate=True)


def iter_score_chunks(scores: Scores) -> Iterator[ScoreChunk]:
    """Chunks that take about as much memory as the item table, and share one buffer."""
    batch, (n_items, width) = scores.x.shape[0], scores.items.shape
    budget = max(CHUNK_ELEMENTS // max(1, n_items), width, 1)
    cost = torch.arange(batch + 1) + (0 if scores.key_offsets is None else scores.key_offsets.cpu())
    buffer = scores.x.new_empty(min(batch, budget), n_items)
    return (ScoreChunk(scores, rows, buffer) for rows in iter_segment_chunks(cost, budget))
