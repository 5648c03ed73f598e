import pytest
import torch

from fastsess import ops
from tests.ops import inputs
from tests.ops.backends import in_float32, large

LINEAR, TARGET_ATTENTION = "linear_cross_entropy", "target_attention_cross_entropy"
SIZES = [
    (0, 0, 4),
    (0, 5, 4),
    (3, 5, 0),
    (1, 1, 1),
    (4, 1, 8),
    (1, 65, 7),
    (17, 63, 1),
    (7, 129, 17),
    (33, 64, 16),
    (5, 19, 257),
    large(129, 7, 5),
    large(127, 193, 100),
    large(257, 1025, 33),
    large(513, 131, 128),
    large(2, 20_001, 9),
]


@pytest.mark.parametrize(("batch", "n_items", "width"), SIZES)
@pytest.mark.parametrize("terms", [(), inputs.TERMS], ids=["bare", "all_terms"])
def test_sizes(backend, batch, n_items, width, terms):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(batch, n_items, width, terms))


@pytest.mark.parametrize("term", inputs.TERMS)
def test_single_optional_term(backend, term):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(terms=[term]))


@pytest.mark.half_precision
def test_large_logits(backend):
    backend.assert_matches(LINEAR, inputs.scale_inputs(inputs.linear_cross_entropy(60, 130, 20, ()), x=100))


@pytest.mark.parametrize("slope", [-4, 4])
def test_large_monotonic_item_offsets(backend, slope):
    arguments = inputs.make_exact_scores(9, 200, 3) | {"targets": inputs.make_indices(9, 200)}
    backend.assert_matches(LINEAR, arguments | {"item_offset": slope * torch.arange(200.0) - 300})


@pytest.mark.parametrize("kept", [slice(260, None), slice(0, 3), slice(1, None, 2), slice(150, 151)], ids=str)
def test_removed_items(backend, kept):
    arguments = inputs.linear_cross_entropy(7, 270, 9, ["pairs"])
    kept_items = torch.arange(270)[kept]
    item_offset = torch.full((270,), -torch.inf).index_fill(0, kept_items, 0)
    backend.assert_matches(
        LINEAR, arguments | {"item_offset": item_offset, "targets": kept_items[inputs.make_indices(7, len(kept_items))]}
    )


def test_pairs_masking_leading_tiles(backend):
    arguments = inputs.linear_cross_entropy(3, 140, 9, ())
    removed = ops.Pairs(inputs.lengths_to_offsets([0, 130, 0]), torch.randperm(130), torch.full((130,), -torch.inf))
    backend.assert_matches(LINEAR, arguments | {"pairs": removed, "targets": torch.tensor([5, 135, 139])})


def test_repeated_pairs_on_target(backend):
    arguments = inputs.linear_cross_entropy(3, 70, 9, ())
    repeated = ops.Pairs(
        inputs.lengths_to_offsets([4, 0, 3]), torch.tensor([69, 2, 69, 69, 0, 64, 0]), inputs.make_floats(7)
    )
    backend.assert_matches(LINEAR, arguments | {"pairs": repeated, "targets": torch.tensor([69, 2, 64])})


def test_batch_larger_than_max_tile(backend):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(133, 7, 5, ["pairs"]))


def test_frozen_item_table(backend):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(), inputs.with_gradients_for("x", "attention.keys"))


def test_empty_pairs(backend):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(terms=()) | {"pairs": inputs.make_pairs([0] * 9, 70)})


def test_identical_targets(backend):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(40, terms=()) | {"targets": torch.full((40,), 69)})


def test_zero_vectors(backend):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(), inputs.with_zero_rows("x", "items"))


@pytest.mark.parametrize("name", ["x", "items"])
def test_nan_propagates_to_loss(backend, name):
    arguments = inputs.linear_cross_entropy(terms=()) | {"targets": torch.zeros(9, dtype=torch.int64)}
    arguments[name].detach()[5, 1] = torch.nan
    assert backend.run(LINEAR, arguments).isnan()


@pytest.mark.large
@in_float32
def test_scores_exceeding_workspace(backend):
    backend.assert_matches(LINEAR, inputs.linear_cross_entropy(128, 300_007, 3, ["item_offset", "pairs"]))


@pytest.mark.parametrize(
    "lengths",
    [
        [],
        [0],
        [0, 0, 0],
        [1],
        [1] * 17,
        [0, 2, 0, 0, 7, 0],
        [2, 17, 1],
        large([15, 16, 17, 131]),
        large([3, 1100, 2] + [4] * 140),
    ],
    ids=lambda lengths: f"{len(lengths)}_sessions_{sum(lengths)}_keys",
)
def test_session_lengths(backend, lengths):
    backend.assert_matches(TARGET_ATTENTION, inputs.target_attention_cross_entropy(lengths, width=9))


@pytest.mark.large
@in_float32
def test_target_attention_exceeding_workspace(backend):
    backend.assert_matches(TARGET_ATTENTION, inputs.target_attention_cross_entropy([1, 7, 0, 3] * 6, 150_001, 3))


def test_large_key_logits(backend):
    arguments = inputs.target_attention_cross_entropy([4] * 9)
    exact = {"keys": inputs.make_integer_floats(36, 20, limit=30), "items": inputs.make_integer_floats(70, 20)}
    backend.assert_matches(TARGET_ATTENTION, arguments | exact)


def test_counts_equal_repeated_keys(backend):
    arguments = inputs.target_attention_cross_entropy(counts=True)
    backend.assert_matches(TARGET_ATTENTION, arguments)

    repeats = arguments["counts"].long()
    expanded = {name: arguments[name].repeat_interleave(repeats, 0) for name in ("keys", "values")}
    expanded |= {"offsets": inputs.lengths_to_offsets(repeats.tolist())[arguments["offsets"]], "counts": None}
    torch.testing.assert_close(
        backend.run_reference(TARGET_ATTENTION, arguments),
        backend.run_reference(TARGET_ATTENTION, arguments | expanded),
    )
