"""Models and checkpoints that a release wrote open in every later one.

The directories under released/ were written by the release with that format version. Never write them again: add a new
directory for a new version, and a migration for the old ones.
"""

import json
import shutil
from pathlib import Path

import pytest

import fastsess
from fastsess.data.session_hashes import hash_sessions
from fastsess.serialization.storage import FORMAT_VERSION

RELEASED = Path(__file__).parent / "released"
MODEL_DIRECTORIES = sorted(path.parent for path in RELEASED.glob("*/*/model.json"))


def read_inputs(directory):
    return json.loads((directory.parent / "given.json").read_text())


def test_every_format_version_has_fixtures():
    assert {directory.parent.name for directory in MODEL_DIRECTORIES} == {f"v{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize(
    "directory", MODEL_DIRECTORIES, ids=lambda directory: f"{directory.parent.name}-{directory.name}"
)
def test_released_model_reproduces_recommendations(directory):
    inputs = read_inputs(directory)
    actual = fastsess.load(directory).recommend(inputs["sessions"][:2], k=4, times=inputs["times"][:2])
    items, scores = inputs["recommended"][directory.name]
    assert actual.items == items
    assert actual.scores == [pytest.approx(row, abs=1e-4) for row in scores]


@pytest.mark.parametrize(
    "directory", [f for f in MODEL_DIRECTORIES if (f / "checkpoint").is_dir()], ids=lambda f: f.parent.name
)
def test_released_checkpoint_resumes(directory, tmp_path, capsys):
    inputs, run = read_inputs(directory), shutil.copytree(directory, tmp_path / "run")
    model = fastsess.load(directory)
    resumed = fastsess.Recommender(model.name, inputs["attributes"], model.recipe)
    resumed.settings = model.settings
    resumed.fit(fastsess.read_sessions(inputs["sessions"], times=inputs["times"]), out=run, resume=True)
    assert "resuming after step 3" in capsys.readouterr().err
    assert resumed.run.finished


def test_version_2_model_recognizes_its_training_log():
    """Pins the session hashes, the stored reading options and the stored split."""
    pytest.importorskip("duckdb")
    model, log = fastsess.load(RELEASED / "v2" / "gcsan-log"), RELEASED / "v2" / "log.csv"
    train, test = fastsess.read_sessions(log, item="thing", events="view").split(0.25)
    assert model.evaluate(log) == model.evaluate(test)
    assert (hash_sessions(train) == model.fitted_model.session_hashes).all()


def test_version_2_warm_start_resumes_from_its_base_model(tmp_path, capsys):
    run = shutil.copytree(RELEASED / "v2" / "warm-start" / "run", tmp_path / "run")
    model = fastsess.Recommender("gcsan").fit([["hat", "new"], ["new", "belt"]] * 6, out=run, resume=True)
    assert "resuming after step 1" in capsys.readouterr().err
    assert model.item_ids == [*fastsess.load(RELEASED / "v2" / "gcsan-log").item_ids, "new"]
