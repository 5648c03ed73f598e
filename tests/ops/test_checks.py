"""A wrong argument raises an error that names it."""

import numpy as np
import pytest
import torch

from fastsess import ops
from fastsess.errors import DivergenceError
from tests.ops import inputs
from tests.ops.backends import on_cpu, one_per_family


def get_tensor_arguments(op):
    return [name for name, value in inputs.make_example(op).items() if isinstance(value, torch.Tensor)]


ARGUMENTS = [(op, name) for op in inputs.OPS for name in get_tensor_arguments(op)]
MULTI_TENSOR_ARGUMENTS = [(op, name) for op, name in ARGUMENTS if len(get_tensor_arguments(op)) > 1]


def call_with_change(op, name, change):
    arguments = inputs.make_example(op)
    return getattr(ops, op)(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(("op", "name"), ARGUMENTS)
def test_extra_dimension_raises(op, name):
    with pytest.raises(ValueError, match=rf"{op}: {name} must have shape \[.*got \[1, "):
        call_with_change(op, name, lambda tensor: tensor[None])


@pytest.mark.parametrize(("op", "name"), ARGUMENTS)
def test_list_argument_raises(op, name):
    with pytest.raises(TypeError, match=f"{op}: {name} must be a tensor, got list"):
        call_with_change(op, name, torch.Tensor.tolist)


@pytest.mark.parametrize(("op", "name"), ARGUMENTS)
def test_wrong_dtype_kind_raises(op, name):
    with pytest.raises(TypeError, match=f"{op}: {name} must have an? [a-z-]+ dtype"):
        call_with_change(op, name, lambda tensor: tensor.long() if tensor.is_floating_point() else tensor.float())


@pytest.mark.parametrize(("op", "name"), MULTI_TENSOR_ARGUMENTS)
def test_mixed_devices_raise(op, name):
    with pytest.raises(ValueError, match=f"{op}: .* is on device .*, but earlier"):
        call_with_change(op, name, lambda tensor: tensor.to("meta"))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (op, name)
        for op, name in MULTI_TENSOR_ARGUMENTS
        if inputs.make_example(op)[name].requires_grad and op != "session_attention"
    ],
)
def test_mixed_dtypes_raise(op, name):
    with pytest.raises(TypeError, match=f"{op}: .* has dtype .*, but earlier"):
        call_with_change(op, name, torch.Tensor.double)


@pytest.mark.parametrize(
    ("op", "name", "dimension"),
    [
        ("alignment", "y", 0),
        ("click_lstm", "from_input", 2),
        ("click_lstm", "recurrent", 1),
        ("click_lstm", "shift", 0),
        ("diffusion_attention", "k", 1),
        ("diffusion_attention", "k", 2),
        ("diffusion_attention", "v", 0),
        ("gru_gates", "from_input", 1),
        ("gru_gates", "from_state", 0),
        ("info_nce", "keys", 1),
        ("info_nce", "positives", 0),
        ("linear_cross_entropy", "item_offset", 0),
        ("linear_cross_entropy", "items", 1),
        ("linear_cross_entropy", "targets", 0),
        ("patch_transformer", "head", 0),
        ("patch_transformer", "position", 0),
        ("patch_transformer", "wk", 1),
        ("propagate", "x", 0),
        ("rank", "targets", 0),
        ("session_attention", "qkv", 1),
        ("target_attention_cross_entropy", "offsets", 0),
        ("target_attention_cross_entropy", "values", 0),
        ("topk", "items", 1),
    ],
)
def test_mismatched_shapes_raise(op, name, dimension):
    with pytest.raises(ValueError, match=f"{op}: {name} .*shape"):
        call_with_change(op, name, lambda tensor: tensor.narrow(dimension, 0, tensor.shape[dimension] - 1))


