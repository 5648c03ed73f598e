"""Seeded searches over shapes and structure."""

import itertools
import random

import pytest
import torch

from fastsess import ops
from tests.ops import inputs
from tests.ops.backends import in_float32, not_interpreted
from tests.ops.ordering import assert_exact_order
from tests.ops.test_graph import assert_matches_dense_reference
from tests.ops.tolerance import assert_identical

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

pytestmark = [in_float32, not_interpreted]
search_settings = hypothesis.settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
seeds = st.integers(0, 2**16)
ROWS, COLUMNS, WIDTHS = range(8, 71), range(8, 201), range(4, 71)
SESSIONS = [[*random.Random(seed).choices(range(21), k=seed % 9), 8] for seed in range(45)]
TERM_SETS = [terms for count in range(4) for terms in itertools.combinations(inputs.TERMS, count)]
SIZES = {
    "click_lstm": {"lengths": SESSIONS, "factors": range(1, 8), "width": WIDTHS},
    "diffusion_attention": {
        "queries": ROWS,
        "keys": COLUMNS,
        "heads": range(1, 4),
        "width": WIDTHS,
        "value_width": WIDTHS,
    },
    "gru_gates": {"rows": ROWS, "width": WIDTHS},
    "info_nce": {"batch": ROWS, "n_keys": COLUMNS, "width": WIDTHS},
    "linear_cross_entropy": {"batch": ROWS, "n_items": COLUMNS, "width": WIDTHS, "terms": TERM_SETS},
    "normalize": {"rows": ROWS, "width": WIDTHS},
    "patch_transformer": {
        "batch": ROWS,
        "length": range(6, 25),
        "patch": range(1, 7),
        "stride": range(1, 6),
        "width": [6, 12, 18],
        "heads": range(1, 4),
        "outputs": WIDTHS,
    },
    "session_attention": {"lengths": SESSIONS, "width": WIDTHS},
    "uniformity": {"rows": ROWS, "width": WIDTHS},
}


def assert_random_shape_matches(backend, op, seed):
    torch.manual_seed(seed)
    generator = random.Random(seed)
    sizes = {name: generator.choice(options) for name, options in SIZES[op].items()}
    backend.assert_matches(op, inputs.make_example(op, **sizes))


@pytest.mark.parametrize("op", SIZES)
def test_any_shape_matches_the_reference(backend, op):
    """Not Hypothesis: it draws constants from whichever modules are imported, so its examples vary between workers."""
    for seed in range(20):
        assert_random_shape_matches(backend, op, seed)


@search_settings
@hypothesis.given(
    st.integers(0, 140), st.integers(0, 200), st.integers(0, 40), st.integers(0, 210), st.booleans(), seeds
)
def test_any_shape_gives_the_reference_order(backend, batch, n_items, width, k, with_offsets, seed):
    torch.manual_seed(seed)
    assert_exact_order(backend, inputs.make_exact_scores(batch, n_items, width, with_offsets), k)


@pytest.mark.sparse
@search_settings
@hypothesis.given(
    nodes=st.integers(1, 40),
    edges=st.integers(0, 200),
    width=st.integers(0, 140),
    weights=st.lists(st.integers(-2, 2), min_size=1, max_size=4),
    n_rows=st.none() | st.integers(0, 50),
    seed=seeds,
)
def test_propagate_on_integers_equals_dense_polynomial(backend, nodes, edges, width, weights, n_rows, seed):
    torch.manual_seed(seed)
    graph = inputs.make_graph(nodes, nodes, min(edges, 5 * nodes), inputs.make_integer_floats)
    arguments = inputs.propagate(nodes, 0, width, weights, n_rows) | {
        "graph": graph,
        "x": inputs.make_integer_floats(nodes, width),
    }
    polynomial = sum(weight * graph.to_dense().double().matrix_power(power) for power, weight in enumerate(weights))
    selected = polynomial if n_rows is None else polynomial[arguments["rows"]]
    assert_identical(ops.propagate(**backend.move_inputs(arguments)).cpu().double(), selected @ arguments["x"].double())


@search_settings
@hypothesis.given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2), st.integers(0, 4)), max_size=60))
def test_random_triples_match_dense_reference(triples):
    assert_matches_dense_reference(triples, (7, 3, 5))
