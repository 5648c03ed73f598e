"""Cross-entropy over sampled candidates.

A candidate's score is corrected by its `log_weights` entry, the log of the number of items that it represents. A row's
session items and its target are always among the candidates, so they are not corrected. An item that is a
candidate for those rows alone has `UNSAMPLED_LOG_WEIGHT`.
"""

from typing import Any

import torch
from torch import Tensor

from fastsess.ops.cross_entropy import IGNORE_INDEX, linear_cross_entropy
from fastsess.ops.linear import fused_linear
from fastsess.ops.runtime.backends import get_requested_backend
from fastsess.ops.runtime.dispatch import kernel, reject_double_backward
from fastsess.ops.runtime.fusion import Fusion, get_operand_dtype, uses_cpp, uses_triton
from fastsess.ops.scores import Pairs, TargetAttention
from fastsess.ops.segments import offsets_to_segment_ids

# Up to these sizes a GPU stores the logits: they fit its cache, and a row of them fits one program's registers.
MAX_CANDIDATES = 1 << 14
MAX_LOGITS = 1 << 24
# e^-30 is below float32's resolution, so the C++ kernel skips these columns. It is finite so that a pair can cancel it.
UNSAMPLED_LOG_WEIGHT = -30.0


def sampled_cross_entropy(
    x: Tensor,
    candidates: Tensor,
    targets: Tensor,
    log_weights: Tensor,
    session_items: Pairs,
    attention: TargetAttention | None,
    row_count: int,
) -> Tensor:
    """The mean loss of the `row_count` rows of x [B, D] whose target is not IGNORE_INDEX.

    `targets` [B] and `session_items` index `candidates` [U, D]. A row that is not ignored lists no item twice.
    """
    is_small = len(candidates) <= MAX_CANDIDATES and len(x) * len(candidates) <= MAX_LOGITS
    offsets, items, pair_values = session_items
    inputs = x, candidates, pair_values, offsets, items, targets, log_weights
    if attention is None and is_small and row_count and uses_cpp(*inputs):
        return _SampledCrossEntropy.apply(*(tensor.contiguous() for tensor in inputs), 1 / row_count)
    # Only a padded batch has a constant candidate count. Each new count would be compiled and checked again.
    if attention is None and is_small and row_count < len(x) and uses_triton(x):
        logits = fused_linear(x, candidates, None, get_operand_dtype(x), torch.float32)
        return _row_losses(logits, pair_values, offsets, items, targets, log_weights, 1 / row_count).sum()
    pairs = _cancel_log_weights(session_items, targets, log_weights)
    return linear_cross_entropy(x, candidates, targets, item_offset=log_weights, pairs=pairs, attention=attention)


def _cancel_log_weights(session_items: Pairs, targets: Tensor, log_weights: Tensor) -> Pairs:
    """Return pairs that subtract `log_weights` from each row's session items, followed by its target."""
    targets, rows = targets.clamp_min(0), offsets_to_segment_ids(session_items.offsets, len(session_items.items))
    offsets = session_items.offsets + torch.arange(len(targets) + 1, device=targets.device)
    entries = torch.arange(len(rows), device=targets.device) + rows
    items = targets.new_empty(len(rows) + len(targets))
    items[entries], items[offsets[1:] - 1] = session_items.items, targets
    values = -log_weights[items]
    values[entries] *= session_items.items != targets[rows]
    return Pairs(offsets, items, values.index_add(0, entries, session_items.values.to(values)))


def compute_sampled_losses(
    logits: Tensor,
    pair_values: Tensor,
    offsets: Tensor,
    items: Tensor,
    targets: Tensor,
    log_weights: Tensor,
    scale: float,
) -> Tensor:
    """[B]: `scale` times each row's loss, from logits [B, U]."""
    pairs = _cancel_log_weights(Pairs(offsets, items, pair_values), targets, log_weights)
    indices = (offsets_to_segment_ids(pairs.offsets, len(pairs.items)), pairs.items)
    scores = (logits + log_weights).index_put(indices, pairs.values, accumulate=True)
    return scale * torch.nn.functional.cross_entropy(scores, targets, ignore_index=IGNORE_INDEX, reduction="none")


_row_losses = Fusion(compute_sampled_losses, lambda logits, *_: logits.new_empty(len(logits)), "sampled_softmax", 2)


@kernel("sampled_softmax", outputs=4)
def sampled_cross_entropy_forward(*arguments: Any) -> None:
    """`compute_sampled_losses` of x @ candidates.T, then the gradients of their sum in x, candidates and pair_values.

    It has a C++ implementation only.
    """
    *inputs, losses, dx, dcandidates, dpair_values = arguments
    x, candidates, pair_values = leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    with torch.enable_grad():
        row_losses = compute_sampled_losses(x @ candidates.T, pair_values, *inputs[3:])
        gradients = torch.autograd.grad(row_losses.sum(), leaves)
    torch._foreach_copy_([losses, dx, dcandidates, dpair_values], [row_losses.detach(), *gradients])


class _SampledCrossEntropy(torch.autograd.Function):
    """The gradients are computed with the loss, which saves storing the scores."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        losses, gradients = inputs[0].new_empty(len(inputs[0])), [torch.empty_like(x) for x in inputs[:3]]
        sampled_cross_entropy_forward(get_requested_backend(), *inputs, losses, *gradients)
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward("sampled_cross_entropy")
        gradients = ctx.saved_tensors if grad == 1 else [gradient * grad for gradient in ctx.saved_tensors]
        return *gradients, *[None] * 5
