import pytest
import torch
from torch.nn import functional

from fastsess.ops.linear import MIN_OUTPUTS, MIN_ROWS, _linear, linear
from tests.ops import inputs, tolerance
from tests.ops.backends import in_float32, not_interpreted, require_backend

# (rows, inputs, outputs): around the tiles, past one product's depth, and past one level of the gradient's sum
SIZES = [(MIN_ROWS, 1, MIN_OUTPUTS), (193, 15, 17), (241, 16, 64), (200, 100, 300), (257, 301, 33), (5001, 20, 60)]
with_kernel = require_backend(lambda backend: backend.name.startswith("cpp"))


def make_layer_inputs(*shape, outputs):
    return {
        "x": inputs.make_floats(*shape),
        "weight": inputs.make_floats(outputs, shape[-1]),
        "bias": inputs.make_floats(outputs),
    }


def assert_matches(backend, arguments):
    def reference(x, weight, bias):
        return functional.linear(x, weight, bias)

    tolerance.assert_equivalent(linear, reference, arguments, backend.device, backend.dtype)


@with_kernel
@pytest.mark.parametrize(("rows", "width", "outputs"), SIZES)
def test_sizes(backend, rows, width, outputs):
    arguments = make_layer_inputs(rows, width, outputs=outputs)
    assert "fastsess_linear" in linear(**arguments).grad_fn.name()
    assert_matches(backend, arguments)


@in_float32
@not_interpreted
@pytest.mark.parametrize("shape", [(0, 8), (3, 8), (8,), (300, 0), (70, 5, 20)])
def test_any_shape_and_no_bias(backend, shape):
    assert_matches(backend, make_layer_inputs(*shape, outputs=20) | {"bias": None})


@in_float32
@not_interpreted
def test_operator_on_strided_inputs(backend):
    if backend.device != "cpu":
        pytest.skip("a GPU has cuBLAS")
    arguments = make_layer_inputs(50, 14, outputs=20)
    tolerance.assert_equivalent(
        lambda x, weight, bias: _linear(x[:, ::2], weight[:, ::2], bias),
        lambda x, weight, bias: functional.linear(x[:, ::2], weight[:, ::2], bias),
        arguments,
        "cpu",
        torch.float32,
    )
    torch.library.opcheck(_linear.op, (backend.name, *arguments.values()))


def test_mismatched_shape_raises():
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        linear(torch.ones(300, 8), torch.ones(20, 9))
