"""A model reads later logs with the options and the split of its training log."""

import pickle

import pytest

import fastsess
from fastsess.data.synthetic import generate_shop
from tests.helpers import TINY_ARGUMENTS, run_cli, run_cli_json, write_log

pytest.importorskip("duckdb")
SESSIONS = generate_shop(400, 60, seed=1)[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return (log, model directory, result of `train`). Every fourth row of the log is not a view."""
    directory = tmp_path_factory.mktemp("stored")
    log = write_log(directory / "log.csv", SESSIONS)
    rows = [f"{row},{'view' if n % 4 else 'impression'}" for n, row in enumerate(log.read_text().splitlines()[1:])]
    log.write_text("\n".join(["session,thing,time,event", *rows]))
    options = ["--item", "thing", "--events", "view", "--test", "7d", *TINY_ARGUMENTS]
    return log, directory / "model", run_cli_json("train", log, "--out", directory / "model", *options)


def test_evaluate_reproduces_the_metrics_of_train(run):
    log, model, result = run
    assert run_cli_json("evaluate", model, log, "--test", "7d")["test"] == result["test"]
    assert run_cli_json("evaluate", model, log)["test"] == result["test"]
    assert fastsess.load(model).evaluate(log) == result["test"]
    stderr = run_cli("evaluate", model, log)[2]
    assert "--item thing --events view" in stderr and "--test 7d" in stderr


def test_separate_test_log_is_not_split_and_needs_none_of_the_columns(run, tmp_path):
    later = generate_shop(100, 60, seed=2)[0]
    assert run_cli_json("evaluate", run[1], write_log(tmp_path / "a.csv", later))["examples"] == later.n_examples


def test_stored_options_can_be_overridden(run):
    log, model, result = run
    arguments = ["evaluate", model, log, "--test", "7d"]
    overridden = run_cli_json(*arguments, "--events", "view,impression")
    assert overridden["examples"] > result["test"]["examples"]
    assert run_cli_json(*arguments, "--ignore-stored-options", "--item", "thing") == overridden


def test_recommend_reads_sessions_with_stored_options(run, tmp_path):
    log, directory, _ = run
    model = fastsess.load(directory)
    expected = model.recommend(fastsess.read_sessions(log, item="thing", events="view"), k=1).items
    assert model.recommend(log, k=1).items == expected
    run_cli_json("recommend", directory, "--sessions", log, "--out", tmp_path / "next.csv", "-k", 1)
    assert [[row.split(",")[2]] for row in (tmp_path / "next.csv").read_text().splitlines()[1:]] == expected


def test_warm_start_applies_and_keeps_stored_options(run, tmp_path):
    log, model, result = run
    later = run_cli_json("train", log, "--from", model, "--out", tmp_path)
    assert (later["examples"], later["test"]["examples"]) == (result["examples"], result["test"]["examples"])
    assert run_cli_json("evaluate", tmp_path, log)["test"] == later["test"]
    unsplit = run_cli_json("train", log, "--from", model, "--out", tmp_path, "--test", "none")
    assert unsplit["examples"] == result["examples"] + result["test"]["examples"] and "test" not in unsplit


def test_collapse_repeats_is_stored_for_lists_and_split_directories(tmp_path):
    (tmp_path / "all_train_seq.txt").write_bytes(pickle.dumps([["a", "a", "b"], ["b", "b", "a"]]))
    (tmp_path / "test.txt").write_bytes(pickle.dumps([["a", "b", "b", "a"]]))
    result = run_cli_json("train", tmp_path, "--collapse-repeats", "--out", tmp_path / "model", *TINY_ARGUMENTS)
    assert run_cli_json("evaluate", tmp_path / "model", tmp_path)["examples"] == result["test"]["examples"] == 2
    model, lists = fastsess.load(tmp_path / "model"), [["a", "a", "a", "b"]]
    assert model.evaluate(lists)["examples"] == 1
    assert model.evaluate(fastsess.read_sessions(lists))["examples"] == 3
