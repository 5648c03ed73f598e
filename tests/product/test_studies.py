"""Studies and tuning, on a small generated dataset."""

import csv
import json
from unittest import mock

import numpy as np
import pytest

import fastsess
from fastsess.experiments import conditions
from fastsess.experiments.attribute_rank import compute_attribute_ranks
from fastsess.experiments.plans import PLANS, TrainingCondition
from fastsess.training.trainer import Trainer
from tests.helpers import TINY, TINY_ARGUMENTS, create_recommender, get_dataset, run_cli, run_cli_json


def run_study(name, out, seeds=1, **changes):
    train, test, attributes = get_dataset()
    attributes = None if name == "egdltp-ablation" else attributes
    return fastsess.study(name, train, test, out=out, attributes=attributes, seeds=seeds, **(TINY | changes))


def spy_on_fits():
    return mock.patch.object(Trainer, "run", autospec=True, side_effect=Trainer.run)


def write_log(directory):
    sessions = enumerate(get_dataset()[0].to_lists())
    (directory / "log.csv").write_text("session,item\n" + "".join(f"{n},{i}\n" for n, items in sessions for i in items))
    return directory / "log.csv"


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path)


@pytest.mark.parametrize("name", PLANS)
def test_study_writes_distinct_row_per_variant(name, tmp_path):
    table = run_study(name, tmp_path)
    rows = list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
    assert [(row["condition"], row["variant"]) for row in rows] == [row[:2] for row in PLANS[name].rows]
    assert [float(row["hr@20"]) for row in rows] == [row.compute_mean("hr@20") for row in table.rows]
    assert len({row["mrr@20"] for row in rows}) > len(rows) / 2
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_study_mean_and_std_match_separate_runs(tmp_path):
    row = run_study("noise", tmp_path, seeds=2).rows[0]
    separate = [
        create_recommender(None, seed=seed).fit(get_dataset()[0], progress=False).evaluate(get_dataset()[1])["mrr@20"]
        for seed in (0, 1)
    ]
    assert row.compute_mean("mrr@20") == pytest.approx(np.mean(separate))
    assert row.compute_std("mrr@20") == pytest.approx(abs(separate[0] - separate[1]) / 2**0.5)


def test_interrupted_study_resumes_to_same_table(tmp_path, capsys):
    expected, ends, end_epoch = run_study("depth", tmp_path / "whole"), iter(range(99)), Trainer._end_epoch

    def interrupt_second_run(*arguments):
        if next(ends) == 4:
            raise KeyboardInterrupt
        end_epoch(*arguments)

    with mock.patch.object(Trainer, "_end_epoch", interrupt_second_run), pytest.raises(KeyboardInterrupt):
        run_study("depth", tmp_path / "parts")
    with spy_on_fits() as fits:
        assert run_study("depth", tmp_path / "parts") == expected
    assert fits.call_count == 3 and "resuming after step" in capsys.readouterr().err


def test_studies_share_only_identical_runs(tmp_path):
    run_study("noise", tmp_path)
    with spy_on_fits() as fits:
        groups = run_study("long-tail", tmp_path)
        assert fits.call_count == 0
        run_study("long-tail", tmp_path, dropout=0.1)
        assert fits.call_count == 2
    sizes = [row.compute_mean("examples") for row in groups.rows[::2]]
    assert sum(sizes) == get_dataset()[1].n_examples and max(sizes) - min(sizes) <= 1


def test_noise_preserves_click_order_and_target():
    train, test, _ = get_dataset()
    noisy, ids = conditions.insert_noise(test, train.item_ids, 0.5, 0), test.item_ids[test.clicks]
    examples = [ids[start : end + 1].tolist() for start, end in zip(*test.get_example_ranges(), strict=True)]
    assert [
        [i for i in actual if i in real] for actual, real in zip(noisy.to_lists(), examples, strict=True)
    ] == examples
    assert noisy.item_ids[noisy.clicks[noisy.get_example_ranges()[1]]].tolist() == [example[-1] for example in examples]
    assert sum(noisy.lengths - 1) / sum(len(example) - 1 for example in examples) == pytest.approx(1.5, abs=0.03)
    assert (np.delete(np.diff(noisy.times), noisy.offsets[1:-1] - 1) >= 0).all()


