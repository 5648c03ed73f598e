"""A run's output directory during training: the checkpoint to resume from, and the metrics of each epoch."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from fastsess.errors import CorruptDataError, InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.registry import CUSTOM_MODEL
from fastsess.serialization import storage
from fastsess.serialization.model_io import describe_run, save_model
from fastsess.settings import Settings

Groups = dict[str, dict[str, Tensor]]


class CheckpointStore:
    """Only a run with the same `fingerprint`, which holds all that determines the result, may resume the checkpoint.

    An unfinished run writes only below `checkpoint/` if `path` holds a finished model.
    """

    def __init__(
        self, path: Path, fingerprint: dict[str, Any], model: FittedModel, base_model: FittedModel | None
    ) -> None:
        self.path, self.checkpoint = path, path / storage.CHECKPOINT
        self.fingerprint, self.run_metadata, self._unsaved_base_model = fingerprint, describe_run(model), base_model
        self.has_finished_model, self.default_settings = _has_finished_model(path), vars(type(model.settings)())

    def save(self, state: dict[str, Any], groups: Groups) -> None:
        if self._unsaved_base_model is not None:  # the original may be replaced before the run resumes
            save_model(self._unsaved_base_model, self.checkpoint / storage.BASE_MODEL)
            self._unsaved_base_model = None
        tensors = {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
        metadata = {"identity": self.fingerprint, "state": state, "run": self.run_metadata}
        storage.write(self.checkpoint, metadata, tensors)

    def load(self) -> tuple[dict[str, Any], Groups] | None:
        if not has_checkpoint(self.path):
            return None
        metadata, tensors = storage.read(self.checkpoint)
        stored = self.default_settings | metadata["identity"]  # a setting's default is the behavior before it existed
        # Settings of other models had no effect. In format version 1, neither had any model's on a custom backbone.
        is_v1_custom = "run" not in metadata and stored["model"] == CUSTOM_MODEL
        names = {"model", "seed", "data", *Settings.declarations} if is_v1_custom else self.fingerprint
        for name, value in stored.items():
            if name in names and value != (current := self.fingerprint[name]):
                change = f"{name} was {value}, and is now {current}"
                if name == "data":
                    change = "the data differs; give the same DATA, --items, --from and --min-item-count"
                raise InputError(f"cannot resume {self.path}: {change}. To start anew, delete {self.checkpoint}")
        groups: Groups = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
        return metadata["state"], groups

    def write_history(self, history: list[dict[str, Any]]) -> None:
        directory = self.checkpoint if self.has_finished_model else self.path
        storage.write_file(directory / storage.HISTORY, "".join(f"{json.dumps(row)}\n" for row in history).encode())

    def write_outputs(self, model: FittedModel, history: list[dict[str, Any]], curves: bytes | None) -> bool:
        """Save the model with its history and curves, unless it is unfinished and would replace a finished one."""
        if self.has_finished_model and not model.provenance.finished:
            return False
        save_model(model, self.path)
        self.has_finished_model = False
        self.write_history(history)
        if curves is not None:
            storage.write_file(self.path / storage.CURVES, curves)
        if model.provenance.finished:
            (self.checkpoint / storage.HISTORY).unlink(missing_ok=True)
            (self.checkpoint / storage.METADATA_FILENAME).unlink(missing_ok=True)  # before the base model that it needs
            storage.remove(self.checkpoint / storage.BASE_MODEL)
            storage.remove(self.checkpoint)
        return True


def has_checkpoint(directory: Path) -> bool:
    return (directory / storage.CHECKPOINT / storage.METADATA_FILENAME).exists()


def read_history(directory: Path) -> list[dict[str, Any]]:
    path = directory / storage.HISTORY
    try:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except ValueError:
        raise CorruptDataError(directory, f"{storage.HISTORY} is not valid JSON Lines") from None


def _has_finished_model(directory: Path) -> bool:
    """A model that cannot be read, or whose format does not record its state, counts as finished."""
    try:
        return storage.read_metadata(directory).get("provenance", {}).get("finished", True)
    except InputError:
        return (directory / storage.METADATA_FILENAME).exists()
