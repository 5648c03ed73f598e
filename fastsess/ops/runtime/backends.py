"""Backend selection by request, device and dtype."""

import contextlib
import functools
import importlib.util
import os
import shutil
import threading
import warnings
from collections.abc import Iterator

import torch

from fastsess.errors import BackendError, InputError
from fastsess.ops.runtime import native

BACKENDS = ("auto", "torch", "cpp", "triton", "cuda")
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
# A request with this suffix falls back to `auto` in ops that lack the requested backend.
FALLBACK_SUFFIX = "?"
# What `auto` tries on each device type, in order, before it falls back to "torch".
PREFERRED_BACKENDS = {"cpu": ("cpp",), "cuda": ("cuda", "triton")}
MIN_COMPUTE_CAPABILITY = (8, 0)  # the kernels use bfloat16 and tf32
_GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _validate_name(name: str) -> str:
    if name not in BACKENDS and name not in [f"cpp:{instruction_set}" for instruction_set in INSTRUCTION_SETS]:
        raise InputError(
            f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}, or cpp:{'|'.join(INSTRUCTION_SETS)}"
        )
    return name


class _BackendRequest(threading.local):
    def __init__(self) -> None:
        self.name = _validate_name(os.environ.get("FASTSESS_BACKEND") or "auto")


_request = _BackendRequest()


def get_requested_backend() -> str:
    return _request.name


@contextlib.contextmanager
def _set_request(name: str) -> Iterator[None]:
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that forces a backend on the calling thread.

    A backward pass uses the backend of its forward pass. An op that the backend does not support raises `BackendError`.

    Args:
        name: "auto", "torch", "cpp", "triton" or "cuda"; "cpp:baseline", "cpp:avx2" and "cpp:avx512" also fix the
            instruction set.

    Raises:
        InputError: `name` is not a backend.

    Example:
        >>> import fastsess
        >>> with fastsess.backend("torch"):
        ...     ops.normalize(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """
    return _set_request(_validate_name(name))


def allow_backend_fallback() -> contextlib.AbstractContextManager[None]:
    """Apply a forced backend only to the ops that implement it, so that a complete model can run under it."""
    return _set_request(get_requested_backend().rstrip(FALLBACK_SUFFIX) + FALLBACK_SUFFIX)


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _get_gpu_unsupported_reason(family: str, device: torch.device) -> str | None:
    if torch.version.hip:
        return "the kernels are written for NVIDIA GPUs, and this is a ROCm build of torch"
    if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        return "it needs compute capability {}.{} or later, and this GPU has {}.{}".format(
            *MIN_COMPUTE_CAPABILITY, *capability
        )
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # as in triton.runtime.build
    if family == "triton" and not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found; install one or set CC"
    return None


def get_unsupported_reason(name: str, device: torch.device | str, dtype: torch.dtype) -> str | None:
    """Return why backend `name` does not support `device` and `dtype`, or None if it does."""
    family, _, instruction_set = name.partition(":")
    device = torch.device(device)
    if family == "torch":
        return None
    if family == "cpp":
        if not native.get_instruction_sets():
            return native.NOT_BUILT
        if instruction_set and instruction_set not in native.get_instruction_sets():
            return f"this processor has no {instruction_set}"
        if device.type != "cpu" or dtype != torch.float32:
            return f"it supports float32 on the CPU, not {dtype} on {device}"
        return None
    if family == "triton" and not _is_installed("triton"):
        return "Triton is not installed"
    if family == "cuda" and not _is_installed("fastsess._cuda"):
        return "the CUDA kernel is not built; put nvcc on PATH and reinstall fastsess"
    interpreted = family == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return f"it needs tensors on a CUDA device, not on {device}"
    if dtype not in _GPU_DTYPES:
        return f"it supports float32, bfloat16 or float16, not {dtype}"
    return None if interpreted else _get_gpu_unsupported_reason(family, device)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _resolve_auto(device: torch.device, dtype: torch.dtype, has_cuda_kernel: bool) -> str:
    preferred = [name for name in PREFERRED_BACKENDS.get(device.type, ()) if name != "cuda" or has_cuda_kernel]
    for name in preferred:
        if get_unsupported_reason(name, device, dtype) is None:
            return name
    # Querying float32 separates an unsupported machine, which needs a warning, from an unsupported dtype.
    if preferred and (reason := get_unsupported_reason(preferred[-1], device, torch.float32)):
        warn_once(f"fastsess runs on plain PyTorch on {device.type}, which is slower: {reason}")
    return "torch"


@functools.cache
def resolve_backend(request: str, device: torch.device | str, dtype: torch.dtype, has_cuda_kernel: bool = False) -> str:
    """Return the backend that handles `request`; "cpp" is returned with its instruction set, as in "cpp:avx2"."""
    name = request.rstrip(FALLBACK_SUFFIX)
    if name == "cuda" and not has_cuda_kernel:
        if name == request:
            raise BackendError("the cuda backend does not support this call: only propagate has a CUDA C++ kernel")
        name = "auto"
    if name == "auto":
        name = _resolve_auto(torch.device(device), dtype, has_cuda_kernel)
    if reason := get_unsupported_reason(name, device, dtype):
        raise BackendError(f"the {name} backend does not support this call: {reason}")
    return f"cpp:{native.get_instruction_sets()[0]}" if name == "cpp" else name
