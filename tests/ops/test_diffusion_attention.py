import pytest
import torch

from tests.ops import inputs
from tests.ops.backends import large, require_backend

OP = "diffusion_attention"
SIZES = [
    (0, 5, 1, 4, 4),
    (5, 0, 1, 4, 4),
    (3, 5, 0, 4, 4),
    (3, 5, 2, 0, 4),
    (3, 5, 2, 4, 0),
    (1, 1, 1, 7, 5),
    (33, 40, 1, 1, 1),
    (7, 65, 3, 15, 17),
    (129, 13, 1, 16, 16),
    (5, 17, 1, 100, 100),
    (7, 9, 1, 257, 3),
    (7, 9, 1, 3, 257),
    large(513, 1031, 2, 33, 31),
    large(50, 20_003, 1, 64, 64),
    large(20_003, 50, 1, 64, 64),
]


@pytest.mark.parametrize(("queries", "keys", "heads", "width", "value_width"), SIZES)
def test_sizes(backend, queries, keys, heads, width, value_width):
    backend.assert_matches(OP, inputs.diffusion_attention(queries, keys, heads, width, value_width))


def test_aliased_queries_keys_and_values(backend):
    backend.assert_matches(OP, {"x": inputs.make_floats(19, 2, 9)}, lambda x: {"q": x[3:12], "k": x, "v": x})


@pytest.mark.half_precision
def test_rows_whose_squares_overflow_float16(backend):
    backend.assert_matches(OP, inputs.scale_inputs(inputs.diffusion_attention(), q=300, k=300, v=300))


@pytest.mark.half_precision
def test_zero_vectors(backend):
    backend.assert_matches(OP, inputs.diffusion_attention(), inputs.with_zero_rows("q", "k", "v"))


def make_opposite_keys(keys, opposite_count):
    arguments = inputs.diffusion_attention(keys=keys)
    arguments["k"].detach()[:opposite_count] = -2 * arguments["q"].detach()[0]
    return arguments


def test_some_keys_opposite_to_a_query(backend):
    backend.assert_matches(OP, make_opposite_keys(19, 7))


@pytest.mark.parametrize("keys", [1, 70])
@pytest.mark.half_precision
def test_all_keys_opposite_to_a_query_give_a_finite_result(backend, keys):
    assert backend.run(OP, make_opposite_keys(keys, keys)).isfinite().all()


@require_backend(lambda backend: backend.dtype != torch.float16)
def test_all_keys_opposite_to_a_query_give_finite_gradients(backend):
    results = backend.compute_results(OP, make_opposite_keys(70, 70))
    assert [name for name, result in results.items() if not result.isfinite().all()] == []
