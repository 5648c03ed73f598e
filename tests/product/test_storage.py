"""Saved models: self-contained, atomic, and validated on load."""

import errno
import functools
import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fastsess
from fastsess.models import Backbone
from tests.helpers import ROOT, create_recommender, get_dataset, get_fitted_model, have_equal_weights, run_python


def test_load_in_new_process_needs_only_model_directory(tmp_path):
    names, session = ["srgnn", "gcsan", "tagnn", "egdltp"], get_fitted_model().item_ids[:2]
    for name in names:
        get_fitted_model(name, attributes=True).save(tmp_path / name)
    script = (
        f"import fastsess, json; print(json.dumps([fastsess.load(n).recommend([{session}]).items for n in {names}]))"
    )
    run = run_python("-c", script, cwd=tmp_path)
    assert json.loads(run.stdout) == [
        get_fitted_model(name, attributes=True).recommend([session]).items for name in names
    ]


def edit_metadata(directory, **changes):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_weight_bit(directory):
    path = next(directory.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: edit_metadata(directory, format_version=99), "newer release.*format version 99.*upgrade"),
        (lambda directory: edit_metadata(directory, items=["a"]), "damaged"),
        (lambda directory: edit_metadata(directory, settings={"width": -1}), "damaged"),
        (lambda directory: edit_metadata(directory, weights="../elsewhere"), "damaged"),
        (lambda directory: (directory / "model.json").write_text('{"form'), "damaged"),
        (lambda directory: next(directory.glob("*.safetensors")).unlink(), "weights file is missing"),
        (flip_weight_bit, "checksum"),
        (lambda directory: edit_metadata(directory, items=["other", *get_fitted_model().item_ids[1:]]), "checksum"),
        (lambda directory: edit_metadata(directory, items=get_fitted_model().item_ids[::-1]), "checksum"),
        (lambda directory: edit_metadata(directory, typical_gap=1.0), "checksum"),
        (lambda directory: edit_metadata(directory, checksum=None), "checksum"),
        (lambda directory: edit_metadata(directory, model="future"), "newer release.*model='future'"),
        (lambda directory: edit_metadata(directory, settings={"future": 2}), "newer release.*'future'"),
        (lambda directory: edit_metadata(directory, settings={"schedule": "cosine"}), "newer release.*'cosine'"),
        (shutil.rmtree, "not a saved model"),
    ],
)
def test_load_reports_corruption(corrupt, message, tmp_path):
    get_fitted_model().save(tmp_path / "model")
    corrupt(tmp_path / "model")
    with pytest.raises(fastsess.InputError, match=message):
        fastsess.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["thesis.txt", "model.json", "history.jsonl", "checkpoint/notes.txt"])
def test_save_rejects_non_model_directory(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(fastsess.InputError, match="not a fastsess model"):
        get_fitted_model().save(tmp_path)
    with pytest.raises(fastsess.InputError, match="not a fastsess model"):
        create_recommender().fit(get_dataset()[0], out=tmp_path)
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / name).read_text() == "{}"


def test_save_preserves_unrelated_files(tmp_path):
    get_fitted_model().save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    get_fitted_model("gcsan").save(tmp_path)
    assert have_equal_weights(fastsess.load(tmp_path), get_fitted_model("gcsan"))
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("syncs_before", [0, 1, 2])
def test_failed_save_preserves_previous_model(failure, syncs_before, tmp_path):
    get_fitted_model().save(tmp_path)
    other = get_fitted_model("gcsan")
    with mock.patch("os.fsync", side_effect=[None] * syncs_before + [failure]), pytest.raises(type(failure)):
        other.save(tmp_path)
    assert have_equal_weights(fastsess.load(tmp_path), get_fitted_model())


def test_reformatted_metadata_still_loads(tmp_path):
    get_fitted_model().save(tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True))
    assert have_equal_weights(fastsess.load(tmp_path), get_fitted_model())


def test_save_succeeds_without_directory_fsync(tmp_path):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch("os.fsync", sync_files_only):
        model = create_recommender().fit(get_dataset()[0], out=tmp_path, progress=False)
    assert have_equal_weights(fastsess.load(tmp_path), model)


def test_load_during_saves_returns_a_complete_model(tmp_path):
    models = [get_fitted_model(), get_fitted_model("gcsan")]
    models[0].save(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(lambda: [model.save(tmp_path) for model in models * 10])
        loaded = [fastsess.load(tmp_path) for _ in range(20)]
        saving.result()
    assert all(have_equal_weights(model, models[model.name == "gcsan"]) for model in loaded)


class TiedBackbone(Backbone):
    def __init__(self, width, hidden_width=8):
        super().__init__()
        self.first, self.second = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.head = torch.nn.Sequential(torch.nn.Linear(width, hidden_width), torch.nn.Linear(hidden_width, width))

    def graph_step(self, x, batch):
        return self.second(self.first(x).tanh())

    def readout(self, states, batch):
        return self.head(batch.at_last_click(states))


def test_tied_weights_are_checkpointed_saved_and_loaded(tmp_path):
    def fit(**arguments):
        return create_recommender(TiedBackbone, device="cpu").fit(get_dataset()[0], progress=False, **arguments)

    fit(out=tmp_path, max_steps=3)
    fit(out=tmp_path, resume=True)
    loaded = fastsess.load(tmp_path, backbone=TiedBackbone, device="cpu")
    backbone = loaded.fitted_model.network.encoder.backbone
    assert backbone.first.weight is backbone.second.weight
    assert have_equal_weights(loaded, fit())


def test_load_names_a_backbone_with_other_arguments(tmp_path):
    create_recommender(TiedBackbone).fit(get_dataset()[0], max_steps=1, progress=False).save(tmp_path)
    with pytest.raises(fastsess.InputError, match=r"backbone= differs.*head\.0\.bias is \[9\], and \[8\]"):
        fastsess.load(tmp_path, backbone=functools.partial(TiedBackbone, hidden_width=9))
    with pytest.raises(fastsess.InputError, match="trained with a custom backbone"):
        fastsess.load(tmp_path)


KILLED_RUN = """
import itertools, os, sys
from tests.helpers import create_recommender, get_dataset
calls, sync = itertools.count(1), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), 9) if next(calls) == int(sys.argv[2]) else sync(file)
create_recommender(epochs=4, patience=9, device="cpu").fit(get_dataset()[0], out=sys.argv[1])
"""


@pytest.mark.parametrize("sync", [1, 8])  # within the first checkpoint, and between the second one's two files
def test_sigkill_during_checkpoint_preserves_model_and_run(sync, tmp_path):
    get_fitted_model("gcsan").save(tmp_path)
    run = run_python("-c", KILLED_RUN, tmp_path, sync, cwd=ROOT, OMP_NUM_THREADS=str(torch.get_num_threads()))
    assert run.returncode == -signal.SIGKILL
    assert have_equal_weights(fastsess.load(tmp_path), get_fitted_model("gcsan"))
    resumed = create_recommender(epochs=4, patience=9, device="cpu").fit(
        get_dataset()[0], out=tmp_path, resume=True, progress=False
    )
    assert have_equal_weights(
        resumed, create_recommender(epochs=4, patience=9, device="cpu").fit(get_dataset()[0], progress=False)
    )
    assert not (tmp_path / "checkpoint").exists()
