"""Softmax self-attention within each of many short sessions, with no padding."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator, require_offsets
from fastsess.ops.runtime.dispatch import get_row_chunks, kernel, operator
from fastsess.ops.runtime.sampling import Sampler


def session_attention(qkv: Tensor, offsets: Tensor) -> Tensor:
    """`softmax(q kᵀ / √D) v` among the rows of each session, with one head and no causal mask.

    Args:
        qkv: [T, 3, D] each click's query, key and value, packed by session.
        offsets: [S + 1]; session s is rows `offsets[s]:offsets[s + 1]`, and may be empty.

    Returns:
        [T, D] in the dtype of `qkv`.

    Raises:
        IndexError: `offsets` is not non-decreasing from 0 to T.

    Example:
        >>> qkv = torch.tensor([[0.0, 0.0, 1.0], [0.0, 0.0, 3.0], [0.0, 0.0, 7.0]]).unsqueeze(2)
        >>> ops.session_attention(qkv, torch.tensor([0, 2, 3])).flatten()
        tensor([2., 2., 7.])
    """
    validator = ArgumentValidator("session_attention")
    validator.sizes["parts"] = 3
    return _session_attention(
        validator.check_floats("qkv", qkv, "T parts D"), validator.check_offsets("offsets", offsets)
    )


def _iter_length_groups(qkv: Tensor, offsets: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """Yield groups of equal-length sessions: their rows [S, n], q, k and v [S, n, D], and attention [S, n, n]."""
    lengths = offsets.diff()
    for length in lengths[lengths > 0].unique().tolist():
        starts = offsets[:-1][lengths == length]
        for chunk in get_row_chunks(len(starts), length * (length + 3 * qkv.shape[2])):
            rows = starts[chunk, None] + torch.arange(length, device=qkv.device)
            q, k, v = qkv[rows].unbind(2)
            yield rows, q, k, v, (q @ k.mT * _get_scale(qkv)).softmax(2)


def _get_scale(qkv: Tensor) -> float:
    return max(1, qkv.shape[2]) ** -0.5


def _sample_arguments(sampler: Sampler, qkv: Tensor, offsets: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    qkv = sampler.draw_like(qkv, 2)
    return qkv, sampler.draw_offsets(offsets, qkv), *map(sampler.draw_like, rest)


@kernel("session_attention", outputs=1, sample=_sample_arguments)
def session_attention_forward(qkv: Tensor, offsets: Tensor, out: Tensor) -> None:
    for rows, _q, _k, v, weights in _iter_length_groups(qkv, offsets):
        out[rows] = weights @ v


@kernel("session_attention", outputs=1, sample=_sample_arguments)
def session_attention_backward(qkv: Tensor, offsets: Tensor, grad: Tensor, dqkv: Tensor) -> None:
    for rows, q, k, v, weights in _iter_length_groups(qkv, offsets):
        upstream = grad[rows]
        dweights = upstream @ v.mT
        dlogits = weights * (dweights - (dweights * weights).sum(2, keepdim=True)) * _get_scale(qkv)
        dqkv[rows] = torch.stack([dlogits @ k, dlogits.mT @ q, weights.mT @ upstream], 2)


def _run_forward(backend: str, qkv: Tensor, offsets: Tensor, out: Tensor) -> None:
    require_offsets("offsets", offsets, qkv.shape[0])
    session_attention_forward(backend, qkv, offsets, out)


@operator(_run_forward)
def _session_attention(qkv: Tensor, offsets: Tensor) -> Tensor:
    return qkv.new_empty(qkv.shape[0], qkv.shape[2])


@operator(session_attention_backward)
def _session_attention_backward(qkv: Tensor, offsets: Tensor, grad: Tensor) -> Tensor:
    return qkv.new_empty(qkv.shape)


_session_attention.register_backward(
    save_for_backward=lambda qkv, offsets, out: (qkv, offsets),
    backward=lambda backend, grad, qkv, offsets: (_session_attention_backward.op(backend, qkv, offsets, grad),),
)