@pytest.mark.parametrize(
    ("op", "name", "value", "message"),
    [
        ("info_nce", "temperature", 0, "temperature must be positive"),
        ("info_nce", "temperature", float("nan"), "temperature must be positive"),
        ("info_nce", "temperature", torch.tensor(-1.0), "temperature must be positive"),
        ("normalize", "scale", torch.ones(2), "scale must have one element"),
        ("uniformity", "t", -1, "t must be positive"),
        ("topk", "k", -1, "k must be a non-negative integer"),
        ("topk", "k", 2.5, "k must be a non-negative integer"),
        ("nearest_neighbours", "k", -1, "k must be a non-negative integer"),
        ("patch_transformer", "stride", 0, "stride ≥ 1"),
        ("patch_transformer", "heads", 3, "heads that divide D=16"),
        ("patch_transformer", "series", torch.ones(5, 1), "no patch of 4 fits a series of 1"),
        ("propagate", "weights", [], "weights is empty"),
        ("propagate", "weights", torch.ones(2, requires_grad=True), "weights is a constant"),
        ("propagate", "graph", inputs.make_graph(3, 19, 5), r"weights must be \(0, w\)"),
        ("topk", "item_offset", torch.ones(70, requires_grad=True), "item_offset is a constant"),
        ("session_attention", "offsets", torch.ones(0, dtype=torch.int64), "one entry per session plus one"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_invalid_arguments_raise(op, name, value, message):
    with pytest.raises(ValueError, match=message):
        call_with_change(op, name, lambda _: value)


@on_cpu
@one_per_family
@pytest.mark.parametrize("count", [-1.0, 0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("op", ["linear_cross_entropy", "topk", "rank"])
def test_counts_that_are_not_positive_raise(backend, op, count):
    arguments = inputs.make_example(op)
    arguments["attention"].counts[3] = count
    with pytest.raises(ValueError, match="counts must be positive and finite"):
        backend.run(op, arguments)


@on_cpu
@one_per_family
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in Triton's interpreter
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_nearest_neighbours_of_non_finite_rows_raise(backend, value):
    arguments = inputs.nearest_neighbours()
    arguments["x"].detach()[4, 2] = value
    with pytest.raises(DivergenceError, match="nearest_neighbours: x contains NaN, infinity or"):
        backend.run("nearest_neighbours", arguments)


@pytest.mark.parametrize("op", ["topk", "nearest_neighbours"])
def test_numpy_integer_is_accepted_as_k(op):
    arguments = inputs.make_example(op)
    function = getattr(ops, op)
    torch.testing.assert_close(function(**arguments | {"k": np.int32(4)}), function(**arguments | {"k": 4}))


def test_dense_graph_argument_raises():
    with pytest.raises(TypeError, match="graph must be a SparseGraph"):
        call_with_change("propagate", "graph", ops.SparseGraph.to_dense)


@on_cpu
@one_per_family
@pytest.mark.parametrize("index", [-1, 70, 2**40])
@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("info_nce", "positives"),
        ("linear_cross_entropy", "targets"),
        ("rank", "targets"),
        ("target_attention_cross_entropy", "targets"),
    ],
)
def test_targets_out_of_range_raise(backend, op, name, index):
    with pytest.raises(IndexError, match=f"contains {index}, out of range for size 70"):
        call_with_change(op, name, lambda tensor: tensor.index_fill(0, torch.tensor(2), index))


@on_cpu
@one_per_family
@pytest.mark.parametrize("index", [-1, 70])
def test_rows_and_pairs_out_of_range_raise(backend, index):
    with pytest.raises(IndexError, match=f"rows contains {index}"):
        ops.propagate(**inputs.propagate(70) | {"rows": torch.tensor([0, index])})
    with pytest.raises(IndexError, match=f"pairs.items contains {index}"):
        call_with_change("topk", "pairs", lambda pairs: pairs._replace(items=torch.full_like(pairs.items, index)))


INVALID_OFFSETS = [[1, 3, 4, 4, 9, 11], [0, 3, 4, 4, 9, 10], [0, 3, 4, 4, 9, 12], [0, 30, 4, 4, 9, 11]]


@pytest.mark.parametrize("offsets", INVALID_OFFSETS, ids=["late_start", "short", "long", "decreasing"])
@pytest.mark.parametrize("op", ["click_lstm", "session_attention", "target_attention_cross_entropy"])
def test_invalid_offsets_raise(op, offsets):
    with pytest.raises(IndexError, match=r"offsets must be non-decreasing .* == 11"):
        call_with_change(op, "offsets", lambda _: torch.tensor(offsets))


def test_invalid_pair_offsets_raise():
    with pytest.raises(IndexError, match=r"pairs\.offsets must be non-decreasing"):
        call_with_change("rank", "pairs", lambda pairs: pairs._replace(offsets=pairs.offsets + 1))
