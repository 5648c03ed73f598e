"""The session kNN model equals a naive reference of its equations, and works wherever a neural model does."""

import functools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest

import fastsess
from fastsess.errors import CorruptDataError
from fastsess.inference import session_index
from tests.helpers import get_dataset, run_cli_json, write_log

SMALL = {"recent_sessions": 25, "nearest_sessions": 9}
CASES = [
    {"variant": "stan"},
    {"variant": "stan", "click_decay": 2.5, "session_decay": 0.1, "distance_decay": 0.5, "max_clicks": 3, **SMALL},
    {"variant": "stan", "click_decay": 1e-5, **SMALL},
    {"variant": "vsknn", "click_weighting": "quadratic", "match_weighting": "linear", "idf_weight": 10},
    {"variant": "vsknn", "click_weighting": "same", "match_weighting": "quadratic", "idf_weight": 0, **SMALL},
    {"variant": "vsknn", "click_weighting": "log", "idf_weight": 2, "max_clicks": 4, **SMALL},
]


@functools.cache
def fit_model(**settings):
    return fastsess.Recommender("sknn", **settings).fit(get_dataset()[0], progress=False)


def get_prefixes():
    train, test, _ = get_dataset()
    return [*test.to_lists()[:25], train.item_ids[:14].tolist(), train.item_ids[:1].tolist()]


def compute_reference_scores(sessions, prefix, settings):
    """{item: score}, for the items with a positive score."""
    prefix = prefix[-settings.max_clicks :]
    n, last_position = len(prefix), {item: t for t, item in enumerate(prefix, 1)}
    is_stan = settings.variant == "stan"
    weight = {
        "stan": lambda t: math.exp((t - n) / settings.click_decay),
        "same": lambda t: 1,
        "quadratic": lambda t: (t / n) ** 2,
        "log": lambda t: 1 / math.log10(n - t + 1.7),
    }["stan" if is_stan else settings.click_weighting]
    similarities = {}
    for index in [i for i, s in enumerate(sessions) if set(s) & set(prefix)][::-1][: settings.recent_sessions]:
        overlap = sum(weight(t) for item, t in last_position.items() if item in sessions[index])
        recency = math.exp(-(len(sessions) - 1 - index) / len(sessions) / settings.session_decay)
        norms = math.hypot(*map(weight, last_position.values())) * len(set(sessions[index])) ** 0.5
        similarities[index] = recency * overlap / norms if is_stan else overlap / len(last_position)
    scores, click_counts = defaultdict(float), Counter(item for session in sessions for item in session)
    for index in sorted(similarities, key=lambda i: -np.float32(similarities[i]))[: settings.nearest_sessions]:
        positions = {item: p for p, item in enumerate(sessions[index])}
        shared = positions.keys() & last_position.keys()
        delta, anchor = n + 1 - max(map(last_position.get, shared)), max(map(positions.get, shared))
        for item, position in positions.items():
            if is_stan:
                factor = math.exp(-abs(position - anchor) / settings.distance_decay)
            else:
                factor = max(0, 1 - delta / 10) if settings.match_weighting == "linear" else 1 / delta**2
                factor *= 1 + settings.idf_weight * max(0, math.log(len(sessions) / click_counts[item]))
            scores[item] += similarities[index] * factor
    return {item: score for item, score in scores.items() if np.float32(score) > 0}


@pytest.mark.parametrize("settings", CASES)
def test_scores_match_the_reference(settings):
    model, sessions, prefixes = fit_model(**settings), get_dataset()[0].to_lists(), get_prefixes()
    full, top = model.recommend(prefixes, k=99), model.recommend(prefixes, k=7)
    popular = model.recommend([[]], k=99).items[0]
    for prefix, items, scores, top_items in zip(prefixes, full.items, full.scores, top.items, strict=True):
        expected = compute_reference_scores(sessions, prefix, model.settings)
        assert dict(zip(items, scores[: len(expected)], strict=False)) == pytest.approx(expected, rel=1e-6)
        assert items[len(expected) :] == [item for item in popular if item not in expected]
        assert scores == sorted(scores, reverse=True) and top_items == items[:7]


def test_results_are_independent_of_batch_and_threads(monkeypatch):
    model, prefixes = fit_model(**SMALL), [*get_prefixes(), ["unknown"]]
    alone = [model.recommend([prefix]) for prefix in prefixes]
    monkeypatch.setattr(session_index, "ROWS_PER_TASK", 4)
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    batched = model.recommend(prefixes)
    assert (batched.items, batched.scores) == ([row.items[0] for row in alone], [row.scores[0] for row in alone])
    assert batched.fallback.tolist() == [False] * (len(prefixes) - 1) + [True]


