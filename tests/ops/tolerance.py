"""The tolerance for comparing a result with its reference, shared by tests and benchmarks."""

import re

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

EPSILON_COUNT = 4
# A float64 result below this counts as zero up to cancellation error. Its magnitude is then the inputs', which is 1.
ZERO_THRESHOLD = 1e-11


def _get_max_magnitude(values):
    """The largest finite magnitude."""
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def assert_within_tolerance(actual, reference, reference_float64, dtype, name="result"):
    """Assert that the error of `actual` is at most twice that of `reference`, plus a few epsilons of the magnitude.

    Errors are measured against `reference_float64`. `reference` is the same computation in the working `dtype`.
    """
    assert actual.shape == reference_float64.shape, (
        f"{name} has shape {list(actual.shape)}, not {list(reference_float64.shape)}"
    )
    actual, reference, reference_float64 = (
        result.detach().double() for result in (actual, reference, reference_float64)
    )
    finite = reference_float64.isfinite()
    same = (actual == reference_float64) | (actual.isnan() & reference_float64.isnan())
    mismatch_count = int(torch.where(finite, ~actual.isfinite(), ~same).sum())
    assert not mismatch_count, (
        f"{name} differs in being NaN or infinite at {mismatch_count} of {actual.numel()} elements"
    )
    magnitude, error, reference_error = (
        _get_max_magnitude(reference_float64),
        _get_max_magnitude(actual - reference_float64),
        _get_max_magnitude(reference - reference_float64),
    )
    absolute_tolerance = EPSILON_COUNT * torch.finfo(dtype).eps * (magnitude if magnitude > ZERO_THRESHOLD else 1)
    tolerance = 2 * reference_error + absolute_tolerance
    assert error <= tolerance, (
        f"{name} is off by {error:.3g}, which is {error / tolerance:.3g} times the tolerance of "
        f"2 × {reference_error:.3g} + {absolute_tolerance:.3g} (magnitude {magnitude:.3g})"
    )


def move_inputs(inputs, device, dtype):
    """Inputs on a device. Those that require a gradient become new leaves of `dtype`, and constants keep theirs."""

    def move_tensor(tensor):
        if tensor.requires_grad:
            return tensor.detach().to(device, dtype, copy=True).requires_grad_()
        return tensor.to(device)

    return tree_map_only(torch.Tensor, move_tensor, inputs)


def get_differentiable_inputs(inputs):
    """The inputs that require a gradient, by names such as `x` and `pairs.values`."""
    return {
        re.sub(r"[\[\]']", "", keystr(path)): leaf
        for path, leaf in tree_flatten_with_path(inputs)[0]
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    }


def make_upstream_gradient(value):
    """A fixed gradient that every dtype holds exactly, and that is never 0 or 1."""
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(-32, 32, value.shape, generator=generator) if value.dim() else torch.tensor(-28)
    return ((steps + 0.5) / 16).to(value)


def compute_value_and_gradients(function, inputs):
    """The results of `function(**inputs)` by name: its values, and the gradient of each input that requires one."""
    values, sources = tree_leaves(function(**inputs)), get_differentiable_inputs(inputs)
    results = {f"value {index}": value.detach() for index, value in enumerate(values)}
    if values[0].requires_grad:
        upstream = make_upstream_gradient(values[0])
        gradients = torch.autograd.grad(values[0], list(sources.values()), upstream, materialize_grads=True)
        results |= {f"gradient {name}": gradient for name, gradient in zip(sources, gradients, strict=True)}
    return results


def assert_all_within_tolerance(results, reference, reference_float64, dtype):
    """Reports every result that exceeds the tolerance, since the set of them points to the cause."""
    failures = []
    for name in reference_float64:
        assert name in results, f"{name} is missing"
        try:
            assert_within_tolerance(results[name], reference[name], reference_float64[name], dtype, name)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "; ".join(failures)


def compute_reference_results(reference_function, inputs, device):
    """The reference's results in the working dtype and in float64, for inputs that are already on `device`."""
    return [
        compute_value_and_gradients(reference_function, arguments)
        for arguments in (inputs, move_inputs(inputs, device, torch.float64))
    ]


def assert_equivalent(function, reference_function, inputs, device, dtype):
    """Assert that the value and every gradient of `function(**inputs)` are within tolerance."""
    inputs = move_inputs(inputs, device, dtype)
    assert_all_within_tolerance(
        compute_value_and_gradients(function, inputs),
        *compute_reference_results(reference_function, inputs, device),
        dtype,
    )


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
