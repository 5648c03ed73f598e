"""A linear layer for many rows and small weight matrices, a shape at which BLAS libraries underuse the device."""

import torch
from torch import Tensor, nn

from fastsess.ops.runtime import backends
from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import kernel, operator
from fastsess.ops.runtime.fusion import Fusion, get_operand_dtype, uses_triton
from fastsess.ops.runtime.sampling import Sampler

MIN_ROWS = 192  # fewer do not amortize packing the weights
MIN_OUTPUTS = 16  # fewer leave SIMD lanes unused
MAX_WEIGHTS = 1 << 17  # more do not fit in the cache
MAX_GPU_ROWS = 1 << 14  # with more, cuBLAS gains more from splitting the weight gradient than its launches cost


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [..., D], weight [E, D] and bias [E]. Calls `F.linear` itself where no kernel is faster."""
    if _should_use_triton(x, weight):
        dtype = get_operand_dtype(x)
        return fused_linear(x.reshape(-1, x.shape[-1]), weight, bias, dtype, dtype).view(*x.shape[:-1], len(weight))
    if not _should_use_cpp(x, weight):
        return nn.functional.linear(x, weight, bias)
    validator = ArgumentValidator("linear")
    rows, weight = validator.check_floats("x", x.flatten(0, -2), "N D"), validator.check_floats("weight", weight, "E D")
    out = _linear(rows, weight, None if bias is None else validator.check_floats("bias", bias, "E"))
    return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])


def _should_use_triton(x: Tensor, weight: Tensor) -> bool:
    """Only in training, since the kernel saves the launches of the backward pass and of autocast."""
    if not (torch.is_grad_enabled() and weight.requires_grad and uses_triton(x)):
        return False
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or weight.numel() > MAX_WEIGHTS:
        return False
    return len(weight) >= MIN_OUTPUTS and 0 < x.numel() <= MAX_GPU_ROWS * weight.shape[1]


def compute_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, out_dtype: torch.dtype
) -> Tensor:
    """`F.linear` for x [N, D], with x and weight rounded to `dtype` and the sums in float32."""
    out = x.to(dtype).float() @ weight.to(dtype).float().T
    return (out if bias is None else out + bias).to(out_dtype)


fused_linear = Fusion(
    compute_linear, lambda x, weight, *rest: x.new_empty(len(x), len(weight), dtype=rest[-1]), "dense", 3
)


def _should_use_cpp(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    if weight.dim() != 2 or len(weight) < MIN_OUTPUTS or not 0 < weight.numel() <= MAX_WEIGHTS:
        return False
    if x.numel() < MIN_ROWS * weight.shape[1]:
        return False
    return backends.resolve_backend(backends.get_requested_backend(), "cpu", x.dtype).startswith("cpp")


def _sample_arguments(sampler: Sampler, *arguments: Tensor | None) -> list[Tensor | None]:
    return [sampler.draw_like(argument, keep_rows=True) for argument in arguments]


@kernel("linear", outputs=1, sample=_sample_arguments)
def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    out.copy_(nn.functional.linear(x, weight, bias))


@kernel("linear", outputs=3, sample=_sample_arguments)
def linear_backward(x: Tensor, weight: Tensor, grad: Tensor, dx: Tensor, dweight: Tensor, dbias: Tensor) -> None:
    torch.mm(grad, weight, out=dx)
    torch.mm(grad.T, x, out=dweight)
    torch.sum(grad, 0, out=dbias)


@operator(linear_forward)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@operator(linear_backward)
def _linear_backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(weight.shape), x.new_empty(weight.shape[0])


_linear.register_backward(
    save_for_backward=lambda x, weight, bias, out: (x, weight, bias is not None),
    backward=lambda backend, grad, x, weight, has_bias: _linear_backward.op(backend, x, weight, grad)[: 2 + has_bias],
)
