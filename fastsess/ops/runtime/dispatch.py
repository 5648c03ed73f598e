"""Op dispatch: one kernel per backend, wrapped in an operator that torch can trace and differentiate.

A kernel has one name and one signature on every backend: inputs, then the outputs that it fills.
Its tensors are contiguous and are on one device, and its indices are int64 and in range.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastsess.errors import BackendError
from fastsess.ops.runtime import backends, native, verification
from fastsess.ops.runtime.checks import is_forward_ad_active
from fastsess.ops.runtime.sampling import SampleFunction

# A fallback's temporaries hold about this many elements at a time.
CHUNK_ELEMENTS = 1 << 22
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_REFERENCE_HINT = "the functions in fastsess.ops.reference support every kind of derivative"
_library = torch.library.Library("fastsess", "DEF")
_import_module = functools.cache(importlib.import_module)
_recorders: list[list[tuple["Kernel", tuple[Any, ...]]]] = []


def get_accumulation_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which sums over `x` are accumulated."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def get_row_chunks(rows: int, row_elements: int) -> list[slice]:
    step = max(1, CHUNK_ELEMENTS // max(1, row_elements))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class Kernel:
    """Runs the function of the fallback's name in csrc/, in kernels/<stem>.py, or the fallback itself.

    The first argument decides the device and dtype. The last `outputs` arguments are written.
    A GPU module may define `get_<name>_unsupported_reason(*arguments) -> str | None` to reject some sizes.

    Before `auto` first uses a GPU kernel in a configuration (see `verification.get_configuration`), it compares the
    kernel with the fallback on `sample(sampler, *arguments)`. That function gets a `sampling.Sampler` and the real
    arguments, and returns small valid ones of the same configuration, outputs included. `sampling.sample_rows` suits
    a kernel without index inputs. With no `sample`, the check runs on copies of the real arguments. Either way the two
    runs start from equal outputs and must end with equal outputs, so a kernel may update a tensor in place. A value
    that changes from call to call must be a float or a tensor: each value of an integer is a new configuration.
    """

    fallback_call_count: ClassVar[int] = 0  # over all kernels and threads

    def __init__(
        self,
        fallback: Callable[..., None],
        stem: str,
        outputs: int,
        has_cuda_kernel: bool = False,
        sample: SampleFunction | None = None,
    ) -> None:
        self.fallback, self.name = fallback, fallback.__name__
        self.stem, self.outputs, self.has_cuda_kernel, self.sample = stem, outputs, has_cuda_kernel, sample

    def __call__(self, request: str, *arguments: Any) -> None:
        first = arguments[0]
        backend = backends.resolve_backend(request, first.device, first.dtype, self.has_cuda_kernel)
        if _recorders:
            _recorders[-1].append((self, arguments))
            self.run_fallback(arguments)
        elif backend.startswith("cpp"):
            getattr(native.load_module(backend.removeprefix("cpp:")), self.name)(*arguments)
        elif backend == "torch" or not self._run_on_gpu(backend, request, arguments):
            Kernel.fallback_call_count += 1
            self.run_fallback(arguments)

    def _load_module(self, backend: str) -> ModuleType:
        if backend.startswith("cpp"):
            return native.load_module(backend.removeprefix("cpp:"))
        return _import_module("fastsess.ops.runtime.cuda" if backend == "cuda" else f"fastsess.kernels.{self.stem}")

    def _get_unsupported_reason(self, module: ModuleType, arguments: Sequence[Any]) -> str | None:
        get_reason = getattr(module, f"get_{self.name}_unsupported_reason", None)
        return get_reason(*arguments) if get_reason else None

    def _run_on_gpu(self, backend: str, request: str, arguments: tuple[Any, ...]) -> bool:
        first, module = arguments[0], self._load_module(backend)
        reason = self._get_unsupported_reason(module, arguments)
        if reason and request == backend:
            raise BackendError(f"the {backend} backend does not support this call: {reason}")
        is_automatic = not request.startswith(backend) and backend in backends.PREFERRED_BACKENDS[first.device.type]
        with torch.cuda.device_of(first):
            if not reason and (not is_automatic or verification.is_verified(self, backend, module, arguments)):
                getattr(module, self.name)(*arguments)
                return True
        has_triton_fallback = (
            backend == "cuda" and backends.resolve_backend("auto", first.device, first.dtype, False) == "triton"
        )
        return has_triton_fallback and self._run_on_gpu("triton", request, arguments)

    def check(self, backend: str, arguments: Sequence[Any]) -> str | None:
        """`verification.check_kernel`'s result, or None if the backend does not support these arguments."""
        module = self._load_module(backend)
        if not hasattr(module, self.name) or self._get_unsupported_reason(module, arguments):
            return None
        with torch.cuda.device_of(arguments[0]):
            return verification.check_kernel(self, backend, module, arguments)

    def run_fallback(self, arguments: Sequence[Any]) -> None:
        """Fallbacks compute in float32 or float64, regardless of the input dtypes and autocast."""
        upcast_arguments = [a.float() if isinstance(a, Tensor) and a.dtype in _HALF_DTYPES else a for a in arguments]
        with torch.autocast(arguments[0].device.type, enabled=False):
            self.fallback(*upcast_arguments)
        for out, result in zip(arguments[-self.outputs :], upcast_arguments[-self.outputs :], strict=True):
            if result is not out:
                out.copy_(result)


