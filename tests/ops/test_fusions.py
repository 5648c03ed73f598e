"""The kernels that the fixed-shape step adds, against plain PyTorch written from their equations."""

import pytest
import torch
from torch.nn import functional

from fastsess import ops
from fastsess.ops import table_rows
from fastsess.ops.adam import AdamTensors, step_adam
from fastsess.ops.attention_pool import attention_pool
from fastsess.ops.cross_entropy import IGNORE_INDEX
from fastsess.ops.feature_head import feature_head
from fastsess.ops.linear import linear
from fastsess.ops.runtime import dispatch, self_test
from fastsess.ops.sampled_softmax import sampled_cross_entropy
from fastsess.ops.segments import offsets_to_segment_ids
from tests.ops import inputs, tolerance
from tests.ops.backends import large, require_backend

with_triton = require_backend(lambda backend: backend.name == "triton")
float32_families = require_backend(lambda backend: backend.name != "cuda" and backend.dtype == torch.float32)


def assert_matches(backend, function, reference, **arguments):
    tolerance.assert_equivalent(function, reference, arguments, backend.device, backend.dtype)


@with_triton
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 20, 16), (70, 33, 67), (1100, 8, 16), large((3000, 200, 300))], ids=str)
def test_dense_layer(backend, shape, has_bias):
    row_count, input_width, output_width = shape
    arguments = {
        "x": inputs.make_floats(row_count, input_width),
        "weight": inputs.make_floats(output_width, input_width),
    }
    bias = inputs.make_floats(output_width) if has_bias else None
    assert_matches(backend, linear, lambda x, **rest: functional.linear(x, **rest), **arguments, bias=bias)


@with_triton
@pytest.mark.parametrize(("width", "position_count"), [(7, 0), (100, 5), (300, 40)])
def test_attention_pool(backend, width, position_count):
    offsets = inputs.lengths_to_offsets([1, 19, 2, 8])
    sessions = offsets_to_segment_ids(offsets, 30)

    def compute(values, keys, queries, weight, positions, **layout):
        parameters = weight.float(), None if positions is None else positions.float()
        return attention_pool(values, keys, queries, *parameters, *layout.values())

    def reference(values, keys, queries, weight, positions, sessions, ages, offsets):
        hidden = keys + queries[sessions] + (0 if positions is None else positions[ages.clamp_max(position_count - 1)])
        terms = hidden.sigmoid() @ weight.T * values
        return torch.stack([part.sum(0) for part in terms.split(offsets.diff().tolist())])

    row_counts = {"values": 30, "keys": 30, "queries": 4, "weight": 1}
    arguments = {name: inputs.make_floats(rows, width) for name, rows in row_counts.items()}
    arguments["positions"] = inputs.make_floats(position_count, width) if position_count else None
    ages = offsets[sessions + 1] - 1 - torch.arange(30)
    assert_matches(backend, compute, reference, **arguments, sessions=sessions, ages=ages, offsets=offsets)


@require_backend(lambda backend: backend.name.startswith(("cpp", "triton")))
@pytest.mark.parametrize("row_count", [1, 70, large(3000)])
def test_feature_head(backend, row_count):
    def compute(hidden, rows, **parameters):
        return feature_head(hidden, *(parameter.float() for parameter in parameters.values()), rows)

    def reference(hidden, rows, table, weight, bias):
        return (hidden + table[rows].sum(1)).relu() @ weight[0] + bias

    # Half-integer sums avoid the ReLU's non-differentiable point.
    hidden = (inputs.make_integer_floats(row_count, 32).detach() + 0.5).requires_grad_()
    rows = torch.randint(36, (row_count, 6)) + 36 * torch.arange(6)
    parameters = {
        "table": inputs.make_integer_floats(216, 32),
        "weight": inputs.make_floats(1, 32),
        "bias": inputs.make_floats(1),
    }
    assert_matches(backend, compute, reference, hidden=hidden, rows=rows, **parameters)


