"""Compares a kernel with its PyTorch fallback before `auto` first uses it in a configuration."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastsess.errors import BackendError
from fastsess.ops.runtime import backends, verification_cache
from fastsess.ops.runtime.sampling import Sampler

if TYPE_CHECKING:
    from fastsess.ops.runtime.dispatch import Kernel

# The largest error allowed, relative to an output's largest magnitude: a few roundings of the call's narrowest format.
# float32 results are also sums of thousands of terms, which the two implementations add in different orders.
RELATIVE_TOLERANCES = {torch.bfloat16: 2.0**-5, torch.float16: 2.0**-7, torch.float32: 2.0**-12}
TF32_TOLERANCE = RELATIVE_TOLERANCES[torch.float16]  # both have 10 fraction bits
# An output far below the call's scale, or with few elements, may be small by cancellation: it is measured on the scale.
MIN_RELATIVE_MAGNITUDE = 1e-4
MIN_ELEMENT_COUNT = 16
MAX_TILE_ROWS = 128

Configuration = tuple[Any, ...]
_failures: dict[tuple["Kernel", str, torch.device, Configuration], str] = {}  # "" for a check that passed
_listeners: list[Callable[[str], None]] = []


@contextlib.contextmanager
def report_checks(listener: Callable[[str], None]) -> Iterator[None]:
    """Call `listener` with a kernel's name before each check that is not cached. Such a check compiles the kernel."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def get_configuration(arguments: Sequence[Any]) -> Configuration:
    """What selects compiled code: dtypes, widths, absent or empty tensors, integers, flags and the tile's height.

    The first dimension of a tensor counts rows, which vary from call to call. Launchers choose a tile by the power of
    two that covers the rows of the first argument.
    """
    row_count = arguments[0].shape[0]
    fields: list[Any] = [_uses_tf32(), (min(row_count, MAX_TILE_ROWS) - 1).bit_length()]
    for argument in arguments:
        if isinstance(argument, Tensor):
            fields.append((argument.dtype, argument.numel() == 0, *tuple(argument.shape)[1:]))
        elif not isinstance(argument, float):
            fields.append(argument)
    return tuple(fields)


def _uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_verified(kernel: "Kernel", backend: str, module: ModuleType, arguments: Sequence[Any]) -> bool:
    """Whether the kernel passes its check for these arguments. Memory is consulted first, then the disk."""
    key = (kernel, backend, arguments[0].device, get_configuration(arguments))
    if (failure := _failures.get(key)) is None:
        failure = verification_cache.read_result(_get_disk_key(kernel, backend, module, arguments))
        if failure is None:
            for listener in _listeners:
                listener(kernel.name)
            failure = check_kernel(kernel, backend, module, arguments)
        is_first_failure = failure and kernel.name not in get_failed_kernels(backend)
        _failures[key] = failure
        if is_first_failure:
            backends.warn_once(
                f"the {backend} kernel {kernel.name} failed its check on {arguments[0].device} with "
                f"{arguments[0].dtype}, so fastsess uses its fallback for such calls, which is slower: {failure}"
            )
    return not failure


def get_failed_kernels(backend: str = "triton") -> set[str]:
    """The kernels that `auto` has replaced by a fallback in this process. A fallback may read values back."""
    return {kernel.name for (kernel, name, *_), failure in _failures.copy().items() if failure and name == backend}


def _get_disk_key(kernel: "Kernel", backend: str, module: ModuleType, arguments: Sequence[Any]) -> tuple[Any, ...]:
    environment = verification_cache.describe_environment(module, arguments[0].device)
    return kernel.name, backend, environment, get_configuration(arguments)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_kernel(kernel: "Kernel", backend: str, module: ModuleType, arguments: Sequence[Any]) -> str:
    """Run the kernel and its fallback on a sample for `arguments`. Return the failure, or "" if they agree.

    The result is stored on disk unless it may not recur: an exception, whose cause can be a full disk, or a mismatch
    on the caller's own values.
    """
    device = arguments[0].device
    if _is_capturing(device):
        raise BackendError(
            f"the {backend} kernel {kernel.name} has not been checked for these arguments, and a check cannot run "
            "during CUDA graph capture; run the same call once before capturing"
        )
    sampler = Sampler()
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        sample = arguments if kernel.sample is None else kernel.sample(sampler, *arguments)
        actual, expected = ([a.clone() if isinstance(a, Tensor) else a for a in sample] for _ in range(2))
        try:
            getattr(module, kernel.name)(*actual)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers, linkers and drivers share no exception class
            return f"{type(error).__name__}: {error}"
        kernel.run_fallback(expected)
        scale = 1.0 if kernel.sample else max(map(_get_magnitude, expected[-kernel.outputs :]))
        mismatch = _find_mismatch(actual, expected, scale, sampler.has_near_ties)
    if not backend.startswith("cpp") and (kernel.sample or not mismatch):
        verification_cache.write_result(_get_disk_key(kernel, backend, module, arguments), mismatch)
    return mismatch


def _get_magnitude(argument: Any) -> float:
    """The largest finite magnitude of a floating-point tensor, and 0 for anything else."""
    has_floats = isinstance(argument, Tensor) and argument.is_floating_point() and argument.numel()
    return float(argument.nan_to_num(0, 0, 0).abs().max()) if has_floats else 0.0


def _get_tolerance(arguments: list[Any]) -> float:
    """A dtype passed as an argument counts too: it is the precision in which the kernel multiplies."""
    dtypes = [a.dtype if isinstance(a, Tensor) else a for a in arguments if isinstance(a, Tensor | torch.dtype)]
    return max(TF32_TOLERANCE if _uses_tf32() else 0.0, *(RELATIVE_TOLERANCES.get(dtype, 0.0) for dtype in dtypes))


def _find_mismatch(actual: list[Any], expected: list[Any], scale: float, has_near_ties: bool) -> str:
    """Inputs are compared as well as outputs, which reveals a write out of bounds into one of them."""
    tolerance = _get_tolerance(expected)
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(reference, Tensor):
            continue
        if reference.is_floating_point():
            magnitude = _get_magnitude(reference)
            if magnitude < MIN_RELATIVE_MAGNITUDE * scale or reference.numel() < MIN_ELEMENT_COUNT:
                magnitude = max(magnitude, scale)
            max_error, allowed_count = tolerance * magnitude, 0
            matches = torch.isclose(result.float(), reference.float(), rtol=0, atol=max_error, equal_nan=True)
        else:
            matches, allowed_count = result == reference, 2 + reference.numel() // 50 if has_near_ties else 0
        if (mismatch_count := int((~matches).sum())) > allowed_count:
            return f"argument {index} differs from the fallback's in {mismatch_count} of {reference.numel()} elements"
    return ""
