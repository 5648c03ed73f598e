import pytest
import torch

from fastsess import ops
from tests.ops import inputs
from tests.ops.backends import large

pytestmark = pytest.mark.sparse
both_backward_passes = pytest.mark.parametrize("transposed", [True, False], ids=["gather", "scatter"])
SIZES = [
    (0, 0, 4),
    (5, 0, 4),
    (5, 9, 0),
    (1, 1, 1),
    (17, 40, 1),
    (9, 70, 7),
    (33, 100, 17),
    (7, 20, 100),
    (5, 12, 257),
    large(1031, 20_000, 33),
    large(300, 3000, 128),
]


def assert_matches(backend, arguments, transposed=True):
    graph = arguments["graph"] if transposed else arguments["graph"]._replace(transposed=None)
    backend.assert_matches("propagate", arguments | {"graph": graph})


@pytest.mark.parametrize(("nodes", "edges", "width"), SIZES)
@both_backward_passes
def test_sizes(backend, nodes, edges, width, transposed):
    assert_matches(backend, inputs.propagate(nodes, edges, width), transposed)


@pytest.mark.parametrize("weights", [(2,), (0, 1), (0.5, 0), (0, 0, 1), (1, 0, -0.5, 0.25)], ids=str)
@pytest.mark.parametrize("n_rows", [None, 5], ids=["all_rows", "some_rows"])
def test_weights(backend, weights, n_rows):
    assert_matches(backend, inputs.propagate(9, 25, weights=weights, n_rows=n_rows))


def test_weights_as_a_tensor(backend):
    assert_matches(backend, inputs.propagate(weights=torch.tensor([0.5, 0.25])))


@pytest.mark.parametrize("rows", [[], [8], [3, 3, 0, 8, 3, 0], list(range(9)) * 3], ids=len)
@both_backward_passes
def test_empty_and_repeated_rows(backend, rows, transposed):
    assert_matches(backend, inputs.propagate(9, 25) | {"rows": torch.tensor(rows, dtype=torch.int64)}, transposed)


@pytest.mark.parametrize("shape", [(3, 20), (20, 3), (0, 4), (4, 0)], ids=str)
@pytest.mark.parametrize("some_rows", [False, True], ids=["all_rows", "some_rows"])
@both_backward_passes
def test_rectangular_graphs(backend, shape, some_rows, transposed):
    rows = inputs.make_indices(min(7, 7 * shape[0]), shape[0]) if some_rows else None
    arguments = {
        "graph": inputs.make_graph(*shape, 10 * min(shape)),
        "x": inputs.make_floats(shape[1], 9),
        "rows": rows,
    }
    assert_matches(backend, arguments | {"weights": (0, 1.5)}, transposed)


@pytest.mark.large
def test_propagate_with_more_long_rows_than_fit_in_cache(backend):
    """At width 512, the C++ kernel keeps the sums of 512 hubs in cache, so only the last two rows are hubs."""
    lengths = torch.tensor([64] * 520 + [256, 257, 300])
    rows, columns = (torch.arange(300) < lengths[:, None]).nonzero().unbind(1)
    graph = ops.SparseGraph.from_coo(rows, columns, torch.randn(len(rows)) / 16, (len(lengths), 300))
    assert_matches(backend, {"graph": graph, "x": inputs.make_floats(300, 512), "weights": (0, 1), "rows": None}, True)


@pytest.mark.parametrize("degree", [70, large(100_000)])
@pytest.mark.parametrize("rows", [None, [2, 0, 5, 2]], ids=["all_rows", "some_rows"])
@both_backward_passes
@pytest.mark.half_precision
def test_hub_with_isolated_nodes(backend, degree, rows, transposed):
    hub, neighbors, nodes = torch.full((degree,), 2), torch.arange(degree) + 4, degree + 6
    values = torch.randn(2 * degree) * degree**-0.5
    graph = ops.SparseGraph.from_coo(torch.cat([hub, neighbors]), torch.cat([neighbors, hub]), values, (nodes, nodes))
    arguments = {
        "graph": graph,
        "x": inputs.make_floats(nodes, 17),
        "weights": (0, 1, 0.5),
        "rows": rows and torch.tensor(rows),
    }
    assert_matches(backend, arguments, transposed)


def test_columns_in_any_order_and_repeated(backend):
    matrix = ops.graph.Csr(inputs.lengths_to_offsets([5, 0, 2]), torch.tensor([2, 0, 2, 1, 0, 1, 1]), torch.randn(7))
    assert_matches(backend, inputs.propagate(3) | {"graph": ops.SparseGraph(matrix, (3, 3))})


def test_nan_propagates_along_edges_only(backend):
    chain = ops.SparseGraph.from_coo([1, 2, 3], [0, 1, 2], [1.0, 1.0, 1.0], (5, 5))
    x = inputs.make_floats(5, 9)
    x.detach()[0] = torch.nan
    out = backend.run("propagate", {"graph": chain, "x": x, "weights": (1, 1)})
    assert out.isnan().any(1).tolist() == [True, True, False, False, False]
