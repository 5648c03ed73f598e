import math

import pytest
import torch

from fastsess import ops
from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.tolerance import assert_equivalent, assert_within_tolerance

SIZES = (9, 3, 6)
# Item 0 has leaf 0 under two parents and two leaves under parent 0, and one triple repeats.
# Item 8, parent 2 and leaf 5 are in none.
TRIPLES = [(0, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 1), (1, 0, 0), (2, 1, 2), (3, 1, 3), (3, 0, 4)]
TRIPLES += [(item, 1, 3) for item in range(4, 8)]


def assert_matches_dense_reference(triples, sizes):
    reference_result, reference_float64 = (
        reference.attribute_graph(triples, *sizes, dtype) for dtype in (torch.float32, torch.float64)
    )
    assert_within_tolerance(
        ops.attribute_graph(triples, *sizes).to_dense(), reference_result, reference_float64, torch.float32
    )


@pytest.mark.parametrize(
    ("triples", "sizes"), [(TRIPLES, SIZES), ([], SIZES), ([], (0, 0, 0)), ([(0, 0, 0)], (1, 1, 1))]
)
def test_attribute_graph_matches_dense_reference(triples, sizes):
    assert_matches_dense_reference(triples, sizes)


def apply_equation_7(x):
    n_items, n_parents, _ = SIZES
    edges = [(item, n_items + parent, n_items + n_parents + leaf) for item, parent, leaf in set(TRIPLES)]
    degree = [sum(node in (item, leaf) for item, _, leaf in edges) for node in range(len(x))]
    out = [row if 0 <= node - n_items < n_parents else 0 * row for node, row in enumerate(x)]
    for item, parent, leaf in edges:
        for target, source in ((item, leaf), (leaf, item)):
            out[target] = (
                out[target] + x[source] / math.sqrt(degree[target] * degree[source]) + x[parent] / degree[target]
            )
    return torch.stack(out)


def test_equation_7_matches_matrix_form():
    x = torch.randn(sum(SIZES), 5, dtype=torch.float64)
    torch.testing.assert_close(reference.attribute_graph(TRIPLES, *SIZES) @ x, apply_equation_7(x))


@pytest.mark.sparse
def test_propagate_on_attribute_graph_matches_equations_7_and_8(backend):
    graph = ops.attribute_graph(TRIPLES, *SIZES).to(backend.device)
    assert_equivalent(
        lambda x: ops.propagate(graph, x, [1 / 3] * 3),
        lambda x: (x + apply_equation_7(x) + apply_equation_7(apply_equation_7(x))) / 3,
        {"x": inputs.make_floats(sum(SIZES), 20)},
        backend.device,
        backend.dtype,
    )


def test_from_coo_sums_repeated_entries():
    graph = ops.SparseGraph.from_coo([1, 0, 1, 1], [2, 1, 0, 2], [1, 2, 3, 4], (2, 3))
    assert graph.to_dense().tolist() == [[0, 2, 0], [3, 0, 5]]
    assert ops.SparseGraph(graph.transposed, (3, 2)).to_dense().tolist() == [[0, 3], [2, 0], [0, 5]]


@pytest.mark.parametrize("slices", [(slice(2, 7), slice(None, 4)), (slice(-3, None), slice(5, 5)), (slice(None),) * 2])
def test_block_equals_dense_submatrix(slices):
    graph = inputs.make_graph(9, 8, 40)
    assert torch.equal(graph.block(*slices).to_dense(), graph.to_dense()[slices])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([2], [0], [1.0], (2, 3)), IndexError, "rows contains 2"),
        (([0], [-1], [1.0], (2, 3)), IndexError, "cols contains -1"),
        (([0, 1], [0], [1.0], (2, 3)), ValueError, "rows must have shape"),
        (([0.5], [0], [1.0], (2, 3)), TypeError, "rows must have an integer dtype"),
        (([0], [0], [1.0], (2,)), ValueError, "shape must be two sizes"),
        (([0], [0], torch.ones(1, requires_grad=True), (2, 3)), ValueError, "values is a constant"),
    ],
)
def test_from_coo_rejects_invalid_entries(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.SparseGraph.from_coo(*arguments)


@pytest.mark.parametrize(
    ("triple", "error", "message"),
    [
        ((9, 0, 0), IndexError, "item column of triples contains 9"),
        ((0, 3, 0), IndexError, "parent column of triples contains 3"),
        ((0, 0, -1), IndexError, "leaf column of triples contains -1"),
        ((0, 0), ValueError, "triples must have shape"),
    ],
)
def test_attribute_graph_rejects_invalid_triples(triple, error, message):
    with pytest.raises(error, match=message):
        ops.attribute_graph([triple], *SIZES)


@pytest.mark.parametrize(
    "selection", [slice(None, None, 2), slice(1, -1, 3), slice(None, None, -1), slice(7, 2, -2), slice(5, 2)], ids=str
)
def test_block_equals_dense_slicing(selection):
    graph = inputs.make_graph(9, 11, 60)
    dense = graph.to_dense().numpy()
    for rows, cols in [(selection, slice(None)), (slice(2, 8), selection), (selection, selection)]:
        assert graph.block(rows, cols).to_dense().tolist() == dense[rows, cols].tolist()


def test_block_of_an_index_list_raises():
    with pytest.raises(TypeError, match="cols must be a slice, got list"):
        inputs.make_graph(9, 11, 60).block(slice(None), [0, 1])
