"""Argument checks shared by the ops."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class ArgumentValidator:
    """Validates the arguments of one op call. A layout such as "B D" names the sizes that must agree."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.sizes: dict[str, int] = {}
        self.device: torch.device | None = None
        self.dtype: torch.dtype | None = None

    def check_floats(self, name: str, tensor: Tensor, layout: str) -> Tensor:
        """Return `tensor` in the call's common dtype. Under autocast that is float32 on CPU and autocast's on GPU."""
        self._check_tensor(name, tensor, layout, _FLOAT_DTYPES, "a floating-point")
        device = tensor.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
            tensor = tensor.to(torch.float32 if device == "cpu" else torch.get_autocast_dtype(device))
        if self.dtype is None:
            self.dtype = tensor.dtype
        elif tensor.dtype != self.dtype:
            raise TypeError(f"{self.op}: {name} has dtype {tensor.dtype}, but earlier arguments have {self.dtype}")
        return tensor

    def cast_to_accumulation_dtype(self, name: str, tensor: Tensor, layout: str) -> Tensor:
        """Accept any floating-point dtype, and cast to the call's accumulation dtype."""
        self._check_tensor(name, tensor, layout, _FLOAT_DTYPES, "a floating-point")
        return tensor.to(torch.float64 if self.dtype == torch.float64 else torch.float32)

    def check_constants(self, name: str, tensor: Tensor, layout: str) -> Tensor:
        converted = self.cast_to_accumulation_dtype(name, tensor, layout)
        self._reject_derivative(name, tensor)
        return converted

    def check_scalar(self, name: str, value: float | Tensor) -> float | Tensor:
        """A number as a float, or a tensor of one element as a 0-d tensor that keeps its derivatives."""
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"{self.op}: {name} must have one element, got shape {list(value.shape)}")
            return value.reshape(())
        try:
            return float(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.op}: {name} must be a number, got {value!r}") from error

    def check_constant_scalar(self, name: str, value: float | Tensor) -> float | Tensor:
        if isinstance(value, Tensor):
            self._reject_derivative(name, value)
        return self.check_scalar(name, value)

    def _reject_derivative(self, name: str, tensor: Tensor) -> None:
        if tensor.requires_grad or (is_forward_ad_active() and forward_ad.unpack_dual(tensor).tangent is not None):
            raise ValueError(f"{self.op}: {name} is a constant and gets no gradient; detach it")

    def check_indices(self, name: str, tensor: Tensor, layout: str) -> Tensor:
        self._check_tensor(name, tensor, layout, _INTEGER_DTYPES, "an integer")
        return tensor.long()

    def check_offsets(self, name: str, tensor: Tensor, segment_count: int | None = None) -> Tensor:
        tensor = self.check_indices(name, tensor, name)
        if tensor.shape[0] == 0 or (segment_count is not None and tensor.shape[0] != segment_count + 1):
            raise ValueError(f"{self.op}: {name} needs one entry per session plus one, got shape {list(tensor.shape)}")
        return tensor

    def check_integer(self, name: str, value: int) -> int:
        """A Python or NumPy integer, as a Python integer."""
        if isinstance(value, int | torch.SymInt):
            return value
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{self.op}: {name} must be an integer, got {value!r}")
        return int(value)

    def check_positive(self, name: str, value: float | Tensor) -> float | Tensor:
        value = self.check_scalar(name, value)
        if isinstance(value, Tensor):
            require((value > 0) & (value < math.inf), ValueError, f"{self.op}: {name} must be positive and finite")
        elif not 0 < value < math.inf:
            raise ValueError(f"{self.op}: {name} must be positive and finite, got {value}")
        return value

    def _check_tensor(self, name: str, tensor: Tensor, layout: str, dtypes: tuple[torch.dtype, ...], kind: str) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{self.op}: {name} must have {kind} dtype, got {tensor.dtype}")
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise ValueError(f"{self.op}: {name} is on device {tensor.device}, but earlier arguments on {self.device}")
        dimensions = layout.split()
        if tensor.dim() != len(dimensions) or any(
            self.sizes.setdefault(dimension, size) != size
            for dimension, size in zip(dimensions, tensor.shape, strict=True)
        ):
            expected = ", ".join(f"{n}={self.sizes[n]}" if n in self.sizes else n for n in dimensions)
            raise ValueError(f"{self.op}: {name} must have shape [{expected}], got {list(tensor.shape)}")


def is_forward_ad_active() -> bool:
    """Whether a `forward_ad.dual_level` is open, as it is inside `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def require(condition: Tensor, error_type: type[Exception], message: str) -> None:
    """Raise on the CPU. On a GPU, or while torch.compile traces, emit an assertion that does not synchronize."""
    if not condition.is_cpu or torch.compiler.is_dynamo_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise error_type(message)


def require_positive(name: str, tensor: Tensor) -> None:
    values: Any = tensor.detach().numpy() if tensor.is_cpu else tensor  # NumPy is faster on small arrays
    valid = ((values > 0) & (values < math.inf)).all()
    require(torch.as_tensor(valid), ValueError, f"{name} must be positive and finite")


def require_in_range(name: str, indices: Tensor | None, size: int) -> None:
    if indices is None or indices.numel() == 0:
        return
    if indices.device.type != "cpu":
        require(((indices >= 0) & (indices < size)).all(), IndexError, f"{name} is out of range")
        return
    values = indices.numpy()  # NumPy is faster on small arrays
    low, high = values.min(), values.max()
    if low < 0 or high >= size:
        raise IndexError(f"{name} contains {low if low < 0 else high}, out of range for size {size}")


def require_offsets(name: str, offsets: Tensor, total: int) -> None:
    values: Any = offsets.numpy() if offsets.device.type == "cpu" else offsets  # NumPy is faster on small arrays
    valid = (values[0] == 0) & (values[-1] == total) & (values[1:] >= values[:-1]).all()
    message = f"{name} must be non-decreasing with {name}[0] == 0 and {name}[-1] == {total}"
    require(torch.as_tensor(valid), IndexError, message)
