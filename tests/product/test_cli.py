"""The command line, from a raw log to recommendations."""

import csv
import json

import numpy as np
import pytest

import fastsess
from tests.helpers import SHARED, TINY_ARGUMENTS, every_model, get_dataset, run_cli, run_cli_json, run_python

pytest.importorskip("duckdb")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory, (sessions, _, attributes) = tmp_path_factory.mktemp("shop"), get_dataset()
    rows = zip(
        np.repeat(np.arange(len(sessions)), sessions.lengths),
        sessions.item_ids[sessions.clicks],
        sessions.times,
        strict=True,
    )
    triples = [(attributes.item_ids[item], *attributes.leaves[leaf]) for item, _, leaf in attributes.triples]
    tables = {"clicks": [("session", "item", "time"), *rows], "items": [("item", "parent", "leaf"), *triples]}
    for name, table in tables.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(table)
    run_cli_json("train", directory / "clicks.csv", "--out", directory / "model", *TINY_ARGUMENTS)
    return directory


@every_model
def test_train_evaluate_and_recommend(name, files, tmp_path):
    log = files / "clicks.csv"
    options = ["--model", name, "--items", files / "items.csv", "--test", "7d", *TINY_ARGUMENTS]
    train_result = run_cli_json("train", log, "--out", tmp_path, *options)
    assert train_result["examples_per_second"] > 0 and train_result["backend"] == run_cli_json("info")["backend"]
    assert train_result["baselines"].keys() == {"popularity", "transitions", "recency"}
    assert run_cli_json("evaluate", tmp_path, log, "--test", "7d")["test"] == train_result["test"]
    assert list(map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())) == train_result["history"]
    model = fastsess.load(tmp_path)
    a, b = model.item_ids[:2]
    result = run_cli_json("recommend", tmp_path, a, "?", b, "-k", 3, "--times", "10,20,900")
    assert (result["scores"], result["unknown"]) == (model.recommend([[a, b]], 3, times=[[10, 900]]).scores[0], ["?"])


