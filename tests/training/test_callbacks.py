"""`fit` reports each epoch to a callback and to TensorBoard."""

import struct
import sys

import pytest
import torch

import fastsess
from tests.helpers import TINY_ARGUMENTS, create_recommender, get_dataset, have_equal_weights, run_cli_json, write_log


def fit_model(**options):
    return create_recommender("stamp", device="cpu").fit(get_dataset()[0], progress=False, **options)


def read_scalars(directory):
    """A record of an event file is its length, a 4-byte checksum, the event, and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    (path,) = directory.iterdir()
    content, scalars = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return scalars


def test_on_epoch_gets_each_row_and_cannot_change_the_run():
    rows = []

    def record_row(row):
        rows.append(dict(row))
        row.clear()
        torch.rand(3)

    model = fit_model(on_epoch=record_row)
    assert rows == model.run.history and len(rows) == 3
    assert have_equal_weights(model, fit_model())


def test_exception_in_on_epoch_leaves_that_epoch_in_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ZeroDivisionError):
        fit_model(out=tmp_path, on_epoch=lambda _row: 1 / 0)
    rows = []
    fit_model(out=tmp_path, resume=True, on_epoch=rows.append)
    assert [row["epoch"] for row in rows] == [2, 3]


def test_train_writes_history_as_tensorboard_scalars(tmp_path):
    pytest.importorskip("tensorboardX")
    log = write_log(tmp_path / "log.csv", get_dataset()[0])
    result = run_cli_json("train", log, "--out", tmp_path / "run", "--tensorboard", tmp_path / "logs", *TINY_ARGUMENTS)
    scalars, history = read_scalars(tmp_path / "logs"), result["history"]
    assert [scalars["training/loss", row["steps"]] for row in history] == pytest.approx([r["loss"] for r in history])
    assert scalars["validation/hr_at_20", history[0]["steps"]] == pytest.approx(history[0]["hr@20"])
    with pytest.raises(fastsess.InputError, match="choose a directory outside"):
        fit_model(out=tmp_path / "run", tensorboard=tmp_path / "run" / "logs")


def test_fit_rejects_unusable_callbacks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(fastsess.InputError, match=r"fastsess\[tensorboard\]"):
        fit_model(tensorboard=tmp_path)
    with pytest.raises(fastsess.InputError, match="on_epoch must be a function"):
        fit_model(on_epoch=[print])
