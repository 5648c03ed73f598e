"""Contrastive losses on the unit sphere. The two that compare all pairs run on the cross-entropy kernel."""

import math

import torch
from torch import Tensor

from fastsess.ops.cross_entropy import compute_log_partition, compute_mean_cross_entropy
from fastsess.ops.normalize import normalize, normalize_backward, normalize_forward
from fastsess.ops.runtime import backends
from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, kernel, operator
from fastsess.ops.runtime.fusion import Fusion
from fastsess.ops.runtime.sampling import sample_rows
from fastsess.ops.scores import check_scores, exclude_diagonal

# Distances come from dot products, whose rounding error is multiplied by t. Above this t, they are taken in float64.
FLOAT64_THRESHOLD = 3.0


def alignment(x: Tensor, y: Tensor) -> Tensor:
    """The mean of ‖x̂_i − ŷ_i‖², where x̂ and ŷ are the rows normalized to length 1.

    Args:
        x: [B, D] one view of each example.
        y: [B, D] the other view.

    Returns:
        A scalar, 0 for an empty batch: float32, or float64 for float64 inputs.

    Raises:
        ValueError: The shapes differ.

    Example:
        >>> ops.alignment(torch.tensor([[3.0, 0.0]]), torch.tensor([[0.0, 4.0]]))
        tensor(2.)
    """
    validator = ArgumentValidator("alignment")
    return _alignment(validator.check_floats("x", x, "B D"), validator.check_floats("y", y, "B D"))


def _compose_alignment(x: Tensor, y: Tensor) -> Tensor:
    difference = normalize(x) - normalize(y)
    return difference.to(get_accumulation_dtype(difference)).square().sum() / max(1, x.shape[0])


_alignment = Fusion(_compose_alignment, lambda x, _y: x.new_empty(()), "alignment", 2, ("cpp",))


def uniformity(x: Tensor, t: float | Tensor = 2.0) -> Tensor:
    """The log of the mean over i ≠ j of exp(−t‖x̂_i − x̂_j‖²), where x̂ are the rows normalized to length 1.

    Args:
        x: [B, D] embeddings.
        t: The Gaussian kernel's coefficient. A constant. Above 3 the op runs in float64, which is slower.

    Returns:
        A scalar, 0 for fewer than two rows: float32, or float64 for float64 inputs.

    Raises:
        ValueError: `t` is not positive and finite, or requires a gradient.

    Example:
        >>> ops.uniformity(torch.eye(3))
        tensor(-4.)
    """
    validator = ArgumentValidator("uniformity")
    x, t, rows = (
        validator.check_floats("x", x, "B D"),
        validator.check_positive("t", validator.check_constant_scalar("t", t)),
        x.shape[0],
    )
    if rows < 2:
        return x.to(get_accumulation_dtype(x)).sum() * 0
    # The operator takes t as a tensor, since a traced one has no value to pass.
    t = t if isinstance(t, Tensor) else torch.scalar_tensor(t, dtype=torch.float64, device="cpu")
    return _uniformity(x, t, x.requires_grad and torch.is_grad_enabled())[0]


def _compose_uniformity(backend: str, x: Tensor, t: float, needs_grad: bool, value: Tensor, gradient: Tensor) -> None:
    """`uniformity_forward` from a backend's normalization and cross-entropy kernels."""
    row_count, normalized, norm = len(x), torch.empty_like(x), x.new_empty(len(x), dtype=get_accumulation_dtype(x))
    normalize_forward(backend, x, 1.0, normalized, norm)
    normalized_wide = normalized.to(norm)
    # −t‖a − b‖² = 2t a·b − t‖a‖² − t‖b‖². The squares are 1, or 0 for a zero row.
    penalty = normalized_wide.square().sum(1).mul_(-t)
    scores = check_scores(
        ArgumentValidator("uniformity"),
        normalized * (2 * t),
        normalized,
        penalty,
        exclude_diagonal(row_count, x.device),
    )
    log_sums, means = compute_log_partition(backend, scores, needs_grad)
    log_sums += penalty
    # Shifting by about the result avoids a difference of two large logarithms.
    shift = log_sums.amax() - math.log(row_count - 1)
    value.copy_(shift + ((log_sums - shift).exp().mean() / (row_count - 1)).log())
    if needs_grad:
        # Pair weights are symmetric, so a row's gradient is twice what it gets as the first of a pair.
        # Normalizing removes its radial component, with cancellation error unless that component is already small.
        tangential = torch.addcmul(means, normalized_wide, (means * normalized_wide).sum(1, keepdim=True), value=-1)
        tangential *= (log_sums.softmax(0) * (4 * t * row_count)).unsqueeze(1)
        normalize_backward(backend, x.to(norm), norm, tangential, 1.0, gradient)


@kernel("contrast", outputs=2, sample=sample_rows)
def uniformity_forward(x: Tensor, t: float, needs_grad: bool, value: Tensor, gradient: Tensor) -> None:
    """The value for two rows or more, and its gradient in x if `needs_grad`. The cpp backend has no such kernel."""
    _compose_uniformity("torch", x, t, needs_grad, value, gradient)


def _run_uniformity(backend: str, x: Tensor, t_tensor: Tensor, needs_grad: bool, *outputs: Tensor) -> None:
    t, resolved_backend = float(t_tensor), backends.resolve_backend(backend, x.device, x.dtype)
    if t > FLOAT64_THRESHOLD and x.device.type != "mps":
        results = [output.double() for output in outputs]
        _compose_uniformity("torch", x.double(), t, needs_grad, *results)
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)
    elif resolved_backend.startswith("cpp"):
        _compose_uniformity(backend, x, t, needs_grad, *outputs)
    else:
        uniformity_forward(backend, x, t, needs_grad, *outputs)


@operator(_run_uniformity)
def _uniformity(x: Tensor, t: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty((), dtype=get_accumulation_dtype(x)), x.new_empty(
        x.shape if needs_grad else (0,), dtype=get_accumulation_dtype(x)
    )


_uniformity.register_backward(
    save_for_backward=lambda x, t, needs_grad, value, gradient: (gradient,),
    backward=lambda backend, grad, gradient: (gradient * grad,),
)


def info_nce(anchors: Tensor, keys: Tensor, positives: Tensor, temperature: float | Tensor = 0.2) -> Tensor:
    """The mean cross-entropy of cosine similarity / temperature between each anchor and all keys.

    Args:
        anchors: [B, D].
        keys: [V, D].
        positives: [B] the index of each anchor's positive key.
        temperature: A number, or a tensor of one element, which may require a gradient.

    Returns:
        A scalar, 0 for an empty batch: float32, or float64 for float64 inputs.

    Raises:
        IndexError: A positive is out of range.
        ValueError: `temperature` is not positive and finite.

    Example:
        >>> ops.info_nce(torch.eye(2), torch.eye(2), torch.arange(2), temperature=1.0)
        tensor(0.3133)
    """
    validator = ArgumentValidator("info_nce")
    anchors = normalize(
        validator.check_floats("anchors", anchors, "B D"), 1 / validator.check_positive("temperature", temperature)
    )
    keys = normalize(validator.check_floats("keys", keys, "V D"))
    return compute_mean_cross_entropy(
        check_scores(validator, anchors, keys), validator.check_indices("positives", positives, "B")
    )
