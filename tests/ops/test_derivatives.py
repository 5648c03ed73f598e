"""Every kind of derivative is either correct or an error, never dropped."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from fastsess import ops
from fastsess.ops import linear, reference
from tests.ops import inputs
from tests.ops.tolerance import compute_value_and_gradients, get_differentiable_inputs, move_inputs

DIFFERENTIABLE_INPUTS = [
    (op, name) for op in inputs.DIFFERENTIABLE for name in get_differentiable_inputs(inputs.make_example(op))
]


def bind_other_inputs(op, name):
    """The op as a function of one input with the others detached, and that input."""
    arguments = inputs.make_example(op)
    source = get_differentiable_inputs(arguments)[name]

    def call(value):
        substituted = tree_map_only(torch.Tensor, lambda t: value if t is source else t.detach(), arguments)
        return getattr(ops, op)(**substituted)

    return call, source.detach()


@pytest.mark.parametrize(("op", "name"), DIFFERENTIABLE_INPUTS)
def test_create_graph_raises(op, name):
    function, source = bind_other_inputs(op, name)
    with pytest.raises(NotImplementedError, match="cannot differentiate twice"):
        torch.autograd.grad(function(source.requires_grad_()).sum(), source, create_graph=True)


@pytest.mark.parametrize(("op", "name"), DIFFERENTIABLE_INPUTS)
def test_forward_mode_raises(op, name):
    function, source = bind_other_inputs(op, name)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(function, (source,), (torch.ones_like(source),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        function(forward_ad.make_dual(source, torch.ones_like(source)))


def test_outer_tangent_of_nested_jvp_raises():
    def differentiate_product(x):
        return torch.func.jvp(lambda y: y * ops.normalize(x), (torch.ones(2, 3),), (torch.ones(2, 3),))[1]

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(differentiate_product, (torch.randn(2, 3),), (torch.ones(2, 3),))


def test_tangent_of_a_constant_raises():
    arguments = inputs.linear_cross_entropy()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="item_offset is a constant"):
        dual = forward_ad.make_dual(arguments["item_offset"], torch.ones(70))
        ops.linear_cross_entropy(**arguments | {"item_offset": dual})


def test_inputs_without_tangents_are_accepted_in_a_dual_level():
    x = torch.randn(2, 3)
    with forward_ad.dual_level():
        torch.testing.assert_close(ops.normalize(x), reference.normalize(x))


def test_dense_layer_kernel_raises_for_unsupported_derivatives():
    x, weight = inputs.make_floats(5, 3), inputs.make_floats(4, 3)
    with pytest.raises(NotImplementedError, match="cannot differentiate twice"):
        torch.autograd.grad(linear._linear(x, weight, None).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: linear._linear(x, weight, None), (x,), (x,))


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
@pytest.mark.parametrize(("op", "name"), [("normalize", "scale"), ("info_nce", "temperature")])
def test_scalar_parameter_gets_its_gradient(op, name, shape):
    arguments = move_inputs(
        inputs.make_example(op) | {name: torch.nn.Parameter(torch.full(shape, 0.25))}, "cpu", torch.float64
    )
    actual, expected = (compute_value_and_gradients(getattr(module, op), arguments) for module in (ops, reference))
    assert actual[f"gradient {name}"] != 0
    torch.testing.assert_close(actual, expected)


def test_constant_tensor_is_accepted_as_t():
    x = inputs.make_floats(9, 4)
    torch.testing.assert_close(ops.uniformity(x, torch.tensor(3.0)), reference.uniformity(x, 3.0))


def test_parameters_in_constant_arguments_raise():
    parameter = torch.nn.Parameter(torch.tensor(2.0))
    with pytest.raises(ValueError, match="uniformity: t is a constant"):
        ops.uniformity(torch.randn(9, 4), parameter)
    with pytest.raises(ValueError, match="propagate: weights is a constant"):
        ops.propagate(**inputs.propagate(weights=[0.5, parameter]))
    with pytest.raises(ValueError, match="from_coo: values is a constant"):
        ops.SparseGraph.from_coo([0], [0], [parameter], (1, 1))
