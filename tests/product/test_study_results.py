"""Stored results are reused only for the same code and arguments, and no table replaces another."""

import csv
import functools
import threading

import pytest
import torch

import fastsess
from fastsess.experiments import code_digest, runs
from fastsess.models import Backbone
from fastsess.settings import Settings
from tests.helpers import ROOT, TINY, TINY_ARGUMENTS, get_dataset, run_cli_json, run_python
from tests.product.test_studies import spy_on_fits, write_log

BACKBONE_SOURCE = """
import functools
import torch
from torch import nn
from fastsess.models import Backbone

GAIN = 1.0
NAMES = {"a", "b", "c", "d"}

@functools.cache
def get_offset():
    return 0.5

def activate(x, slope=0.1):
    return nn.functional.leaky_relu(x, slope) + get_offset()

class Base(Backbone):
    def graph_step(self, x, batch):
        return GAIN * activate(self.mix(x))

class Pool(Base):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.25))

    @property
    def factor(self):
        return 2 * len(NAMES)

    @torch.no_grad()
    def start_epoch(self, embeddings, cooccurrence):
        self.mix[0].bias.mul_(0.9)

    def readout(self, states, batch):
        return self.factor * batch.at_last_click(states)
"""


class Mixture(Backbone):
    def __init__(self, width, mean_weight=0.5):
        super().__init__()
        self.mix, self.mean_weight = torch.nn.Linear(width, width), mean_weight

    def graph_step(self, x, batch):
        return self.mix(x)

    def readout(self, states, batch):
        return batch.at_last_click(states) + self.mean_weight * batch.mean(batch.at_clicks(states))


def compute_digest(factory):
    return code_digest.compute_model_digest(factory, Settings(width=8))


def define_backbone(source):
    namespace = {}
    exec(source, namespace)
    return namespace["Pool"]


def run_study(directory, name="noise", **options):
    train, test, _ = get_dataset()
    return fastsess.study(name, train, test, out=directory, progress=False, **({"seeds": 1} | TINY | options))


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.factor * batch", "self.factor + batch"),
        ("GAIN * activate", "GAIN / activate"),
        ("GAIN = 1.0", "GAIN = 2.0"),
        ("slope=0.1", "slope=0.2"),
        ("leaky_relu", "elu"),
        ("return 0.5", "return 0.6"),
        ("Dropout(0.25)", "Dropout(0.5)"),
        ("2 * len", "3 * len"),
        ("mul_(0.9)", "mul_(0.8)"),
    ],
)
def test_digest_changes_with_the_code(old, new):
    digest = compute_digest(define_backbone(BACKBONE_SOURCE))
    assert compute_digest(define_backbone("# a comment\n" + BACKBONE_SOURCE)) == digest
    assert compute_digest(define_backbone(BACKBONE_SOURCE.replace(old, new))) != digest


def test_digest_is_equal_across_processes_until_an_imported_module_changes(tmp_path):
    program = """
import backbone
from fastsess.experiments.code_digest import compute_model_digest
from fastsess.settings import Settings
class Child(backbone.Pool):
    pass
print(compute_model_digest(Child, Settings(width=8)))
"""
    digests = []
    for hash_seed, source in enumerate([BACKBONE_SOURCE] * 2 + [BACKBONE_SOURCE.replace("GAIN = 1.0", "GAIN = 10.0")]):
        (tmp_path / "backbone.py").write_text(source)
        result = run_python("-c", program, cwd=tmp_path, PYTHONPATH=str(ROOT), PYTHONHASHSEED=str(hash_seed))
        assert result.returncode == 0, result.stderr
        digests.append(result.stdout)
    assert digests[0] == digests[1] != digests[2]


def test_backbone_with_unreadable_state_is_never_reused():
    def build_backbone(width):
        backbone = Mixture(width)
        backbone.lock = threading.Lock()
        return backbone

    assert compute_digest(build_backbone) != compute_digest(build_backbone)


def test_study_reuses_a_custom_backbone_only_with_equal_arguments(tmp_path):
    factories = [functools.partial(Mixture, mean_weight=0.0), lambda width: Mixture(width, 4.0)]
    first, second = (run_study(tmp_path, model=factory) for factory in factories)
    assert first.rows != second.rows
    assert second.rows == run_study(tmp_path / "runs" / "separate", model=factories[1]).rows
    with spy_on_fits() as fits:
        assert run_study(tmp_path, model=functools.partial(Mixture, mean_weight=0.0)) == first
        run_study(tmp_path, "long-tail", model=factories[0])  # loads the stored model for new test conditions
    assert fits.call_count == 0
    assert {row["model"] for row in read_rows(tmp_path / "noise.csv")} == {"Mixture", "<lambda>"}


def test_study_trains_again_after_fastsess_changes(tmp_path, monkeypatch):
    run_study(tmp_path)
    monkeypatch.setattr(runs, "compute_package_digest", lambda _name: "another commit")
    with spy_on_fits() as fits:
        run_study(tmp_path)
    assert fits.call_count == 1


def test_tuning_reuses_trials_only_for_the_same_backbone(tmp_path):
    with spy_on_fits() as fits:
        for mean_weight in (0.0, 4.0, 0.0):
            model = functools.partial(Mixture, mean_weight=mean_weight)
            fastsess.tune(get_dataset()[0], model=model, trials=1, out=tmp_path, progress=False, **TINY)
    assert fits.call_count == 2


def test_tables_of_different_models_are_all_kept(tmp_path):
    log, directory = write_log(tmp_path), tmp_path / "out"
    results = {
        model: run_cli_json("study", "noise", log, "--out", directory, "--seeds", 1, "--model", model, *TINY_ARGUMENTS)[
            "rows"
        ]
        for model in ("gcsan", "srgnn", "gcsan")
    }
    rows = read_rows(directory / "noise.csv")
    assert [(row["model"], float(row["mrr@20"])) for row in rows] == [
        (model, record["mrr@20"]) for model, records in results.items() for record in records
    ]
    assert {(row["recipe"], row["data"], row["settings"]) for row in rows} == {
        ("fast", str(log), "width=20 epochs=2 batch_size=128")
    }
    assert len(list((directory / "tables" / "noise").glob("*.png"))) == 2


def test_tables_of_different_settings_or_data_are_all_kept(tmp_path):
    run_study(tmp_path)
    run_study(tmp_path, dropout=0.1)
    fastsess.study("noise", get_dataset()[0], out=tmp_path, seeds=1, progress=False, **TINY)
    rows = read_rows(tmp_path / "noise.csv")
    assert (len(rows), len({row["id"] for row in rows})) == (12, 3)


def test_table_from_an_earlier_release_is_kept(tmp_path):
    (tmp_path / ".fastsess-results").touch()
    (tmp_path / "noise.csv").write_text("condition,variant,hr@20\n0%,backbone,0.125\n")
    for _ in range(2):
        run_study(tmp_path)
    rows = read_rows(tmp_path / "noise.csv")
    assert [row["model"] for row in rows] == [""] + ["pospool"] * 4
    assert rows[0]["hr@20"] == "0.125"


def test_study_rejects_a_test_set_that_overlaps_training(tmp_path):
    with pytest.raises(fastsess.InputError, match="from the model's training sessions"):
        fastsess.study("noise", get_dataset()[0].to_lists(), get_dataset()[0].to_lists(), out=tmp_path, **TINY)
