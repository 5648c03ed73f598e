"""One case at one size on one device: the calls to time, and the check of their results."""

import contextlib
import functools

import torch

import fastsess
from bench import eager
from fastsess import ops
from fastsess.ops import reference
from tests.ops import backends, tolerance

BASELINES = ("naive", "eager", "compiled")
DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def list_backend_names(device, dtype):
    """The backends to time, as `fastsess.backend` names them."""
    options = backends.list_available_backends(with_cuda_kernel=True)
    return [option.name for option in options if option[1:] == (device, dtype) and not option.interpreted]


def is_supported(case, implementation):
    return {"naive": case.naive_fits, "compiled": case.compiles, "cuda": case.op == "propagate"}.get(
        implementation, True
    )


class BenchmarkRun:
    def __init__(self, case, device=DEFAULT_DEVICE, dtype=torch.float32, size=None):
        self.case, self.device, self.dtype, self.size = case, device, dtype, size
        self.inputs = tolerance.move_inputs(case.inputs(size), device, dtype)

    def create_step(self, implementation):
        """A call that runs forward, then backward if the op has gradients. It does not wait for a GPU."""
        function, sources = (
            self._get_function(implementation),
            list(tolerance.get_differentiable_inputs(self.inputs).values()),
        )
        backend_context = (
            contextlib.nullcontext
            if implementation in BASELINES
            else functools.partial(fastsess.backend, implementation)
        )
        upstream = None

        def call():
            nonlocal upstream
            with backend_context():
                value = function(**self.inputs)
            if isinstance(value, tuple) or not value.requires_grad:
                return value
            if upstream is None and value.dim():
                upstream = tolerance.make_upstream_gradient(value)
            return value, torch.autograd.grad(value, sources, upstream)

        call()  # compiles, and makes the upstream gradient
        return call

    def check(self, backend):
        """Assert that `backend` is within tolerance at this size.

        The reference is the eager version, since the naive one may not fit in memory. A test checks that they agree.
        """
        with fastsess.backend(backend):
            results = self._compute_results(getattr(ops, self.case.op), self.inputs)
        tolerance.assert_all_within_tolerance(results, *self._expected, self.dtype)

    @functools.cached_property
    def _expected(self):
        versions = (self.inputs, tolerance.move_inputs(self.inputs, self.device, torch.float64))
        return [self._compute_results(eager.get_baseline(self.case.op, inputs), inputs) for inputs in versions]

    def _compute_results(self, function, inputs):
        results, to_scores = tolerance.compute_value_and_gradients(function, inputs), self.case.to_scores
        return {
            name: to_scores(result, **inputs) if to_scores and not result.is_floating_point() else result
            for name, result in results.items()
        }

    def _get_function(self, implementation):
        if implementation not in ("eager", "compiled"):
            return getattr(reference if implementation == "naive" else ops, self.case.op)
        function = eager.get_baseline(self.case.op, self.inputs)
        if implementation == "eager":
            return function
        torch.compiler.reset()  # partial functions share one wrapper, and so one limit on recompiling
        return torch.compile(function, dynamic=False)
