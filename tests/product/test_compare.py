"""`compare`: its statistics, its files, its cache and its worker processes."""

import csv
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

import fastsess
from fastsess.errors import DivergenceError, FastsessError
from fastsess.experiments import scheduler
from fastsess.experiments.entries import build_run_specs, parse_entries
from fastsess.experiments.worker import Worker
from tests.helpers import ROOT, TINY, TINY_ARGUMENTS, create_recommender, get_dataset, run_cli, run_cli_json, run_python
from tests.product.test_studies import spy_on_fits, write_log
from tests.product.test_study_results import Mixture


def run_comparison(models, out=None, **options):
    options = {"seeds": 1, "progress": False, "device": "cpu"} | TINY | options
    return fastsess.compare(*get_dataset()[:2], models=models, out=out, **options)


def get_metrics(comparison):
    return {row.label: row.metrics for row in comparison.rows}


def test_compare_matches_separate_runs():
    train, test, _ = get_dataset()
    rows = get_metrics(run_comparison(["stamp", Mixture], seeds=2))
    reports = [
        create_recommender("stamp", seed=s, device="cpu").fit(train, progress=False).report(test) for s in (0, 1)
    ]
    stamp = rows["stamp"]["mrr@20"]
    assert stamp.seed_values == pytest.approx([report.metrics["mrr@20"] for report in reports])
    assert stamp.new_targets == pytest.approx(np.mean([report.slices["new"]["mrr@20"] for report in reports]))
    assert stamp.interval[0] < stamp.mean < stamp.interval[1]
    for name, expected in reports[0].baselines.items():
        assert rows[name]["mrr@20"].mean == pytest.approx(expected["mrr@20"])
    best, *others = sorted(rows, key=lambda label: -rows[label]["mrr@20"].mean)
    for label, reference in [(best, others[0]), *((label, best) for label in others)]:
        summary = rows[label]["mrr@20"]
        assert summary.reference == reference
        assert summary.difference == pytest.approx(summary.mean - rows[reference]["mrr@20"].mean)
    assert rows["popularity"]["mrr@20"].p_value < 0.001


def test_compare_shares_its_cache_with_study_and_trains_only_new_runs(tmp_path):
    fastsess.study("noise", *get_dataset()[:2], out=tmp_path, model="stamp", seeds=1, device="cpu", **TINY)
    with spy_on_fits() as fits, mock.patch("fastsess.experiments.comparison.Comparison.write"):
        first = run_comparison("stamp", tmp_path, seeds=2)
        assert fits.call_count == 1
        assert run_comparison("stamp", tmp_path, seeds=2) == first
        rows = get_metrics(run_comparison({"a": "stamp", "b": "stamp:width=20"}, tmp_path))
        assert fits.call_count == 1
    assert rows["a"]["hr@20"].mean == rows["b"]["hr@20"].mean


def test_compare_finishes_other_runs_before_raising(tmp_path):
    with pytest.raises(DivergenceError):
        run_comparison("stamp:learning_rate=1e30,stamp", tmp_path)
    with spy_on_fits() as fits, pytest.raises(DivergenceError, match="learning_rate=1e30, seed 0"):
        run_comparison("stamp,stamp:learning_rate=1e30", tmp_path)
    assert fits.call_count == 0


def test_workers_match_one_process_and_need_no_optional_library(tmp_path):
    """The script has no `__main__` guard, and the optional libraries fail to import in it and in its workers."""
    train, test, _ = get_dataset()
    for name, sessions in (("all_train_seq.txt", train), ("test.txt", test)):
        (tmp_path / name).write_bytes(pickle.dumps(sessions.to_lists()))
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['duckdb', 'pydantic', 'matplotlib', 'optuna']))"
    )
    (tmp_path / "script.py").write_text(f"""
import fastsess
options = dict(models="stamp,narm", seeds=2, device="cpu", **{TINY})
serial, parallel = (fastsess.compare(".", jobs=jobs, out=f"out{{jobs}}", **options) for jobs in (1, 2))
assert [row.metrics for row in serial.rows] == [row.metrics for row in parallel.rows]
print(serial.process_count, parallel.process_count)
""")
    result = run_python("script.py", cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}", OMP_NUM_THREADS="1")
    assert result.stdout == "1 2\n", result.stderr
    assert {path.suffix for path in (tmp_path / "out2").glob("compare.*")} == {".csv", ".md", ".tex"}


