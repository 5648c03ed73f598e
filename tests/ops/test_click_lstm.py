import pytest

from tests.ops import inputs
from tests.ops.backends import large

OP = "click_lstm"


@pytest.mark.parametrize(
    "lengths",
    [[], [0, 0], [1], [1] * 9, [0, 2, 0, 0, 7, 0], [2, 33, 1], large([3, 200] + [1, 2, 5, 0] * 35)],
    ids=lambda lengths: f"{len(lengths)}_sessions_{sum(lengths)}_clicks",
)
def test_session_lengths(backend, lengths):
    backend.assert_matches(OP, inputs.click_lstm(lengths))


@pytest.mark.parametrize(("factors", "width"), [(0, 4), (2, 0), (3, 1), (1, 7), (5, 20), (17, 16), (7, 33), (1, 64)])
def test_widths(backend, factors, width):
    backend.assert_matches(OP, inputs.click_lstm([3, 1, 6], factors, width))


def test_saturated_gates(backend):
    backend.assert_matches(OP, inputs.scale_inputs(inputs.click_lstm(factors=9), from_input=200))
