"""The comparison with other libraries gives each the same data and the same metrics. No peer is installed here."""

import json

import pandas as pd
import pytest

import fastsess
from bench.peers import pipelines, scoring
from bench.peers.adapters import fastsess as fastsess_adapter
from bench.peers.adapters.common import read_training_clicks
from bench.scale import generate_clicks
from fastsess.registry import DEFAULT_MODEL

TEST_DAYS = 10


@pytest.fixture
def log_path(tmp_path):
    clicks = pd.DataFrame(generate_clicks(1_000, 400))
    clicks["date"] = pd.to_datetime(clicks.pop("timestamp"), unit="s")
    clicks.to_csv(tmp_path / "clicks.csv", index=False)
    return tmp_path / "clicks.csv"


def test_read_training_clicks_matches_fastsess_split(log_path):
    expected, _ = fastsess.read_sessions(log_path).split(f"{TEST_DAYS}d")
    actual = read_training_clicks(log_path, TEST_DAYS).groupby("session_id")["item_id"].agg(list)
    assert sorted(actual) == sorted(expected.to_lists())


def test_score_rankings_matches_evaluate(log_path, monkeypatch):
    monkeypatch.chdir(log_path.parent)
    training_sessions, test_sessions = fastsess.read_sessions(log_path).split(f"{TEST_DAYS}d")
    result = fastsess_adapter.train(DEFAULT_MODEL, {"width": 8, "epochs": 2}, log_path, TEST_DAYS, timeout=1)
    assert result["session_count"] == len(training_sessions)
    prefixes, targets = scoring.build_examples(test_sessions.to_lists())
    (prefixes_path := log_path.with_name("prefixes.json")).write_text(json.dumps(prefixes))
    actual = scoring.score_rankings(fastsess_adapter.recommend(prefixes_path, scoring.CUTOFF), targets, [])
    expected = fastsess.load(fastsess_adapter.MODEL_PATH).evaluate(test_sessions)
    assert expected["unknown_targets"] > 0 and expected["hr@20"] > 0
    assert actual == pytest.approx({"hr": expected["hr@20"], "mrr": expected["mrr@20"]})


def test_score_rankings_extends_only_short_rankings():
    rankings = [["b", "x"], [], [str(item) for item in range(scoring.CUTOFF)]]
    actual = scoring.score_rankings(rankings, ["a", "a", "a"], popular_items=["b", "a"])
    assert actual == pytest.approx({"hr": 2 / 3, "mrr": (1 / 3 + 1 / 2) / 3})


def test_read_stored_rows_requires_the_same_protocol(tmp_path):
    path, rows = tmp_path / "results.json", {"fastsess": {"hr": 0.5}}
    assert pipelines.read_stored_rows(path, {"timeout": 300}) == {}
    path.write_text(json.dumps({"protocol": {"timeout": 300}, "rows": rows}))
    assert pipelines.read_stored_rows(path, {"timeout": 300}) == rows
    assert pipelines.read_stored_rows(path, {"timeout": 60}) == {}