def test_withheld_items_are_removed_and_select_their_examples():
    (train, test, _), training = get_dataset(), TrainingCondition(True, withheld_fraction=0.1)
    removed_items = set(train.item_ids) - set(conditions.subsample_sessions(train, training, 3).item_ids)
    targets = test.item_ids[test.clicks[test.get_example_ranges()[1]]]
    assert len(removed_items) == round(len(train.item_ids) / 10)
    selected = conditions.select_examples("withheld target", train, test, training, 3)
    assert selected.tolist() == [n for n, target in enumerate(targets) if target in removed_items]


def test_attribute_ranks_match_manual_values():
    rows = [("a", "colour", "red"), ("b", "colour", "blue"), ("c", "colour", "red"), ("c", "size", "S")]
    actual = compute_attribute_ranks(fastsess.read_sessions([["a", "b", "bare", "c"]]), fastsess.read_attributes(rows))
    assert actual == pytest.approx({"parent": (1 + 0 + 1 / 2 / 2) / 3, "leaf": (0 + 0 + 1 / 3 / 2) / 3})


def test_study_command_reports_rows(log, tmp_path):
    out = tmp_path / "out"
    actual = run_cli_json("study", "noise", log, "--out", out, "--seeds", 2, *TINY_ARGUMENTS)
    assert [row["condition"] for row in actual["rows"]] == ["0%", "25%", "50%", "75%"]
    assert " ± " in run_cli("study", "noise", log, "--out", out, "--seeds", 2, *TINY_ARGUMENTS)[1].splitlines()[-1]
    (tmp_path / "items.csv").write_text("item,kind\n" + "".join(f"{item},one\n" for item in get_dataset()[0].item_ids))
    actual = run_cli_json("study", "attribute-rank", log, "--out", out, "--items", tmp_path / "items.csv")
    assert [row["mrr"] for row in actual["rows"]] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nois"], "choose from"),
        (["depth"], "needs item attributes"),
        (["egdltp-ablation", "--model", "srgnn"], "is about egdltp"),
        (["noise", "--set", "seeds=2"], "unknown setting"),
        (["noise", "--out", "."], "other than fastsess results"),
    ],
)
def test_study_rejects_invalid_arguments(arguments, cause, log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, message = run_cli("study", arguments[0], log, *arguments[1:])
    assert status == 2 and cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_tuning_starts_from_recipe_and_resumes(tmp_path):
    train = get_dataset()[0]
    first = fastsess.tune(train, trials=2, out=tmp_path, **TINY, dropout=0.2)
    older, newest = train.hold_out()
    assert first.trials[0]["metrics"] == create_recommender(None, dropout=0.2).fit(older, progress=False).evaluate(
        newest
    )
    with spy_on_fits() as fits:
        more = fastsess.tune(train, trials=4, out=tmp_path, **TINY, dropout=0.2)
    assert fits.call_count == 2 and more.trials[:2] == first.trials
    assert len({trial["settings"]["learning_rate"] for trial in more.trials}) == 4
    assert {trial["settings"]["dropout"] for trial in more.trials} == {0.2}
    assert more.metrics["ndcg@20"] == max(trial["metrics"]["ndcg@20"] for trial in more.trials)
    assert fastsess.Recommender(**more.settings).fit(older, progress=False).evaluate(newest) == more.metrics


def test_tuning_is_independent_of_test_set(log, tmp_path):
    results = []
    for items in (["item-1", "item-2"], ["item-7", "item-3"]):
        (tmp_path / "test.csv").write_text("session,item\n" + "".join(f"0,{item}\n" for item in items))
        results.append(
            json.dumps(run_cli_json("tune", log, "--trials", 2, "--test", tmp_path / "test.csv", *TINY_ARGUMENTS))
        )
    assert results[0] == results[1]
    assert "--set learning_rate=" in run_cli("tune", log, "--trials", 1, *TINY_ARGUMENTS)[1]