def test_train_writes_learning_curves(files):
    pytest.importorskip("matplotlib")
    assert (files / "model" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_prints_model_and_baselines(files):
    status, out, _ = run_cli("evaluate", files / "model", files / "clicks.csv", "--allow-overlap")
    assert status == 0
    assert all(word in out for word in ("HR@5", "MRR@10", "NDCG@20", "popularity", "transitions", "repeated targets"))
    result = run_cli_json("evaluate", files / "model", files / "clicks.csv", "--allow-overlap")
    values = result["hr@20"], *result["intervals"]["hr@20"], result["slices"]["new"]["hr@20"]
    assert "HR@20 {:.2f} {:.2f} to {:.2f} {:.2f}".format(*(100 * value for value in values)) in " ".join(out.split())


def test_train_stops_resumes_and_warm_starts(files, tmp_path):
    train = ["train", files / "clicks.csv", "--out", tmp_path / "run", *TINY_ARGUMENTS]
    stopped = run_cli_json(*train, "--max-steps", 3)
    assert (stopped["steps"], stopped["finished"], "test" in stopped) == (3, False, False)
    assert run_cli_json(*train, "--resume")["finished"]
    warm_start = run_cli_json("train", files / "clicks.csv", "--from", tmp_path / "run", "--out", tmp_path / "later")
    assert warm_start["history"][0]["loss"] < run_cli_json(*train)["history"][0]["loss"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_recommend_writes_all_sessions(suffix, files, tmp_path):
    import duckdb

    model, out, deny = fastsess.load(files / "model"), tmp_path / f"next.{suffix}", tmp_path / "deny.txt"
    deny.write_text("\r\n".join(model.item_ids[-5:]), "utf-8-sig")
    options = ["--sessions", files / "clicks.csv", "--out", out, "-k", 4, "--exclude-seen", "--deny", deny]
    run_cli_json("recommend", files / "model", *options)
    expected = model.recommend(files / "clicks.csv", 4, exclude_seen=True, deny=model.item_ids[-5:])
    assert [item for (item,) in duckdb.sql(f"SELECT item FROM '{out}'").fetchall()] == expected.columns()[
        "item"
    ].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv --out new", "missing.csv"),
        ("train clicks.csv --out .", "not a fastsess model"),
        ("train clicks.csv --out items.csv", "is a file"),
        ("train clicks.csv --out new --model bert", "unknown model"),
        ("train clicks.csv --out new --set epochs", "KEY=VALUE"),
        ("train clicks.csv --out new --set seed=1", "unknown setting 'seed'"),
        ("train clicks.csv --out new --max-steps 0", "max_steps"),
        ("train clicks.csv --out new --from model --model tagnn", "--from"),
        ("evaluate nowhere clicks.csv", "not a saved model"),
        ("recommend model", "give the clicked items"),
        ("recommend model a --times soon", "epoch seconds"),
        ("recommend model --sessions clicks.csv --out clicks.csv", "would replace the input"),
        ("recommend model --sessions c*.csv --out clicks.csv", "would replace the input"),
        ("recommend model --sessions **/c*.csv --out model/../clicks.csv", "would replace the input"),
        ("recommend model a --items i*.csv --out items.csv", "would replace the input"),
        ("recommend model a --exclude-seen false", "--exclude-seen takes no value"),
        ("recommend model --cold True a", "--cold takes no value"),
        ("train clicks.csv --out new --skip-bad-rows no", "--skip-bad-rows takes no value"),
        ("train missing.csv --out new --set blocks=2", "gcsan"),
        ("train missing.csv --out clicks.csv/new", "cannot write to clicks.csv/new"),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_message(arguments, message, files, monkeypatch):
    monkeypatch.chdir(files)
    status, out, err = run_cli(*arguments.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not (files / "new").exists()


def test_output_cannot_replace_a_part_of_the_input_directory(files, tmp_path):
    for name in ("part-0.csv", "part-1.csv"):
        (tmp_path / name).write_text("session,item\n1,a\n")
    status, _, stderr = run_cli("recommend", files / "model", "--sessions", tmp_path, "--out", tmp_path / "part-1.csv")
    assert status == 2 and "would replace the input" in stderr
    assert (tmp_path / "part-1.csv").read_text() == "session,item\n1,a\n"


def test_control_characters_in_ids_are_escaped(tmp_path):
    fastsess.Recommender(width=4, epochs=1).fit([["\x1b[2Jx", "[bold]y"]], out=tmp_path, progress=False)
    _, out, err = run_cli("recommend", tmp_path, "[bold]y", "\x1b[31m")
    assert "\x1b" not in out + err and "[bold]y" in out


@pytest.mark.parametrize("arguments", [[], ["train"], ["evaluate"], ["recommend"], ["inspect"], ["study"]])
def test_help_shows_no_value_for_flags(arguments):
    status, stdout, _ = run_cli(*arguments, "--help")
    assert status == 0 and "--help" in stdout
    assert "bool" not in stdout.lower()


def test_boolean_word_is_an_item_unless_it_follows_a_flag(files):
    assert run_cli_json("recommend", files / "model", "false", "--exclude-seen", "1")["unknown"] == ["false", "1"]


def test_version_flag_prints_version():
    assert run_cli("--version")[:2] == (0, f"fastsess {fastsess.__version__}\n")


def test_train_lists_attribute_fields(files, tmp_path):
    arguments = ["--items", files / "items.csv", "--out", tmp_path, "--max-steps", 1, "--json"]
    _, stdout, stderr = run_cli("train", files / "clicks.csv", *arguments)
    assert "attribute fields: brand, category, colour" in stderr
    assert json.loads(stdout)["attribute_fields"] == ["brand", "category", "colour"]


def test_help_imports_no_numerical_library():
    run = run_python("-X", "importtime", "-m", "fastsess", "train", "--help")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--recipe" in run.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "duckdb"}


def test_demo_is_marked_synthetic_and_outperforms_baselines(tmp_path):
    result = run_cli_json("demo", "--out", tmp_path)
    assert fastsess.load(tmp_path).recommend([result["session"]], k=5).items == [result["items"]]
    assert result["synthetic"] and len(result["items"]) == 5
    for key in ("hr@20", "mrr@20"):
        assert result["test"][key] > max(baseline[key] for baseline in result["baselines"].values())


LOGS = [
    ("dressipi/views.csv.gz", "dressipi/item_features.csv.gz"),
    ("eshop/clicks.csv.gz", "eshop/clicks.csv.gz"),
    ("raw/diginetica-views.csv", "raw/diginetica-categories.csv.gz"),
    *((f"raw/{name}", None) for name in ("yoochoose-train.tsv", "yoochoose-test.tsv", "yoochoose-clicks.dat")),
    *((f"raw/{name}", None) for name in ("dressipi-sessions.csv", "retailrocket-sessions.tsv", "otto.jsonl")),
]


@pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="the public data is not beside the checkout")
@pytest.mark.parametrize(("log", "items"), LOGS)
def test_public_logs_need_no_preprocessing(log, items, tmp_path):
    attributes = ["--items", SHARED / "data" / items] if items else []
    run_cli_json("train", SHARED / "data" / log, "--out", tmp_path, "--max-steps", 3, *attributes, *TINY_ARGUMENTS)
    clicks = fastsess.load(tmp_path).item_ids[:2]
    result = run_cli_json("recommend", tmp_path, *clicks)
    assert len(result["items"]) == 20 and not result["fallback"]


@pytest.mark.parametrize(("has_items", "expected_scale"), [(False, 0), (True, 12)])
def test_train_paper_recipe_scores_by_cosine_only_with_attributes(has_items, expected_scale, files, tmp_path):
    items = ["--items", files / "items.csv"] * has_items
    run_cli_json("train", files / "clicks.csv", "--out", tmp_path, "--recipe", "paper", "--max-steps", 1, *items)
    assert fastsess.load(tmp_path).settings.scale == expected_scale