def test_exited_worker_fails_its_run_and_is_replaced(capsys):
    processes = []

    class ExitedWorker(Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            processes.append(self.process)
            self.process.kill()

    with mock.patch.object(scheduler, "Worker", ExitedWorker), pytest.raises(FastsessError, match="status -9"):
        run_comparison("stamp", seeds=3, jobs=2, progress=True)
    assert capsys.readouterr().err.count("failed: its process exited") == 3
    assert len(processes) >= 3 and all(process.returncode == -9 for process in processes)


def test_default_job_count_follows_devices_and_data():
    cpu, gpus = [torch.device("cpu")], [torch.device("cuda", index) for index in range(3)]
    cases = [(cpu, 500, 16), (cpu, 10**6, 2), (cpu, 10**6, 64), (gpus, 10**6, 16), (gpus, 10**6, 1)]
    assert [scheduler.choose_job_count(*case) for case in cases] == [1, 2, 8, 6, 3]
    with mock.patch("torch.cuda.is_available", return_value=True), mock.patch("torch.cuda.device_count", lambda: 3):
        assert [scheduler.list_devices(name) for name in (None, "cuda", "cuda:1", "cpu")] == [
            gpus,
            gpus,
            gpus[1:2],
            cpu,
        ]


def test_settings_apply_to_the_entries_that_have_them():
    entries = parse_entries("srgnn:recipe=paper:width=8,gcsan", has_attributes=True)
    settings = {"width": 16, "blocks": 3, "attribute_layers": 3}
    specs = build_run_specs(entries, get_dataset()[2], "fast", settings, torch.device("cpu"))
    assert [(s.label, s.recipe, s.training.attributes, s.settings.width) for s in specs] == [
        ("srgnn:recipe=paper:width=8", "paper", False, 8),
        ("srgnn+attrgau:recipe=paper:width=8", "paper", True, 8),
        ("gcsan", "fast", False, 16),
        ("gcsan+attrgau", "fast", True, 16),
    ]
    assert (specs[3].settings.blocks, specs[3].settings.attribute_layers) == (3, 3)
    assert [entry.uses_attributes for entry in parse_entries("narm,srgnn+attrgau", True)] == [False, True]


def test_written_tables_escape_labels(tmp_path):
    comparison = run_comparison({"=a_b|\\input{$x}\n": "stamp"}, tmp_path, data_name="50% & <b>")
    row = list(csv.DictReader((tmp_path / "compare.csv").read_text().splitlines(keepends=True)))[-1]
    assert (row["model"], float(row["hr@20"])) == ("'=a_b|\\input{$x}\n", comparison.rows[-1].metrics["hr@20"].mean)
    markdown, latex = ((tmp_path / f"compare.{suffix}").read_text() for suffix in ("md", "tex"))
    assert r"| =a_b\|\\input{\$x}  |" in markdown and r"50% \& \<b\>" in markdown and "**" in markdown
    assert r"=a\_b\textbar{}\textbackslash{}input\{\$x\}  &" in latex and r"50\% \& \textless{}b" in latex
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "tables" / "compare" / f"{comparison.id}.md").read_text() == markdown


def test_compare_command_prints_rows_with_and_without_attributes(tmp_path):
    (tmp_path / "items.csv").write_text("item,kind\n" + "".join(f"{i},{i[-1]}x\n" for i in get_dataset()[0].item_ids))
    arguments = ["compare", write_log(tmp_path), "--models", "stamp", "--items", tmp_path / "items.csv", "--seeds", 1]
    arguments += ["--out", tmp_path / "out", "--metrics", "HR@5", *TINY_ARGUMENTS]
    with mock.patch("fastsess.experiments.comparison.Comparison.write"):
        rows, lines = run_cli_json(*arguments)["rows"], run_cli(*arguments)[1].splitlines()
    assert [row["model"] for row in rows] == ["popularity", "transitions", "recency", "stamp", "stamp+attrgau"]
    assert [line.split()[:2] for line in lines[1:6]] == [[row["model"], f"{100 * row['hr@5']:.2f}"] for row in rows]
    assert rows[-1]["training_seconds"] > 0 and rows[-1]["hr@5"] != rows[-2]["hr@5"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["srgn"], "unknown model"),
        (["narm,narm"], "two rows are labelled"),
        (["recency"], "is a baseline"),
        (["narm+attrgau"], "needs item attributes"),
        (["narm:64"], "KEY=VALUE"),
        (["narm:seed=1"], "unknown setting"),
        (["narm", "--set", "gated_network=false"], "applies to none"),
        (["narm", "--metrics", "hr@50"], "metrics must be"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, cause, tmp_path):
    status, _, message = run_cli("compare", write_log(tmp_path), "--out", tmp_path / "out", "--models", *arguments)
    assert status == 2 and cause in message
    assert not (tmp_path / "out").exists()
