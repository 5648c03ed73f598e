"""One Adam step over many tensors, with the learning rate as a number or as a tensor on their device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsess.ops.runtime.dispatch import kernel
from fastsess.ops.runtime.fusion import get_triton_request

BETAS, EPSILON = (0.9, 0.999), 1e-8


class AdamTensors(NamedTuple):
    """One entry for each parameter."""

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]
    means: Sequence[Tensor]
    squares: Sequence[Tensor]
    steps: Sequence[Tensor]  # 0-dimensional, float32

    @classmethod
    def unflatten(cls, tensors: Sequence[Tensor]) -> "AdamTensors":
        count = len(tensors) // len(cls._fields)
        return cls(*(tuple(tensors[start : start + count]) for start in range(0, len(tensors), count)))


def step_adam(tensors: AdamTensors, learning_rate: Tensor | float, weight_decay: float) -> None:
    """As `torch.optim.Adam`, whose import of torch's compiler takes seconds."""
    torch._foreach_add_(list(tensors.steps), 1)
    arguments = *(tensor for group in tensors for tensor in group), learning_rate, float(weight_decay)
    if isinstance(learning_rate, Tensor):
        update_adam(get_triton_request(tensors.weights[0]), *arguments)
    else:
        update_adam.fallback(*arguments)


@kernel("adam", outputs=1)
def update_adam(*arguments: Any) -> None:
    """Takes a flat `AdamTensors`, whose steps are already incremented, the learning rate and the weight decay."""
    *tensors, learning_rate, weight_decay = arguments
    weights, grads, means, squares, steps = map(list, AdamTensors.unflatten(tensors))
    fused: Any = torch.ops.aten._fused_adam_.tensor_lr if isinstance(learning_rate, Tensor) else torch._fused_adam_
    options = {"beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON, "amsgrad": False, "maximize": False}
    fused(weights, grads, means, squares, [], steps, lr=learning_rate, weight_decay=weight_decay, **options)
