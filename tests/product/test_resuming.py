"""An output directory across runs: nothing in it is lost, and an unfinished run always resumes."""

import errno
import functools
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import fastsess
from bench.steps import PRINTED_ATTRGAU, PRINTED_EGDLTP
from fastsess.serialization import storage
from fastsess.training.trainer import Trainer
from tests.helpers import (
    TINY_ARGUMENTS,
    create_recommender,
    get_dataset,
    get_fitted_model,
    have_equal_weights,
    run_cli,
    run_cli_json,
    write_log,
)


def fit(model=None, sessions=None, **arguments):
    model = model or create_recommender(device="cpu")
    return model.fit(sessions or get_dataset()[0], progress=False, **arguments)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def forbid_training():
    return mock.patch.object(Trainer, "run", side_effect=AssertionError("training started"))


def test_second_writer_is_rejected_while_readers_proceed(tmp_path):
    other, run = get_fitted_model("gcsan"), Trainer.run
    other.save(tmp_path)

    def run_with_concurrent_writers(*arguments):
        for write in (lambda: other.save(tmp_path), lambda: fit(out=tmp_path)):
            with pytest.raises(fastsess.InputError, match="another run or save is writing"):
                write()
        assert have_equal_weights(fastsess.load(tmp_path), other)
        run(*arguments)

    with mock.patch.object(Trainer, "run", run_with_concurrent_writers):
        model = fit(out=tmp_path)
    assert have_equal_weights(fastsess.load(tmp_path, device="cpu"), model)


def test_unwritable_output_is_rejected_before_training(tmp_path):
    read_only = mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.EROFS, "Read-only file system"))
    with read_only, forbid_training(), pytest.raises(fastsess.InputError, match=r"cannot write to .*: Read-only"):
        fit(out=tmp_path / "a" / "b")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("resumer", ["loaded", "new", "same object"])
def test_unfinished_warm_start_keeps_the_finished_model_and_resumes(resumer, tmp_path):
    fit(create_recommender(attributes=True, device="cpu"), out=tmp_path)
    files = read_files(tmp_path)

    def load():
        return fastsess.load(tmp_path, device="cpu")

    expected = fit(load().configure(epochs=3), get_dataset()[1])
    stopped = fit(load().configure(epochs=3), get_dataset()[1], out=tmp_path, max_steps=2)
    assert read_files(tmp_path) == files
    model = {"loaded": load(), "new": fastsess.Recommender(device="cpu"), "same object": stopped}[resumer]
    assert fit(model, get_dataset()[1], out=tmp_path, resume=True).run.finished
    assert have_equal_weights(load(), expected)
    assert not (tmp_path / "checkpoint").exists()
    with forbid_training():
        assert have_equal_weights(fit(load(), get_dataset()[1], out=tmp_path, resume=True), expected)


def test_checkpoint_is_not_discarded_without_resume(tmp_path):
    fit(out=tmp_path, max_steps=2)
    files = read_files(tmp_path / "checkpoint")
    with pytest.raises(fastsess.InputError, match="--resume"):
        fit(out=tmp_path)
    assert read_files(tmp_path / "checkpoint") == files


def test_resume_restores_settings_and_leaves_a_finished_run_unchanged(tmp_path):
    expected = fit()
    fit(out=tmp_path, max_steps=2)
    resumed = fit(fastsess.Recommender(device="cpu"), out=tmp_path, resume=True)
    assert have_equal_weights(resumed, expected) and resumed.settings == expected.settings
    assert resumed.name == "srgnn"
    files = read_files(tmp_path)
    with forbid_training():
        again = fit(fastsess.Recommender(device="cpu"), out=tmp_path, resume=True)
    assert have_equal_weights(again, expected) and read_files(tmp_path) == files
    assert (again.run.finished, again.run.steps, again.run.history) == (True, resumed.run.steps, resumed.run.history)


