"""Stateless functions of rows, in plain PyTorch."""

import torch
from torch import Tensor

NEWTON_STEPS = 7
MIN_ALPHA = 1.001  # closer to 1, the gradient of entmax with respect to α cancels in float32


def clip_norm(x: Tensor, max_norm: float) -> Tensor:
    """Rescale each row of `x` [n, D] whose norm exceeds `max_norm` to that norm."""
    return x * (max_norm / torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min(max_norm))


def entmax(logits: Tensor, mask: Tensor, alpha: Tensor) -> Tensor:
    """α-entmax (Peters et al., 2019) over the last dimension: softmax as α tends to 1, and sparsemax at α = 2.

    The result is p = max(0, 1 + (α − 1)(logits − τ))^(1 / (α − 1)), with τ such that p sums to 1. `mask` selects at
    least one element per row, and `alpha` [..., 1] is in (1, 2]. Both broadcast against `logits`.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    power = alpha.to(logits.dtype).clamp_min(MIN_ALPHA) - 1
    logits = logits - logits.detach().masked_fill(~mask, -torch.inf).amax(-1, keepdim=True)

    def evaluate(threshold: Tensor) -> tuple[Tensor, Tensor]:
        """p, and the negated derivative of its sum with respect to τ."""
        scaled = power * (logits - threshold)
        in_support = mask & (scaled > -1)
        scaled = scaled.where(in_support, 0)
        probabilities = (scaled.log1p() / power).exp() * in_support
        return probabilities, (probabilities.detach() / (1 + scaled.detach())).sum(-1, keepdim=True)

    # (Σp)^(α − 1) is convex and almost linear in τ, so Newton's method converges monotonically from τ = 0.
    threshold = torch.zeros_like(logits[..., :1])
    with torch.no_grad():
        for _ in range(NEWTON_STEPS):
            probabilities, slope = evaluate(threshold)
            total = probabilities.sum(-1, keepdim=True)
            threshold = threshold - total * (-power * total.log()).expm1() / (power * slope)
    # One more step, with autograd: at the root, its gradient is that of the implicit function τ(logits, α).
    probabilities, slope = evaluate(threshold)
    return evaluate(threshold + (probabilities.sum(-1, keepdim=True) - 1) / slope)[0]