def test_ties_go_to_the_less_clicked_item_whatever_the_target():
    train = [["a", "b", "c"], ["b", "d"]]
    model = fastsess.Recommender("sknn", variant="vsknn", idf_weight=0).fit(train, progress=False)
    assert model.recommend([["a"]]).items == [["a", "c", "b", "d"]]
    assert [model.evaluate([["a", target]], k=4)["mrr@4"] for target in "acbd"] == [1, 1 / 2, 1 / 3, 1 / 4]


def test_filters_equal_filtering_the_full_ranking():
    model, prefixes = fastsess.Recommender("sknn", **SMALL).fit(get_dataset()[0], progress=False), get_prefixes()
    ids, full = model.item_ids, model.recommend(prefixes, k=99).items
    allowed = set(ids[::2]) - set(ids[-9:])
    actual = model.recommend(prefixes, 15, exclude_seen=True, allow=ids[::2], deny=ids[-9:]).items
    assert actual == [[i for i in row if i in allowed - set(p)][:15] for row, p in zip(full, prefixes, strict=True)]
    actual = model.recommend(prefixes[:2], candidates=[ids[:5], None]).items
    assert actual == [[item for item in full[0] if item in ids[:5]], full[1][:20]]
    model.set_filter_attributes({item: {"group": item[-1] + "x"} for item in ids})
    actual = model.recommend(prefixes, 10, max_per={"group": 1}).items
    assert actual == [[i for n, i in enumerate(row) if all(i[-1] != j[-1] for j in row[:n])] for row in full]
    assert model.similar(ids[:3]).items == model.recommend([[item] for item in ids[:3]], exclude_seen=True).items


def test_explanations_separate_neighbor_scores_from_the_fallback():
    result = fit_model(nearest_sessions=1).recommend(get_prefixes()[:1], explain=True)
    terms, scores = result.explanations, result.scores[0]
    assert min(scores) < 0 < max(scores)
    assert terms["cooccurrence"][0] == [max(score, 0) for score in scores]
    assert terms["popularity"][0] == [min(score, 0) for score in scores]


def test_warm_start_on_a_cumulative_log_equals_one_fit(tmp_path):
    train = get_dataset()[0]
    fastsess.Recommender("sknn").fit(train.take(slice(20)), out=tmp_path, progress=False)
    model = fastsess.load(tmp_path).configure(**SMALL).fit(train, progress=False)
    actual, expected = (each.recommend(get_prefixes(), k=99).scores for each in (model, fit_model(**SMALL)))
    assert actual == expected


def test_commands_train_resume_and_evaluate(tmp_path):
    train, test, _ = get_dataset()
    logs = write_log(tmp_path / "train.csv", train), write_log(tmp_path / "test.csv", test)
    arguments = "train", logs[0], "--test", logs[1], "--out", tmp_path / "model"
    expected = fit_model(variant="vsknn").evaluate(test)
    assert run_cli_json(*arguments, "--model", "sknn", "--set", "variant=vsknn")["test"] == expected
    assert run_cli_json(*arguments, "--resume")["test"] == expected
    assert run_cli_json("evaluate", tmp_path / "model", logs[1])["test"] == expected


def test_load_rejects_an_item_index_out_of_range(tmp_path):
    model = fastsess.Recommender("sknn").fit([["a", "b"]], progress=False)
    model.fitted_model.network.encoder.backbone.clicks[0] = 2
    model.save(tmp_path)
    with pytest.raises(CorruptDataError, match="out of range"):
        fastsess.load(tmp_path)


def test_compare_and_tune_use_only_its_own_settings():
    train, test, attributes = get_dataset()
    options = {"attributes": attributes, "seeds": 1, "epochs": 1, "nearest_sessions": 9, "progress": False}
    rows = fastsess.compare(train, test, models="sknn,stamp", **options).rows
    assert [row.label for row in rows[3:]] == ["sknn", "stamp", "stamp+attrgau"]
    assert rows[3].metrics["mrr@20"].mean == pytest.approx(fit_model(nearest_sessions=9).evaluate(test)["mrr@20"])
    pytest.importorskip("optuna")
    settings = fastsess.tune(train, model="sknn", variant="vsknn", trials=3, progress=False).settings
    assert "click_weighting" in settings and not {"click_decay", "learning_rate"} & settings.keys()
    assert fastsess.Recommender("sknn", **settings).settings.variant == "vsknn"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastsess.Recommender("sknn", epochs=2), "not supported by session kNN"),
        (lambda: fastsess.Recommender("sknn", variant="stan", idf_weight=1), "has no effect"),
        (lambda: fastsess.Recommender("sknn", attributes={"a": {"color": "red"}}), "takes no item attributes"),
        (lambda: fit_model().item_vectors(), "has no item or session vectors"),
        (lambda: fit_model().session_vectors([["a"]]), "has no item or session vectors"),
    ],
)
def test_unsupported_arguments_raise(call, message):
    with pytest.raises(fastsess.InputError, match=message):
        call()