def kernel(
    stem: str, outputs: int, has_cuda_kernel: bool = False, sample: SampleFunction | None = None
) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel by writing its PyTorch fallback."""
    return functools.partial(Kernel, stem=stem, outputs=outputs, has_cuda_kernel=has_cuda_kernel, sample=sample)


@contextlib.contextmanager
def record_calls() -> Iterator[list[tuple[Kernel, tuple[Any, ...]]]]:
    """Collect kernel calls and run them on fallbacks, in every thread: autograd runs a GPU backward pass in another."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


class Operator:
    """`torch.ops.fastsess.<name>(backend, *inputs)`: allocates outputs, then `run(backend, *inputs, *outputs)`.

    `allocate` gives the name, the schema and the shapes for tracing. Checks that read a tensor's values belong
    in `run`, which torch.compile does not trace.
    """

    def __init__(self, allocate: Callable[..., Any], run: Callable[..., None]) -> None:
        self.name = name = allocate.__name__.lstrip("_")
        self.is_differentiable = False

        def compute(request: str, *inputs: Any) -> Any:
            inputs = tuple(a.contiguous() if isinstance(a, Tensor) else a for a in inputs)
            outputs = allocate(*inputs)
            run(request, *inputs, *(outputs if isinstance(outputs, tuple) else (outputs,)))
            return outputs

        _library.define(f"{name}(str backend, {torch.library.infer_schema(allocate, mutates_args=())[1:]}")
        _library.impl(name, compute, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.fastsess, name).default
        torch.library.register_fake(self.op, lambda _request, *inputs: allocate(*inputs), lib=_library)

    def __call__(self, *inputs: Any) -> Any:
        # torch gives a custom operator's outputs a zero tangent, without an error.
        if is_forward_ad_active() and self.is_differentiable and any(map(_may_have_tangent, inputs)):
            raise NotImplementedError(
                f"fastsess::{self.name} has no forward-mode derivative (torch.func.jvp, forward_ad); {_REFERENCE_HINT}"
            )
        return self.op(backends.get_requested_backend(), *inputs)

    def register_backward(
        self, save_for_backward: Callable[..., tuple[Any, ...]], backward: Callable[..., tuple[Any, ...]]
    ) -> None:
        """Make the first output differentiable, once.

        `save_for_backward(*inputs, *outputs)` selects what the backward pass needs.
        `backward(backend, grad, *saved)` returns the gradients of the leading inputs.
        """

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            outputs = output if isinstance(output, tuple) else (output,)
            saved = save_for_backward(*inputs[1:], *outputs)
            ctx.request, ctx.inputs = inputs[0], len(inputs)
            save_arguments(ctx, saved)
            ctx.mark_non_differentiable(*outputs[1:])
            ctx.set_materialize_grads(False)

        def compute_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
            reject_double_backward(self.name)
            saved = get_saved_arguments(ctx)
            leading = (None, *(() if grad is None else backward(ctx.request, grad, *saved)))
            return leading + (None,) * (ctx.inputs - len(leading))

        torch.library.register_autograd(self.op, compute_gradients, setup_context=setup_context, lib=_library)
        self.is_differentiable = True


def save_arguments(ctx: Any, arguments: Sequence[Any]) -> None:
    """`ctx.save_for_backward` for a mix of tensors and other values."""
    ctx.constants = [None if isinstance(value, Tensor) else value for value in arguments]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in arguments))


def get_saved_arguments(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]


def reject_double_backward(name: str) -> None:
    """`once_differentiable` is not enough: it raises only if the incoming gradient itself requires a gradient."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"cannot differentiate twice through fastsess::{name} (create_graph=True); {_REFERENCE_HINT}"
        )


def _may_have_tangent(value: Any) -> bool:
    """Under nested transforms an outer tangent is not visible, so every tensor that torch.func has wrapped counts."""
    return isinstance(value, Tensor) and (
        torch._C._functorch.is_gradtrackingtensor(value) or forward_ad.unpack_dual(value).tangent is not None
    )


def operator(run: Callable[..., None]) -> Callable[[Callable[..., Any]], Operator]:
    """Declare an operator by writing the function that allocates its outputs."""
    return functools.partial(Operator, run=run)
