import pytest

from tests.ops import inputs
from tests.ops.backends import large

OP = "session_attention"


@pytest.mark.parametrize(
    "lengths",
    [[], [0, 0], [1], [1] * 9, [0, 2, 0, 0, 7, 0], [15, 16, 17], [2, 131, 1], large([3, 1100] + [1, 2, 5, 9] * 70)],
    ids=lambda lengths: f"{len(lengths)}_sessions_{sum(lengths)}_clicks",
)
def test_session_lengths(backend, lengths):
    backend.assert_matches(OP, inputs.session_attention(lengths))


@pytest.mark.parametrize("width", [0, 1, 7, 16, 33, 120, 257])
def test_widths(backend, width):
    backend.assert_matches(OP, inputs.session_attention([3, 1, 9, 5], width))


@pytest.mark.half_precision
def test_large_logits(backend):
    # Integers at a scale of 1/4 give exact logits, with no rounding error.
    arguments = inputs.session_attention([9, 17, 4], 16)
    arguments["qkv"].detach()[:, :2] = inputs.make_integer_floats(30, 2, 16, limit=1).detach() + 6
    backend.assert_matches(OP, arguments)


def test_zero_vectors(backend):
    backend.assert_matches(OP, inputs.session_attention(), inputs.with_zero_rows("qkv"))
