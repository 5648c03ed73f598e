"""Attention with weights 1 + q̂·k̂, in time and memory linear in the keys (EGDLTP-CCL eq. 4, 5 and 7).

With q̃ = [q̂, 1], k̃ = [k̂, 1] and ṽ = [v, 1], all keys reduce to one small matrix per head, the summary Σ_j k̃_jᵀ ṽ_j.
Then q̃ · summary holds a query's numerator and, in its last entry, the sum of its weights.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastsess.ops.normalize import normalize_rows, normalize_vjp
from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, get_row_chunks, kernel, operator
from fastsess.ops.runtime.sampling import Sampler, sample_rows

# The mean weight is clamped to at least this, so that a query opposite to every key gives a finite result.
MIN_MEAN_WEIGHT = 1e-6


def diffusion_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """out_i = Σ_j (1 + q̂_i·k̂_j) v_j / Σ_j (1 + q̂_i·k̂_j) for each head, where q̂ and k̂ have length 1.

    Args:
        q: [M, H, D] queries.
        k: [N, H, D] keys.
        v: [N, H, E] values.

    Returns:
        [M, H, E] in the dtype of the inputs. Always finite: a query's mean weight is clamped to at least 1e-6.

    Raises:
        ValueError: The shapes disagree.

    Example:
        >>> keys, values = torch.eye(2).unsqueeze(1), torch.tensor([[[3.0]], [[0.0]]])
        >>> ops.diffusion_attention(keys, keys, values).flatten()
        tensor([2., 1.])
    """
    validator = ArgumentValidator("diffusion_attention")
    q, k, v = (
        validator.check_floats("q", q, "M H D"),
        validator.check_floats("k", k, "N H D"),
        validator.check_floats("v", v, "N H E"),
    )
    return _diffusion_attend(q, _diffusion_summarise(k, v))


def _split_rows(rows: Tensor, summary: Tensor) -> list[slice]:
    # Several temporaries live at once, and their total size should be small relative to the inputs.
    return get_row_chunks(rows.shape[0], 4 * summary.shape[0] * max(summary.shape[1:]))


def _append_one(rows: Tensor) -> Tensor:
    """[n, H, D] -> [H, n, D + 1]."""
    return pad(rows, (0, 1), value=1.0).transpose(0, 1)


def _attend(normalized: Tensor, summary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs [H, m, E], their denominators [H, m, 1], and a mask of the unclamped denominators."""
    products = _append_one(normalized) @ summary
    min_denominator = MIN_MEAN_WEIGHT * summary[:, -1:, -1:].clamp_min(1)
    denominator = torch.maximum(products[..., -1:], min_denominator)
    return products[..., :-1] / denominator, denominator, products[..., -1:] >= min_denominator


def _sample_attend(sampler: Sampler, *arguments: Tensor) -> tuple[Tensor, ...]:
    q, summary, *rest = sample_rows(sampler, *arguments)
    summary[:, -1, -1] = 2 * summary.shape[1] ** 0.5  # keeps every query's sum of weights away from 0
    return q, summary, *rest


@kernel("diffusion_attention", outputs=1, sample=sample_rows)
def diffusion_summarise(k: Tensor, v: Tensor, summary: Tensor) -> None:
    summary.zero_()
    for chunk in _split_rows(k, summary):
        summary.baddbmm_(_append_one(normalize_rows(k[chunk])[0]).mT, _append_one(v[chunk]))


@kernel("diffusion_attention", outputs=2, sample=sample_rows)
def diffusion_summarise_backward(k: Tensor, v: Tensor, dsummary: Tensor, dk: Tensor, dv: Tensor) -> None:
    for chunk in _split_rows(k, dsummary):
        normalized, norm = normalize_rows(k[chunk])
        dv[chunk] = (_append_one(normalized) @ dsummary[:, :, :-1]).transpose(0, 1)
        dk[chunk] = normalize_vjp((_append_one(v[chunk]) @ dsummary[:, :-1].mT).transpose(0, 1), normalized, norm)


@kernel("diffusion_attention", outputs=1, sample=_sample_attend)
def diffusion_attend(q: Tensor, summary: Tensor, out: Tensor) -> None:
    for chunk in _split_rows(q, summary):
        out[chunk] = _attend(normalize_rows(q[chunk])[0], summary)[0].transpose(0, 1)


@kernel("diffusion_attention", outputs=2, sample=_sample_attend)
def diffusion_attend_backward(q: Tensor, summary: Tensor, grad: Tensor, dq: Tensor, dsummary: Tensor) -> None:
    dsummary.zero_()
    for chunk in _split_rows(q, summary):
        normalized, norm = normalize_rows(q[chunk])
        out, denominator, is_unclamped = _attend(normalized, summary)
        dnumerator = grad[chunk].transpose(0, 1) / denominator
        dproducts = torch.cat([dnumerator, -(dnumerator * out).sum(-1, keepdim=True) * is_unclamped], -1)
        dsummary.baddbmm_(_append_one(normalized).mT, dproducts)
        dq[chunk] = normalize_vjp((dproducts @ summary[:, :-1].mT).transpose(0, 1), normalized, norm)


@operator(diffusion_summarise)
def _diffusion_summarise(k: Tensor, v: Tensor) -> Tensor:
    return k.new_empty(k.shape[1], k.shape[2] + 1, v.shape[2] + 1, dtype=get_accumulation_dtype(k))


@operator(diffusion_summarise_backward)
def _diffusion_summarise_backward(k: Tensor, v: Tensor, dsummary: Tensor) -> tuple[Tensor, Tensor]:
    return k.new_empty(k.shape), v.new_empty(v.shape)


@operator(diffusion_attend)
def _diffusion_attend(q: Tensor, summary: Tensor) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1], summary.shape[2] - 1)


@operator(diffusion_attend_backward)
def _diffusion_attend_backward(q: Tensor, summary: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), summary.new_empty(summary.shape)


_diffusion_summarise.register_backward(
    save_for_backward=lambda k, v, summary: (k, v),
    backward=lambda backend, grad, k, v: _diffusion_summarise_backward.op(backend, k, v, grad),
)
_diffusion_attend.register_backward(
    save_for_backward=lambda q, summary, out: (q, summary),
    backward=lambda backend, grad, q, summary: _diffusion_attend_backward.op(backend, q, summary, grad),
)
