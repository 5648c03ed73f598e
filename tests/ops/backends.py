"""Every backend, instruction set and dtype that this machine can run."""

import contextlib
from typing import NamedTuple

import pytest
import torch

import fastsess
from fastsess import ops
from fastsess.ops import reference
from fastsess.ops.runtime import backends
from tests.ops import tolerance

# Triton's interpreter gets bfloat16 arithmetic wrong, unless the plugin `tests.ops.gpu_rounding` is loaded.
INTERPRETED_DTYPES = [torch.float32, torch.float16]


class Backend(NamedTuple):
    name: str
    device: str
    dtype: torch.dtype

    def __str__(self):
        device_suffix = "" if self.device == "cpu" else "-gpu"
        return f"{self.name.replace(':', '_')}{device_suffix}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    @contextlib.contextmanager
    def force(self):
        """Forces this backend, and has torch fill new tensors with NaN, to expose unwritten elements."""
        with fastsess.backend(self.name):
            was_deterministic = torch.are_deterministic_algorithms_enabled()
            torch.use_deterministic_algorithms(True, warn_only=True)
            try:
                yield self
            finally:
                torch.use_deterministic_algorithms(was_deterministic)

    def move_inputs(self, inputs):
        return tolerance.move_inputs(inputs, self.device, self.dtype)

    def run(self, op, inputs):
        return getattr(ops, op)(**self.move_inputs(inputs))

    def compute_results(self, op, inputs):
        """An op's values and gradients, by name."""
        return tolerance.compute_value_and_gradients(getattr(ops, op), self.move_inputs(inputs))

    def run_reference(self, op, inputs):
        """The float64 reference, on the inputs as this dtype rounds them."""
        return getattr(reference, op)(**tolerance.move_inputs(self.move_inputs(inputs), self.device, torch.float64))

    def assert_matches(self, op, inputs, prepare=dict):
        """Assert that an op's value and gradients are within tolerance. Gradients also pass through `prepare`."""

        def bind_op(module):
            return lambda **arguments: getattr(module, op)(**prepare(**arguments))

        tolerance.assert_equivalent(bind_op(ops), bind_op(reference), inputs, self.device, self.dtype)


def list_available_backends(with_cuda_kernel=False):
    options = [Backend("torch", "cpu", torch.float32), Backend("torch", "cpu", torch.bfloat16)]
    options += [Backend(f"cpp:{level}", "cpu", torch.float32) for level in backends.INSTRUCTION_SETS]
    options += [Backend("triton", "cpu", dtype) for dtype in INTERPRETED_DTYPES]
    if torch.cuda.is_available():
        names = ["torch", "triton", "cuda"] if with_cuda_kernel else ["torch", "triton"]
        dtypes = (torch.float32, torch.bfloat16, torch.float16)
        options += [Backend(name, "cuda", dtype) for name in names for dtype in dtypes]
    return [option for option in options if backends.get_unsupported_reason(*option) is None]


def require_backend(condition):
    """Marks a test for the backends that meet a condition."""
    return pytest.mark.backends(condition=condition)


def large(*values):
    """Parameters that Triton's interpreter skips."""
    return pytest.param(*values, marks=pytest.mark.large)


on_cpu = require_backend(lambda backend: backend.device == "cpu")
in_float32 = require_backend(lambda backend: backend.dtype == torch.float32)
not_interpreted = require_backend(lambda backend: not backend.interpreted)
# torch's handling of an operator is the same for every instruction set and dtype.
one_per_family = require_backend(
    lambda backend: backend.dtype == torch.float32 and backend.name not in ("cpp:avx2", "cpp:avx512")
)
# On a GPU, atomic additions may run in any order.
deterministic = require_backend(lambda backend: backend.device == "cpu" and not backend.interpreted)
