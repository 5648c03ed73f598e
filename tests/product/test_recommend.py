"""`recommend` with the caller's item ids."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastsess
from fastsess.data.synthetic import generate_shop
from tests.helpers import (
    create_recommender,
    every_model,
    every_recipe,
    get_dataset,
    get_fitted_model,
    get_scores_by_item,
    have_equal_weights,
)


@every_model
def test_recommend_preserves_id_types(name):
    ids = ["007", 7, 0, 9223372036854775807, "Kleid-größe 38", "=1+1"]
    model = create_recommender(name).fit([ids, ids[::-1]], progress=False)
    result = model.recommend([["7", "007"]]).items[0]
    assert sorted(map(repr, result)) == sorted(map(repr, ids))
    assert model.recommend([[7]]).scores == model.recommend([["7"]]).scores != model.recommend([["007"]]).scores


@every_model
def test_recommend_skips_unknown_clicks_and_falls_back_to_popularity(name):
    model, train = get_fitted_model(name), get_dataset()[0]
    a, b = model.item_ids[:2]
    result = model.recommend([[a, "?", b, "?"], [], ["?"]], k=3)
    assert result.fallback.tolist() == [False, True, True]
    assert result.scores[0] == model.recommend([[a, b]], k=3).scores[0]
    counts = dict(zip(train.item_ids, np.bincount(train.clicks), strict=True))
    assert [counts[item] for item in result.items[1]] == sorted(counts.values())[::-1][:3]
    assert result.items[1] == result.items[2]
    assert model.recommend([]).items == []


@every_model
def test_filters_apply_before_top_k(name):
    model = get_fitted_model(name)
    ids = model.item_ids
    session = [ids[-1], *ids[-3:-1] * 150]  # its first click is older than any model reads
    unfiltered = model.recommend([session, []], k=99).items
    allow, deny = [*ids[20:], "?"], unfiltered[0][3:6]
    result = model.recommend([session, []], k=10, exclude_seen=True, allow=allow, deny=deny).items
    for row, seen in enumerate([session, []]):
        assert result[row] == [item for item in unfiltered[row] if item in allow and item not in [*deny, *seen]][:10]
    short = model.recommend([ids[:2]], exclude_seen=True, allow=ids[:3])
    assert short.items == [[ids[2]]] and len(short.columns()["item"]) == 1
    assert model.recommend([ids[:2], []], deny=ids).items == [[], []]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sessions": ["a", "b"]}, "lists of ids"),
        ({"k": 0}, "k must be"),
        ({"allow": ["?"]}, "no item that the model knows"),
        ({"deny": "a"}, "deny must be a list"),
        ({"times": [[1, 2, 3]]}, "1 clicks but 3 times"),
    ],
)
def test_recommend_rejects_invalid_arguments(arguments, message):
    with pytest.raises(fastsess.InputError, match=message):
        get_fitted_model().recommend(**({"sessions": [["a"]]} | arguments))


@pytest.mark.parametrize("k", [np.int32(3), np.uint8(3), np.array(3), torch.tensor(3)])
def test_numpy_and_torch_integers_are_accepted_as_k(k):
    model, test = get_fitted_model(), get_dataset()[1]
    assert model.recommend(test, k).items == model.recommend(test, 3).items
    assert model.evaluate(test, k) == model.evaluate(test, 3)
    assert model.evaluate(test, np.array([k, 7])) == model.evaluate(test, [3, 7])


@pytest.mark.parametrize("k", [np.array([]), np.True_, np.array([2.5]), "20", np.array([[1, 2]])])
def test_invalid_k_raises(k):
    with pytest.raises(fastsess.InputError, match="k must be an integer"):
        get_fitted_model().evaluate(get_dataset()[1], k)


@every_model
@every_recipe
def test_default_dtype_does_not_affect_results(name, recipe, tmp_path):
    model, (train, test, _) = get_fitted_model(name, recipe, True), get_dataset()
    model.save(tmp_path)
    expected = model.recommend(test, exclude_seen=True).scores
    torch.set_default_dtype(torch.float64)
    try:
        for candidate in (model, fastsess.load(tmp_path)):
            assert candidate.recommend(test, exclude_seen=True).scores == expected
        new_model = create_recommender(name, recipe, True, negatives=8).fit(train, progress=False)
        assert new_model.item_vectors().dtype == np.float32
        assert new_model.run.history[1]["loss"] < new_model.run.history[0]["loss"]
    finally:
        torch.set_default_dtype(torch.float32)


def test_recommend_keeps_series_index():
    series = pytest.importorskip("pandas").Series({"s7": get_fitted_model().item_ids[:2], "s2": []})
    assert get_fitted_model().recommend(series, k=1).columns()["session"].tolist() == ["s7", "s2"]


def test_unfitted_model_raises():
    with pytest.raises(fastsess.InputError, match="not fitted"):
        create_recommender().recommend([["a"]])


@every_model
def test_recommend_is_thread_safe(name):
    model, sessions = get_fitted_model(name), get_dataset()[1].to_lists()[:40]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda session: model.recommend([session]).items, sessions))
    assert results == [model.recommend([session]).items for session in sessions]


@pytest.mark.parametrize("name", ["srgnn", "gcsan", "egdltp"])
def test_vector_product_equals_score_of_unrelated_items(name):
    model = get_fitted_model(name, attributes=True)
    session = model.item_ids[:3]
    vectors = model.session_vectors([session, []])
    products = dict(zip(model.item_ids, model.item_vectors() @ vectors[0], strict=True))
    counts, node_items = model.fitted_model.catalogue.counts, np.arange(3)
    related_items = [
        model.item_ids[item] for item in counts.compute_features(np.array([0, 3]), node_items, 2 - node_items).items
    ]
    scores = get_scores_by_item(model.recommend([session], deny=related_items))
    assert scores
    assert scores == pytest.approx({item: products[item] for item in scores}, abs=1e-5)
    assert not vectors[1].any()


def test_warm_start_preserves_ndcg():
    train, test = generate_shop(3000, 1500, seed=3)[0].split(0.2)
    older, newer = train.split(0.05)
    model = fastsess.Recommender(width=32, epochs=3).fit(older, progress=False)
    before = model.evaluate(test)["ndcg@20"]
    assert model.configure(epochs=0).fit(newer, progress=False).evaluate(test)["ndcg@20"] >= before


def test_to_pandas_has_one_row_per_recommendation():
    pytest.importorskip("pandas")
    result = get_fitted_model().recommend([get_fitted_model().item_ids[:1], []], k=2)
    table = result.to_pandas()
    assert table[["session", "rank", "fallback"]].values.tolist() == [
        [0, 1, False],
        [0, 2, False],
        [1, 1, True],
        [1, 2, True],
    ]
    assert table["item"].tolist() == result.items[0] + result.items[1]


@every_model
def test_warm_start_learns_new_items(name, tmp_path):
    previous_model = get_fitted_model(name, attributes=True)
    previous_model.save(tmp_path)
    old = previous_model.item_ids
    sessions, attributes = [[old[0], "new"]] * 300, {"new": {"aisle": "unheard of"}}

    frozen = fastsess.load(tmp_path).configure(learning_rate=0, item_learning_rate=1e-30)
    frozen.fit(sessions, attributes=attributes, progress=False)
    assert frozen.item_ids == [*old, "new"]
    np.testing.assert_allclose(frozen.item_vectors()[1:-1, :-1], previous_model.item_vectors()[1:, :-1], atol=1e-6)

    model = (
        fastsess.load(tmp_path).configure(epochs=8, batch_size=16).fit(sessions, attributes=attributes, progress=False)
    )
    assert model.recommend([[old[0]]], k=1).items == [["new"]]
    model.save(tmp_path)
    assert have_equal_weights(fastsess.load(tmp_path), model)
