"""Metrics, baselines and slices."""

import math
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

import fastsess
from fastsess.data import Sessions
from fastsess.errors import DivergenceError
from tests.helpers import create_recommender, every_model, get_dataset, get_fitted_model, have_equal_weights


def list_examples(sessions):
    lists = sessions.to_lists()
    times = np.split(sessions.times, sessions.offsets[1:-1])
    return [(s[:n], s[n], t[:n].tolist()) for s, t in zip(lists, times, strict=True) for n in range(1, len(s))]


@every_model
def test_metrics_recomputed_from_recommend_equal_evaluate(name):
    model, test = get_fitted_model(name), get_dataset()[1]
    prefixes, targets, times = zip(*list_examples(test), strict=True)
    lists, metrics = model.recommend(prefixes, times=times).items, model.evaluate(test)
    for k in (5, 10, 20):
        ranks = [row.index(target) + 1 for row, target in zip(lists, targets, strict=True) if target in row[:k]]
        assert metrics[f"hr@{k}"] == pytest.approx(len(ranks) / len(targets))
        assert metrics[f"mrr@{k}"] == pytest.approx(sum(1 / rank for rank in ranks) / len(targets))
        assert metrics[f"ndcg@{k}"] == pytest.approx(sum(1 / math.log2(1 + rank) for rank in ranks) / len(targets))
        assert metrics[f"coverage@{k}"] == len({item for row in lists for item in row[:k]}) / len(model.item_ids)


def create_constant_model(name, value):
    model = create_recommender(name).fit(get_dataset()[0], max_steps=1, progress=False)
    for weights in model.fitted_model.network.parameters():
        torch.nn.init.constant_(weights, value)
    return model


@every_model
def test_constant_scores_do_not_exceed_chance_level(name):
    model = create_constant_model(name, 0)
    assert model.evaluate(get_dataset()[1])["hr@20"] <= 20 / len(model.item_ids)


@every_model
def test_evaluate_raises_on_nan_scores(name):
    with pytest.raises(DivergenceError, match="NaN"):
        create_constant_model(name, math.nan).evaluate(get_dataset()[1])


@every_model
def test_evaluate_counts_unknown_items_and_keeps_every_example(name):
    model = get_fitted_model(name)
    a, b = model.item_ids[:2]
    metrics = model.evaluate([[a, "?", b], ["?", a]], k=99)
    assert metrics["hr@99"] == pytest.approx(2 / 3)
    assert [metrics[key] for key in ("examples", "unknown_targets", "unknown_clicks", "fallback_examples")] == [
        3,
        1,
        2,
        1,
    ]


def test_baselines_and_slices_match_manual_counts():
    train = [["a", "b"]] * 5 + [["a", "c"]] * 3 + [["d", "a"]] * 4 + [["b", "e"]]
    model = create_recommender().fit(train, progress=False)
    report = model.report([["a", "c", "a"], ["b", "e"], ["?", "b", "??"]], k=5)
    # Targets c, a, e, b and an unknown one. By popularity the order is a, b, d, c, e.
    assert report.baselines["popularity"]["mrr@5"] == pytest.approx((1 / 4 + 1 + 1 / 5 + 1 / 2) / 5)
    assert report.baselines["transitions"]["mrr@5"] == pytest.approx((1 / 2 + 1 + 1 + 1 / 2) / 5)
    sizes = {name: row["examples"] for name, row in report.slices.items()}
    assert sizes == {"head": 1, "middle": 1, "tail": 2, "repeat": 1, "new": 3, "unknown": 1}


def test_repeat_slice_counts_repeated_targets():
    repeats = Counter(target in prefix for prefix, target, _ in list_examples(get_dataset()[1]))
    assert get_fitted_model().report(get_dataset()[1]).slices["repeat"]["examples"] == repeats[True]


@every_model
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_weights_are_independent_of_test_rows(name, recipe, tmp_path):
    train, models = get_dataset()[0].to_lists()[:80], []
    (tmp_path / "all_train_seq.txt").write_bytes(pickle.dumps(train))
    for test in (([train[0]], [train[1][0]]), ([["other", train[5][1]]] * 9, ["new"] * 9)):
        (tmp_path / "test.txt").write_bytes(pickle.dumps(test))
        models.append(
            create_recommender(name, recipe, True, device="cpu").fit(fastsess.read_sessions(tmp_path), progress=False)
        )
    assert have_equal_weights(*models)


@every_model
def test_memory_is_linear_in_click_count(name):
    offsets = np.append(np.arange(0, 2_000_001, 2), 2_010_000)
    clicks = np.random.default_rng(0).integers(50, size=offsets[-1])
    sessions = Sessions(clicks, offsets, np.arange(50).astype(object))
    get_fitted_model(name)  # imports and compilation are not the data's cost
    tracemalloc.start()
    try:
        model = create_recommender(name, validate=False).fit(sessions, max_steps=2, progress=False)
        recommendations = model.recommend(sessions.take(slice(-100, None)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(recommendations) == 100
    assert peak < 200 * len(clicks)


@every_model
def test_no_tensor_is_as_large_as_batch_by_catalogue(name):
    sessions = np.random.default_rng(0).permutation(6000).reshape(-1, 3).tolist()
    model = create_recommender(name, "paper", batch_size=1000, validate=False, device="cpu")
    with torch.profiler.profile(profile_memory=True) as profile:
        model.fit(sessions, max_steps=1, progress=False).evaluate(sessions, allow_overlap=True)
    assert 6000 * 20 * 4 <= max(event.self_cpu_memory_usage for event in profile.events()) < 1000 * 6000 * 4 / 4
