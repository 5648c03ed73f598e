import pytest
import torch

from fastsess import ops
from fastsess.errors import DivergenceError
from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.backends import large, on_cpu
from tests.ops.ordering import assert_exact_order, assert_near_order

SIZES = [
    (0, 5, 4, 3),
    (3, 0, 4, 3),
    (3, 5, 0, 2),
    (1, 1, 1, 1),
    (1, 65, 7, 20),
    (17, 63, 1, 5),
    (7, 129, 17, 20),
    (5, 19, 257, 4),
    (33, 7, 5, 2),
    large(133, 7, 5, 2),
    large(127, 193, 100, 20),
    large(513, 1025, 33, 50),
    large(2, 50_001, 9, 300),
]


@pytest.mark.parametrize(("batch", "n_items", "width", "k"), SIZES)
def test_sizes(backend, batch, n_items, width, k):
    assert_near_order(backend, inputs.topk(batch, n_items, width, k))


@pytest.mark.parametrize(("batch", "n_items", "width", "k"), SIZES)
def test_ties_are_broken_by_lower_index(backend, batch, n_items, width, k):
    assert_exact_order(backend, inputs.make_exact_scores(batch, n_items, width, with_offsets=batch % 3 == 1), k)


@pytest.mark.parametrize("k", [0, 1, 17, 33, 139, 140, 1000])
def test_any_k(backend, k):
    assert_exact_order(backend, inputs.make_exact_scores(3, 140, 9), k)


@pytest.mark.parametrize("term", inputs.TERMS)
def test_single_optional_term(backend, term):
    assert_near_order(backend, inputs.topk(terms=[term]))


def test_empty_one_key_and_long_sessions(backend):
    assert_near_order(
        backend,
        inputs.topk(4, terms=())
        | {"attention": inputs.make_attention([0, 1, 19 if backend.interpreted else 1100, 2], 20)},
    )


@pytest.mark.parametrize("slope", [-1, 0, 1], ids=["decreasing", "all_equal", "increasing"])
def test_sorted_scores(backend, slope):
    arguments = inputs.scale_inputs(inputs.make_exact_scores(3, 200, 4), x=0)
    assert_exact_order(backend, arguments | {"item_offset": slope * torch.arange(200.0)}, 7)


@pytest.mark.parametrize("kept", [slice(260, None), slice(100, 103), slice(0, 0)], ids=["tail", "fewer_than_k", "none"])
def test_removed_items_come_last_in_index_order(backend, kept):
    item_offset = torch.full((270,), -torch.inf)
    item_offset[kept] = 0
    assert_exact_order(backend, inputs.make_exact_scores(5, 270, 9) | {"item_offset": item_offset}, 7)


def test_pairs_mask_items_per_row(backend):
    removed = ops.Pairs(inputs.lengths_to_offsets([0, 68, 0]), torch.randperm(70)[:68], torch.full((68,), -torch.inf))
    assert_exact_order(backend, inputs.make_exact_scores(3, 70, 9) | {"pairs": removed}, 5)


def test_nan_is_the_highest_score(backend):
    arguments = inputs.make_exact_scores(3, 70, 9) | {"k": 5, "item_offset": torch.zeros(70)}
    arguments["items"].detach()[[66, 3], 0] = arguments["x"].detach()[1, 2] = torch.nan
    arguments["item_offset"][1] = torch.inf
    top_scores, indices = backend.run("topk", arguments)
    assert indices[:, :3].tolist() == [[3, 66, 1], [0, 1, 2], [3, 66, 1]]
    torch.testing.assert_close(
        top_scores.double(), backend.run_reference("topk", arguments)[0], rtol=0, atol=0, equal_nan=True
    )


@on_cpu
@pytest.mark.parametrize("item", [0, 69], ids=["target", "other_item"])
def test_rank_rejects_nan(backend, item):
    arguments = inputs.make_scores() | {"targets": torch.zeros(9, dtype=torch.int64)}
    arguments["items"].detach()[item, 0] = torch.nan
    with pytest.raises(DivergenceError, match="NaN"):
        backend.run("rank", arguments)


@pytest.mark.parametrize(("batch", "n_items"), [(9, 70), large(131, 1030)])
@pytest.mark.parametrize("terms", [(), inputs.TERMS], ids=["bare", "all_terms"])
def test_rank_agrees_with_topk_on_near_ties(backend, batch, n_items, terms):
    arguments = inputs.make_scores(batch, n_items, 33, [term for term in terms if term != "item_offset"])
    arguments["items"] = (torch.randn(33) + 2e-7 * torch.randn(n_items, 33)).requires_grad_()
    ranks = inputs.make_indices(batch, n_items).to(backend.device)
    targets = backend.run("topk", arguments | {"k": n_items})[1].gather(1, ranks[:, None])[:, 0]
    assert torch.equal(backend.run("rank", arguments | {"targets": targets}), ranks + 1)


@pytest.mark.parametrize(("rows", "k"), [(0, 3), (1, 3), (2, 3), (9, 0), (9, 20), (67, 5), large(515, 10)])
@pytest.mark.parametrize("center", [0, 100])
def test_nearest_neighbours(backend, rows, k, center):
    # Integers with an integer mean give exact distances, and so a unique order.
    half = inputs.make_integer_floats(rows // 2, 7).detach()
    x = torch.cat([half, -half, torch.zeros(rows % 2, 7)]) + center
    neighbors = backend.run("nearest_neighbours", {"x": x.requires_grad_(), "k": k})
    assert torch.equal(neighbors.cpu(), reference.nearest_neighbours(x.double(), k))