@pytest.mark.parametrize(("recipe", "expected"), [("fast", "pospool"), ("paper", "srgnn")])
def test_default_model_depends_on_the_recipe(recipe, expected):
    assert fastsess.Recommender(recipe=recipe).name == expected


def test_resume_rejects_an_explicit_setting_that_equals_the_recipe_default(tmp_path):
    fit(create_recommender(dropout=0.1), out=tmp_path, max_steps=2)
    with pytest.raises(fastsess.InputError, match=r"dropout was 0\.1"):
        fit(create_recommender(dropout=create_recommender().settings.dropout), out=tmp_path, resume=True)


def test_resume_names_missing_attributes(tmp_path):
    fit(create_recommender(attributes=True), out=tmp_path, max_steps=2)
    with pytest.raises(fastsess.InputError, match="--items"):
        fit(out=tmp_path, resume=True)


def test_resume_on_unrelated_model_retrains(tmp_path):
    fit(out=tmp_path)
    assert have_equal_weights(fit(sessions=get_dataset()[1], out=tmp_path, resume=True), fit(sessions=get_dataset()[1]))


def test_resume_leaves_a_finished_version_1_model_unchanged(tmp_path):
    released = Path(__file__).parent / "released" / "v1"
    sessions = json.loads((released / "given.json").read_text())["sessions"]
    directory = shutil.copytree(released / "gcsan-fast", tmp_path / "run")
    with forbid_training():
        fit(fastsess.Recommender("gcsan"), sessions, out=directory, resume=True)
    assert read_files(directory) == read_files(released / "gcsan-fast")


@pytest.mark.parametrize("pattern", ["model.json", "*.safetensors"])
@pytest.mark.parametrize("size", [0, 100])
def test_resume_reports_truncated_checkpoint(pattern, size, tmp_path):
    fit(out=tmp_path, max_steps=2)
    path = next((tmp_path / "checkpoint").glob(pattern))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(fastsess.InputError, match=r"the checkpoint .* is truncated.*Delete it"):
        fit(out=tmp_path, resume=True)


def test_command_line_resume_needs_only_data_and_output(tmp_path):
    pytest.importorskip("duckdb")
    log = write_log(tmp_path / "log.csv", get_dataset()[0])
    options = ["--model", "gcsan", "--recipe", "paper", "--seed", 5, "--test", 0.2, "--gap", "10m", *TINY_ARGUMENTS]
    expected = run_cli_json("train", log, "--out", tmp_path / "unbroken", "--device", "cpu", *options)
    train = ["train", log, "--out", tmp_path / "run", "--device", "cpu"]
    run_cli_json(*train, *options, "--max-steps", 2)
    status, _, stderr = run_cli(*train, *options)
    assert status == 2 and "--resume" in stderr
    assert run_cli_json(*train, "--resume")["test"] == expected["test"]
    with forbid_training():
        assert run_cli_json(*train, "--resume")["test"] == expected["test"]


@pytest.mark.parametrize(
    ("name", "attributes", "settings"),
    [
        ("srgnn", True, PRINTED_ATTRGAU),
        ("egdltp", False, PRINTED_EGDLTP | {"diffusion_keys": 0, "learning_rate": 1e-3}),
    ],
)
def test_version_1_checkpoint_resumes_after_its_recipe_changed(name, attributes, settings, tmp_path):
    create = functools.partial(create_recommender, name, "paper", attributes, device="cpu")
    sessions = get_dataset()[0].take(slice(60))
    expected = create(**settings).fit(sessions, progress=False)
    create(**settings).fit(sessions, out=tmp_path, max_steps=1, progress=False)
    metadata, tensors = storage.read(tmp_path / "checkpoint")
    storage.write(tmp_path / "checkpoint", {key: metadata[key] for key in ("identity", "state")}, tensors)
    assert have_equal_weights(create().fit(sessions, out=tmp_path, resume=True, progress=False), expected)
