import pytest

from tests.ops import inputs
from tests.ops.backends import large

OP = "patch_transformer"


@pytest.mark.parametrize("batch", [0, 1, 17, large(129), large(1031)])
def test_batches(backend, batch):
    backend.assert_matches(OP, inputs.patch_transformer(batch))


@pytest.mark.parametrize(
    ("length", "patch", "stride"),
    [
        (1, 1, 1),
        (1, 3, 2),
        (5, 5, 1),
        (13, 4, 3),
        (11, 2, 5),
        (32, 4, 2),
        (17, 1, 1),
        large(40, 17, 8),
        large(70, 3, 2),
    ],
)
def test_patch_configurations(backend, length, patch, stride):
    backend.assert_matches(OP, inputs.patch_transformer(5, length, patch, stride))


@pytest.mark.parametrize(
    ("width", "heads", "outputs"), [(2, 1, 1), (4, 4, 0), (15, 3, 7), (17, 1, 17), large(64, 4, 3), large(8, 2, 130)]
)
def test_widths(backend, width, heads, outputs):
    backend.assert_matches(OP, inputs.patch_transformer(width=width, heads=heads, outputs=outputs))


def test_width_one(backend):
    # A single element gives no magnitude for the tolerance of a sum that cancels, so wq, wk and wv form one input.
    arguments = inputs.patch_transformer(width=1, heads=1)
    names = ("wq", "wk", "wv")
    rest = {name: value for name, value in arguments.items() if name not in names}
    backend.assert_matches(
        OP,
        rest | {"joined": inputs.make_floats(3, 1, 1)},
        lambda joined, **others: others | dict(zip(names, joined, strict=True)),
    )


def test_large_logits(backend):
    backend.assert_matches(OP, inputs.scale_inputs(inputs.patch_transformer(batch=17), wq=8, wk=8))


def test_constant_series(backend):
    backend.assert_matches(OP, inputs.scale_inputs(inputs.patch_transformer(), series=0))
