import pytest

from tests.ops import inputs
from tests.ops.backends import large


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (3, 0), (1, 5), (17, 33), (5, 257)])
def test_alignment(backend, rows, width):
    backend.assert_matches("alignment", inputs.alignment(rows, width))


@pytest.mark.parametrize(
    ("rows", "width"),
    [(0, 8), (1, 8), (2, 8), (3, 0), (40, 1), (7, 3), (65, 17), (17, 257), large(129, 100), large(515, 9)],
)
def test_uniformity(backend, rows, width):
    backend.assert_matches("uniformity", inputs.uniformity(rows, width))


@pytest.mark.parametrize("t", [0.5, 3.0, 8.0, 50.0])
def test_uniformity_at_other_temperatures(backend, t):
    backend.assert_matches("uniformity", inputs.uniformity(rows=70, t=t))


def test_uniformity_value_with_large_logits(backend):
    backend.assert_matches("uniformity", inputs.uniformity(rows=70, t=200.0), inputs.with_gradients_for())


def test_uniformity_counts_equal_rows_as_pairs(backend):
    backend.assert_matches("uniformity", inputs.uniformity(rows=7), lambda x, t: {"x": x.repeat(3, 1), "t": t})


@pytest.mark.parametrize(
    ("batch", "n_keys", "width"),
    [(0, 5, 8), (3, 4, 0), (1, 1, 8), (7, 65, 17), (5, 9, 257), large(129, 1001, 100)],
)
def test_info_nce(backend, batch, n_keys, width):
    backend.assert_matches("info_nce", inputs.info_nce(batch, n_keys, width))


def test_info_nce_with_large_logits(backend):
    # Only rows whose best two keys nearly tie show an error. With few of them, either side's largest error is chance.
    backend.assert_matches("info_nce", inputs.info_nce(batch=500, temperature=1 / 256))


def test_info_nce_with_anchors_as_keys(backend):
    arguments = inputs.info_nce(batch=19, n_keys=19)
    del arguments["keys"]
    backend.assert_matches("info_nce", arguments, lambda **rest: rest | {"keys": rest["anchors"]})


@pytest.mark.parametrize(
    ("op", "names"), [("alignment", ["x"]), ("uniformity", ["x"]), ("info_nce", ["anchors", "keys"])]
)
@pytest.mark.half_precision
def test_zero_vectors(backend, op, names):
    backend.assert_matches(op, inputs.make_example(op), inputs.with_zero_rows(*names))
