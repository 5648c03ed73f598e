"""The calling contract of every op, on every backend."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fastsess import ops
from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.backends import deterministic, not_interpreted, one_per_family
from tests.ops.tolerance import (
    assert_identical,
    compute_value_and_gradients,
    get_differentiable_inputs,
    make_upstream_gradient,
    move_inputs,
)

every_op = pytest.mark.parametrize("op", inputs.OPS)
every_differentiable_op = pytest.mark.parametrize("op", inputs.DIFFERENTIABLE)


def make_strided(tensor):
    """The same values, with a gap after each and the dimensions in reverse order in memory."""
    reversed_dims = tuple(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(reversed_dims)] * 2, -1)[..., 1].permute(reversed_dims)


def make_misaligned(tensor):
    """The same values, contiguous, one element into their storage."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@every_op
@pytest.mark.half_precision
def test_typical_call_matches_reference(backend, op):
    backend.assert_matches(op, inputs.make_example(op))


@every_op
@one_per_family
@not_interpreted
@pytest.mark.parametrize("layout", [make_strided, make_misaligned])
def test_strided_and_misaligned_inputs_match_reference(backend, op, layout):
    backend.assert_matches(
        op, inputs.make_example(op), lambda **arguments: tree_map_only(torch.Tensor, layout, arguments)
    )


@every_differentiable_op
@deterministic
def test_broadcast_upstream_gradient(backend, op):
    def gradients(layout):
        arguments = backend.move_inputs(example)
        value = getattr(ops, op)(**arguments)
        return torch.autograd.grad(
            value, list(get_differentiable_inputs(arguments).values()), layout(value.new_tensor(3).expand_as(value))
        )

    example = inputs.make_example(op)
    assert_identical(gradients(lambda upstream: upstream), gradients(torch.Tensor.contiguous))


@every_op
@deterministic
def test_int32_indices_match_int64(backend, op):
    arguments = inputs.make_example(op)
    narrow = tree_map_only(
        torch.Tensor, lambda tensor: tensor if tensor.is_floating_point() else tensor.int(), arguments
    )
    narrow |= {name: arguments[name] for name in arguments.keys() & {"graph"}}
    assert_identical(backend.compute_results(op, narrow), backend.compute_results(op, arguments))


@every_op
@not_interpreted
def test_call_preserves_inputs_and_earlier_results(backend, op):
    arguments = backend.move_inputs(inputs.make_example(op))
    results = compute_value_and_gradients(getattr(ops, op), arguments)
    tensors = [leaf for leaf in tree_leaves((arguments, results)) if isinstance(leaf, torch.Tensor)]
    copies = [tensor.clone() for tensor in tensors]
    compute_value_and_gradients(getattr(ops, op), arguments)
    backend.compute_results(op, inputs.make_example(op))
    assert_identical(tensors, copies)


@every_differentiable_op
@deterministic
def test_repeated_backward_is_unaffected_by_other_calls(backend, op):
    arguments = backend.move_inputs(inputs.make_example(op))
    expected = list(compute_value_and_gradients(getattr(ops, op), arguments).values())[1:]
    value, sources = getattr(ops, op)(**arguments), list(get_differentiable_inputs(arguments).values())
    backend.compute_results(op, inputs.make_example(op))
    passes = [
        torch.autograd.grad(value, sources, make_upstream_gradient(value), retain_graph=retain)
        for retain in (True, True, False)
    ]
    assert_identical(passes, [expected] * 3)


@every_differentiable_op
@one_per_family
def test_no_grad(backend, op):
    with torch.no_grad():
        backend.assert_matches(op, inputs.make_example(op))


@every_op
@deterministic
def test_inference_mode(backend, op):
    arguments = inputs.make_example(op)
    with torch.no_grad():
        expected = backend.run(op, arguments)
    with torch.inference_mode():
        assert_identical(backend.run(op, arguments), expected)


@pytest.mark.parametrize(
    ("op", "name"),
    [(op, name) for op in inputs.DIFFERENTIABLE for name in get_differentiable_inputs(inputs.make_example(op))],
)
@one_per_family
@not_interpreted
def test_single_input_gradient_matches_reference(backend, op, name):
    backend.assert_matches(op, inputs.make_example(op), inputs.with_gradients_for(name))


@every_op
def test_float64_runs_on_the_fallback_at_full_precision(op):
    arguments = move_inputs(inputs.make_example(op), "cpu", torch.float64)
    torch.testing.assert_close(
        compute_value_and_gradients(getattr(ops, op), arguments),
        compute_value_and_gradients(getattr(reference, op), arguments),
    )


@every_differentiable_op
@not_interpreted
def test_result_dtypes(backend, op):
    value = backend.run(op, inputs.make_example(op))
    assert value.dtype == (backend.dtype if value.dim() else torch.float32)
