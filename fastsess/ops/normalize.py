"""Row-wise L2 normalization, with one kernel each for the forward and backward pass."""

from typing import Any

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, kernel, operator
from fastsess.ops.runtime.sampling import Sampler, sample_rows

# As in F.normalize: the norm is clamped to at least this.
MIN_NORM = 1e-12


def normalize(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """`scale * F.normalize(x, dim=1)`. A row shorter than 1e-12 is divided by 1e-12.

    Args:
        x: [N, D].
        scale: A number, or a tensor of one element, which may require a gradient.

    Returns:
        [N, D] in the dtype of `x`.

    Raises:
        ValueError: `scale` has more than one element.

    Example:
        >>> ops.normalize(torch.tensor([[3.0, 4.0]]), 10)
        tensor([[6., 8.]])
    """
    validator = ArgumentValidator("normalize")
    x, scale = validator.check_floats("x", x, "N D"), validator.check_scalar("scale", scale)
    if isinstance(scale, Tensor):
        return _normalize(x, 1.0)[0] * scale
    return _normalize(x, scale)[0]


def normalize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` L2-normalized along the last dimension, and its norms."""
    norm = torch.linalg.vector_norm(x, dim=-1)
    return x / norm.clamp_min(MIN_NORM).unsqueeze(-1), norm


def normalize_vjp(grad: Tensor, normalized: Tensor, norm: Tensor) -> Tensor:
    """Vector-Jacobian product of L2 normalization, from its output `normalized` and the input's `norm`."""
    radial_component = torch.linalg.vecdot(grad, normalized) * (norm >= MIN_NORM)
    return torch.addcmul(grad, normalized, radial_component.unsqueeze(-1), value=-1).div_(
        norm.clamp_min(MIN_NORM).unsqueeze(-1)
    )


def _sample_backward(sampler: Sampler, *arguments: Any) -> tuple[Any, ...]:
    x, norm, *rest = sample_rows(sampler, *arguments)
    return x, torch.linalg.vector_norm(x.to(norm), dim=1), *rest


@kernel("normalize", outputs=2, sample=sample_rows)
def normalize_forward(x: Tensor, scale: float, out: Tensor, norm: Tensor) -> None:
    torch.linalg.vector_norm(x, dim=1, out=norm)
    torch.mul(x, (scale / norm.clamp_min(MIN_NORM)).unsqueeze(1), out=out)


@kernel("normalize", outputs=1, sample=_sample_backward)
def normalize_backward(x: Tensor, norm: Tensor, grad: Tensor, scale: float, dx: Tensor) -> None:
    torch.mul(normalize_vjp(grad, x / norm.clamp_min(MIN_NORM).unsqueeze(1), norm), scale, out=dx)


@operator(normalize_forward)
def _normalize(x: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], dtype=get_accumulation_dtype(x))


@operator(normalize_backward)
def _normalize_backward(x: Tensor, norm: Tensor, grad: Tensor, scale: float) -> Tensor:
    return x.new_empty(x.shape)


_normalize.register_backward(
    save_for_backward=lambda x, scale, out, norm: (x, norm, scale),
    backward=lambda backend, grad, x, norm, scale: (_normalize_backward.op(backend, x, norm, grad, scale),),
)