@pytest.mark.parametrize("candidate_count", [80, 1104, large(4624)])
def test_sampled_cross_entropy_ignores_padding(backend, candidate_count):
    offsets, targets = inputs.lengths_to_offsets([3, 70, 1, 2]), torch.tensor([1, 75, 9, IGNORE_INDEX])
    items = torch.cat([torch.tensor([4, 1, 0]), torch.randperm(70), torch.tensor([5, 4, 4])])
    log_weights = torch.rand(candidate_count).index_fill_(0, torch.tensor([71, 79]), -torch.inf)

    def compute(x, candidates, pair_values, targets, log_weights, offsets, items):
        return sampled_cross_entropy(
            x, candidates, targets, log_weights, ops.Pairs(offsets, items, pair_values), None, 3
        )

    def reference(x, candidates, pair_values, targets, log_weights, offsets, items):
        addends = log_weights.to(x).repeat(3, 1).scatter(1, targets[:3, None], 0)
        addends = addends.index_put((offsets_to_segment_ids(offsets[:4], 74), items[:74]), pair_values[:74])
        return functional.cross_entropy(x[:3] @ candidates.T + addends, targets[:3])

    arguments = {"x": inputs.make_floats(4, 20, scale=0.3), "candidates": inputs.make_floats(candidate_count, 20)}
    constants = {"targets": targets, "log_weights": log_weights, "offsets": offsets, "items": items}
    assert_matches(backend, compute, reference, **arguments, pair_values=inputs.make_floats(76), **constants)


@float32_families
@pytest.mark.parametrize(("width", "neighbour_count", "normalize"), [(100, 8, True), (7, 0, False), (600, 3, True)])
def test_row_update_is_rmsprop_on_the_dense_gradient(backend, width, neighbour_count, normalize):
    table = torch.randn(30, width, device=backend.device)
    neighbours = torch.randint(-20, 30, (30, neighbour_count)).clamp_min(-1).to(backend.device, torch.int32)
    squares, row_steps = table.new_zeros(30), table.new_zeros(30, dtype=torch.int64)
    expected, expected_squares = table.double().requires_grad_(), squares.double()
    for step_number, rows in enumerate([[0, 0, 2, 29], [2, 3, 3, 3, 7], [0, 7, 7]], 1):
        rows = torch.tensor(rows, device=backend.device)
        upstream = torch.randn(len(rows), width).to(table) * (rows != rows.roll(1)).unsqueeze(1)
        lookup = table_rows.RowLookup.create(table, neighbours if neighbour_count else None, rows, normalize)
        lookup.vectors.backward(upstream)
        lookup.update_table(rows.new_tensor(step_number), table.new_tensor(0.01), table, squares, row_steps)

        is_present = (neighbours >= 0).unsqueeze(2)
        means = (expected.detach()[neighbours] * is_present).sum(1) / is_present.sum(1).clamp_min(1)
        vectors = (functional.normalize(expected + means) if normalize else expected + means)[rows]
        (grad,) = torch.autograd.grad(vectors, expected, upstream.double())
        expected_squares = 0.999 * expected_squares + 0.001 * grad.square().mean(1)
        expected.detach().sub_(0.01 * grad / (expected_squares.sqrt() + 1e-12).unsqueeze(1))
        torch.testing.assert_close(lookup.vectors, vectors.float())
        torch.testing.assert_close(table, expected.float())


@float32_families
@pytest.mark.parametrize("first_step", [0, 120, 10_000])
@pytest.mark.parametrize("shapes", [[(5,)], [(1,), (700, 100), (1,), (3, 7)]], ids=len)
def test_adam_with_a_tensor_learning_rate(backend, shapes, first_step):
    weights = [torch.randn(shape, device=backend.device) for shape in shapes]
    expected = [w.double().requires_grad_() for w in weights]
    adam = torch.optim.Adam(expected, lr=0.1, weight_decay=0.01)
    means, squares = ([torch.zeros_like(w) for w in weights] for _ in range(2))
    steps = [w.new_tensor(first_step) for w in weights]
    for w in expected:
        moments = {name: torch.zeros_like(w) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[w] = moments | {"step": torch.tensor(float(first_step))}
    for _ in range(3):
        grads = [torch.randn_like(w).sign() * (1 + torch.rand_like(w)) for w in weights]
        step_adam(AdamTensors(weights, grads, means, squares, steps), weights[0].new_tensor(0.1), 0.01)
        for w, grad in zip(expected, grads, strict=True):
            w.grad = grad.double()
        adam.step()
    torch.testing.assert_close(weights, [w.float() for w in expected])


@with_triton
def test_step_kernels_pass_their_first_use_checks(backend):
    with dispatch.record_calls() as calls:
        self_test.run_step_calls(torch.device(backend.device), backend.dtype, row_count=16, width=20)
    failures = {kernel.name: kernel.check("triton", arguments) for kernel, arguments in calls}
    assert len(failures) == 11 and set(failures.values()) == {""}, failures
