"""The ops under opcheck, torch.compile and autocast."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fastsess
from fastsess import ops
from fastsess.errors import BackendError
from fastsess.ops import linear, reference
from tests.ops import inputs
from tests.ops.tolerance import assert_equivalent, compute_value_and_gradients, move_inputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPERATORS = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastsess::"))


class Recorder(TorchDispatchMode):
    """Keeps the first call of each operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.setdefault(operator.name(), (operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def calls():
    with Recorder() as recorder:
        # Linear cross-entropy goes first, as it gives the scores all their terms.
        for op in ["linear_cross_entropy", "topk", *inputs.OPS]:
            compute_value_and_gradients(getattr(ops, op), move_inputs(inputs.make_example(op), DEVICE, torch.float32))
        ops.linear_cross_entropy(**move_inputs(inputs.linear_cross_entropy(), DEVICE, torch.float32), reduction="none")
        x, weight, bias = inputs.make_floats(linear.MIN_ROWS, 3), inputs.make_floats(16, 3), inputs.make_floats(16)
        linear._linear(x, weight, bias).sum().backward()
    return recorder.calls


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, calls):
    operator, args = calls[name]
    differentiable = not name.endswith("_backward")
    args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(differentiable and t.requires_grad), args)
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", inputs.OPS)
def test_each_op_compiles_to_one_graph(op):
    compiled = torch.compile(getattr(ops, op), fullgraph=True, backend="aot_eager")
    assert_equivalent(compiled, getattr(reference, op), inputs.make_example(op), DEVICE, torch.float32)


@pytest.mark.parametrize(
    ("op", "make_arguments"),
    [
        ("linear_cross_entropy", lambda: inputs.linear_cross_entropy() | {"reduction": "none", "ignore_index": 3}),
        ("linear_cross_entropy", lambda: inputs.linear_cross_entropy() | {"reduction": "sum"}),
        ("target_attention_cross_entropy", lambda: inputs.target_attention_cross_entropy(counts=True)),
        ("normalize", lambda: inputs.normalize(scale=torch.tensor(3.0, requires_grad=True))),
        ("info_nce", lambda: inputs.info_nce(temperature=torch.tensor(0.25, requires_grad=True))),
        ("uniformity", lambda: inputs.uniformity(t=torch.tensor(3.0))),
        ("uniformity", lambda: inputs.uniformity(rows=1)),
        ("propagate", lambda: inputs.propagate(weights=torch.tensor([0.5, -0.25, 0.75]), n_rows=7)),
        (
            "propagate",
            lambda: inputs.propagate(weights=torch.tensor([0.0, 2.0])) | {"graph": inputs.make_graph(5, 19, 30)},
        ),
        ("propagate", lambda: inputs.propagate() | {"graph": inputs.make_graph(19, 19, 60)._replace(transposed=None)}),
    ],
)
def test_optional_arguments_compile_to_one_graph(op, make_arguments):
    compiled = torch.compile(getattr(ops, op), fullgraph=True, backend="aot_eager")
    arguments = move_inputs(make_arguments(), DEVICE, torch.float64)
    expected = compute_value_and_gradients(getattr(reference, op), arguments)
    torch.testing.assert_close(compute_value_and_gradients(compiled, arguments), expected)


@pytest.mark.parametrize("op", inputs.OPS)
def test_each_op_compiles_with_dynamic_shapes(op):
    compiled = torch.compile(getattr(ops, op), fullgraph=True, backend="aot_eager", dynamic=True)
    assert_equivalent(compiled, getattr(reference, op), inputs.make_example(op), DEVICE, torch.float32)


def test_dense_layer_compiles_to_one_graph():
    arguments = {
        "x": inputs.make_floats(linear.MIN_ROWS, 3),
        "weight": inputs.make_floats(16, 3),
        "bias": inputs.make_floats(16),
    }
    compiled = torch.compile(linear.linear, fullgraph=True, backend="aot_eager")
    assert_equivalent(compiled, lambda x, weight, bias: x @ weight.T + bias, arguments, DEVICE, torch.float32)


def test_compiled_nearest_neighbours_still_rejects_nan():
    compiled = torch.compile(ops.nearest_neighbours, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="x contains NaN"):
        compiled(torch.tensor([[0.0], [torch.nan], [1.0]]), 1)


def test_new_batch_size_does_not_recompile():
    compiled = torch.compile(ops.info_nce, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_equivalent(compiled, reference.info_nce, inputs.info_nce(9), DEVICE, torch.float32)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equivalent(compiled, reference.info_nce, inputs.info_nce(13), DEVICE, torch.float32)


def test_compiled_function_uses_requested_backend():
    compiled, x = torch.compile(ops.normalize, fullgraph=True, backend="aot_eager"), torch.ones(2, 3).double()
    compiled(x)
    with fastsess.backend("cpp"), pytest.raises(BackendError):
        compiled(x)


def test_compiled_function_still_checks_indices():
    compiled = torch.compile(ops.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="targets contains 3"):
        compiled(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([3]))


def test_inductor_compiles_a_chain_of_ops():
    def chain(module):
        def loss(graph, x, weights, rows):
            items = module.propagate(graph, x, weights)
            return module.linear_cross_entropy(module.normalize(x)[:7], items, rows)

        return loss

    compiled = torch.compile(chain(ops), fullgraph=True)
    assert_equivalent(compiled, chain(reference), inputs.propagate(n_rows=7), DEVICE, torch.float32)


def wrap_in_autocast(op, device):
    return torch.autocast(device, torch.bfloat16)(getattr(ops, op))


every_device = pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))


@every_device
@pytest.mark.parametrize("op", inputs.DIFFERENTIABLE)
def test_autocast_keeps_float32_on_the_cpu_and_follows_its_dtype_on_a_gpu(op, device):
    working_dtype = torch.float32 if device == "cpu" else torch.bfloat16
    assert_equivalent(
        wrap_in_autocast(op, device), getattr(reference, op), inputs.make_example(op), device, working_dtype
    )
    value = wrap_in_autocast(op, device)(**move_inputs(inputs.make_example(op), device, torch.float32))
    assert value.dtype == (working_dtype if value.dim() else torch.float32)


@every_device
@pytest.mark.parametrize("op", inputs.OPS)
def test_autocast_accepts_mixed_dtypes(op, device):
    arguments = move_inputs(move_inputs(inputs.make_example(op), device, torch.bfloat16), device, torch.float32)
    first = next(name for name, value in arguments.items() if isinstance(value, torch.Tensor))
    mixed = arguments | {first: arguments[first].bfloat16()}
    torch.testing.assert_close(wrap_in_autocast(op, device)(**mixed), wrap_in_autocast(op, device)(**arguments))
