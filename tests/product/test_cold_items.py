"""Items with attributes and no training click."""

import functools

import numpy as np
import pytest
import torch

import fastsess
from fastsess.models import AttributeConvolution
from tests.helpers import every_model, get_dataset, get_fitted_model, run_cli, run_cli_json

GROUPS = "abcdefgh"
COLD = [f"{group}-new" for group in GROUPS]
ROWS = [(f"{group}-{n}", "group", group) for group in GROUPS for n in [*range(6), "new"]] + [("odd", "group", "z")]


def fit_model(name="srgnn"):
    """Sessions stay within a group."""
    rng = np.random.default_rng(0)
    sessions = [[f"{group}-{n}" for n in rng.permutation(6)[:3]] for group in rng.choice([*GROUPS], 500)]
    return fastsess.Recommender(name, ROWS, width=20, epochs=3).fit(sessions, progress=False)


get_cached_model = functools.cache(fit_model)


@every_model
def test_cold_click_ranks_its_group_first(name):
    model = get_cached_model(name)
    result = model.recommend([[item] for item in COLD] + [["odd"]], k=3)
    assert model.cold_item_ids == COLD
    assert result.fallback.tolist() == [False] * len(COLD) + [True]
    assert [{item[0] for item in row} for row in result.items[:-1]] == [{group} for group in GROUPS]


def test_cold_items_are_candidates_only_on_request():
    model, sessions = get_cached_model(), [["c-0", "c-new"], ["c-1"], []]
    default, cold = model.recommend(sessions, k=99), model.recommend(sessions, k=99, cold=True)
    assert all(sorted(row) == sorted(model.item_ids) for row in default.items)
    assert all(sorted(row) == sorted(model.item_ids + COLD) for row in cold.items)
    assert [[item for item in row if item not in COLD] for row in cold.items] == default.items
    assert "c-new" in cold.items[1][:7]
    assert model.recommend([["c-1"]], k=1, cold=True, allow=COLD).items == [["c-new"]]
    assert "c-new" not in model.recommend(sessions[:1], k=99, cold=True, exclude_seen=True).items[0]
    assert len(model.item_vectors(cold=True)) == len(model.item_vectors()) + len(COLD)
    with pytest.raises(fastsess.InputError, match="knows from clicks"):
        model.recommend([["c-1"]], allow=COLD)


def test_cold_target_is_a_miss_unless_requested():
    model, test = get_cached_model(), [["a-1", "a-new"], ["b-new", "b-2"]]
    default, cold = model.report(test, k=8), model.report(test, k=8, cold=True)
    assert [default.metrics[key] for key in ("hr@8", "unknown_targets", "unknown_clicks")] == [0.5, 1, 0]
    assert [cold.metrics[key] for key in ("hr@8", "unknown_targets")] == [1, 0]
    assert cold.slices["cold"]["examples"] == 1 and "cold" not in default.slices


def test_adding_cold_items_changes_no_other_score_and_is_saved(tmp_path):
    model = fit_model()
    before = model.recommend([["a-1", "b-new"]], k=99).scores
    model.add_cold_items([("fresh", "group", "d"), ("a-1", "group", "h")]).save(tmp_path)
    loaded = fastsess.load(tmp_path)
    assert loaded.recommend([["a-1", "b-new"]], k=99).scores == before
    assert {item[0] for item in loaded.recommend([["fresh"]], k=3).items[0]} == {"d"}
    with pytest.raises(fastsess.InputError, match="no new item shares"):
        model.add_cold_items([("other", "colour", "red")])


def test_add_cold_items_names_unmatched_item_and_adds_nothing():
    model = get_cached_model()
    with pytest.raises(fastsess.InputError, match=r"1 of the new items share no attribute value.*'stray'"):
        model.add_cold_items([("fresh", "group", "d"), ("stray", "group", "unknown")])
    assert model.cold_item_ids == COLD


def test_recommend_command_accepts_cold_items(tmp_path):
    get_cached_model().save(tmp_path / "model")
    (tmp_path / "new.csv").write_text("item,group\nfresh,d\n")
    result = run_cli_json("recommend", tmp_path / "model", "d-1", "-k", 8, "--cold", "--items", tmp_path / "new.csv")
    assert {"fresh", "d-new"} <= set(result["items"])
    get_fitted_model().save(tmp_path / "plain")
    status, _, message = run_cli("recommend", tmp_path / "plain", "item-1", "--cold")
    assert status == 2 and "trained with attributes" in message


def test_paper_recipe_rejects_cold():
    with pytest.raises(fastsess.InputError, match="enriched_scores=true"):
        get_fitted_model("srgnn", "paper", True).evaluate(get_dataset()[1], cold=True)


@pytest.mark.parametrize("layers", [1, 3])
def test_cold_vector_equals_that_of_item_with_zero_embedding(layers):
    triples = torch.tensor([[0, 0, 0], [0, 1, 2], [1, 0, 0], [2, 0, 1], [2, 1, 2]])
    convolution = AttributeConvolution(triples, (3, 2, 3), 4, layers, leaf_gain=True)
    hubs = convolution.compute_hub_layers(torch.randn(3, 4), layers - 1)
    torch.testing.assert_close(
        convolution.encode_cold_items(triples, 3, hubs), convolution.encode_items(torch.zeros(3, 4), hubs)
    )
