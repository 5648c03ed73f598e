"""Small PyTorch functions that run as one forward and one backward kernel, to save launches and passes over memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsess.ops.runtime import backends
from fastsess.ops.runtime.checks import is_forward_ad_active
from fastsess.ops.runtime.dispatch import Kernel, get_saved_arguments, reject_double_backward, save_arguments

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CPP_DTYPES = (torch.float32, torch.int64, torch.int16)


def uses_triton(x: Tensor) -> bool:
    """Whether the requested backend resolves to Triton for `x`. torch.compile fuses the PyTorch function itself."""
    if torch.compiler.is_compiling():
        return False
    return backends.resolve_backend(backends.get_requested_backend(), x.device, x.dtype) == "triton"


def uses_cpp(*inputs: Any) -> bool:
    """Whether the requested backend resolves to C++ for a kernel that is called directly, not through an `Operator`.

    Such a kernel reads memory, so it takes no tensor subclass, as tracing creates, and no `torch.func` wrapper.
    """
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or is_forward_ad_active():
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    for x in inputs:
        if isinstance(x, Tensor) and not (type(x) in _PLAIN_TYPES and x.is_cpu and x.dtype in _CPP_DTYPES):
            return False
    return backends.resolve_backend(backends.get_requested_backend(), "cpu", inputs[0].dtype).startswith("cpp")


def get_triton_request(x: Tensor) -> str:
    """Return the backend request for a kernel that has no C++ implementation: "torch" unless it takes Triton."""
    return backends.get_requested_backend() if uses_triton(x) else "torch"


def get_operand_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a GPU multiplies `x` by a matrix."""
    return torch.get_autocast_dtype("cuda") if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype


class Fusion:
    """`function(*inputs) -> Tensor`, whose first `gradient_count` inputs are differentiable or None.

    For each of `families`, `kernels/<stem>.py` or `csrc/cpu/<stem>.h` defines `<stem>_forward(*inputs, out)` and
    `<stem>_backward(*inputs, grad, *gradients)`. `function` and its autograd are the fallbacks of both. Triton's inputs
    may mix float32 and half precision: it converts in registers, so autocast adds no launch. Only C++ checks indices.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        allocate: Callable[..., Tensor],
        stem: str,
        gradient_count: int,
        families: tuple[str, ...] = ("triton",),
    ) -> None:
        def forward(*arguments: Any) -> None:
            arguments[-1].copy_(function(*arguments[:-1]))

        def backward(*arguments: Any) -> None:
            *inputs, grad = arguments[:-gradient_count]
            leaves = [None if x is None else x.detach().requires_grad_() for x in inputs[:gradient_count]]
            with torch.enable_grad():
                function(*leaves, *inputs[gradient_count:]).backward(grad)
            for leaf, gradient in zip(leaves, arguments[-gradient_count:], strict=True):
                if leaf is not None and gradient is not None:
                    gradient.copy_(leaf.grad)

        forward.__name__, backward.__name__ = f"{stem}_forward", f"{stem}_backward"
        self.function, self.allocate, self.gradient_count = function, allocate, gradient_count
        self.has_cpp_kernel, self.has_triton_kernel = "cpp" in families, "triton" in families
        self.forward, self.backward = Kernel(forward, stem, 1, False), Kernel(backward, stem, gradient_count, False)

    def __call__(self, *inputs: Any) -> Tensor:
        if not ((self.has_cpp_kernel and uses_cpp(*inputs)) or (self.has_triton_kernel and uses_triton(inputs[0]))):
            return self.function(*inputs)
        return _FusedFunction.apply(self, *(x.contiguous() if isinstance(x, Tensor) else x for x in inputs))


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fusion: Fusion, *inputs: Any) -> Tensor:
        out = fusion.allocate(*inputs)
        ctx.fusion, ctx.request = fusion, backends.get_requested_backend()
        save_arguments(ctx, inputs)
        fusion.forward(ctx.request, *inputs, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fusion = ctx.fusion
        reject_double_backward(fusion.forward.stem)
        inputs = get_saved_arguments(ctx)
        gradients = [None if x is None else torch.empty_like(x) for x in inputs[: fusion.gradient_count]]
        fusion.backward(ctx.request, *inputs, grad.contiguous(), *gradients)
        return None, *gradients, *[None] * (len(inputs) - len(gradients))
