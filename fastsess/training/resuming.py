"""The run that an output directory records, so that resuming it needs no repeated arguments."""

from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastsess.data.provenance import Provenance, compute_data_digest
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.registry import get_model_spec, list_models
from fastsess.serialization import storage
from fastsess.serialization.model_io import check_supported_metadata, load_model, parse_stored_settings
from fastsess.settings import Settings
from fastsess.training.checkpoint import has_checkpoint
from fastsess.training.fitting import RunConfig


@dataclass(frozen=True)
class RunRecord:
    model_name: str
    recipe: str
    seed: int
    settings: dict[str, Any]
    has_attributes: bool
    supports_content: bool  # False if an older release wrote it
    provenance: Provenance
    is_checkpoint: bool

    def matches(self, model_name: str | None, recipe: str | None, seed: int | None) -> bool:
        """None matches any value."""
        return model_name in (None, self.model_name) and recipe in (None, self.recipe) and seed in (None, self.seed)


def read_run_record(directory: Path) -> RunRecord | None:
    """Return the run of the checkpoint, or else of the model. None for neither, or for a version 1 checkpoint."""
    if has_checkpoint(directory):
        metadata = storage.read_metadata(directory / storage.CHECKPOINT).get("run")
        if metadata is None:
            return None
        check_supported_metadata(directory, metadata)
    elif (directory / storage.METADATA_FILENAME).exists():
        metadata = storage.read_metadata(directory, lambda values: check_supported_metadata(directory, values))
    else:
        return None
    return RunRecord(
        metadata["model"],
        metadata["recipe"],
        metadata["seed"],
        metadata["settings"],
        bool(metadata.get("attributes")),
        bool(metadata.get("supports_content")),
        Provenance.from_metadata(metadata["provenance"]) if "provenance" in metadata else Provenance(),
        has_checkpoint(directory),
    )


def check_no_checkpoint(directory: Path) -> None:
    if has_checkpoint(directory):
        raise InputError(
            f"{directory} holds the checkpoint of an unfinished run. Resume it with --resume (resume=True in Python), "
            f"or delete {directory / storage.CHECKPOINT} to start anew"
        )


def restore_model_name(directory: Path, config: RunConfig, specified_settings: Set[str]) -> RunConfig:
    """Replace the default model of `config` by the built-in one that `directory` records, if there is one."""
    name = config.name
    if (record := read_run_record(directory)) is not None:
        name = record.model_name if record.is_checkpoint or record.matches(None, config.recipe, config.seed) else name
    elif has_checkpoint(directory):  # format version 1
        name = storage.read_metadata(directory / storage.CHECKPOINT)["identity"]["model"]
    if name == config.name or name not in list_models():
        return config
    spec = get_model_spec(name)
    changes = {setting: getattr(config.settings, setting) for setting in specified_settings}
    has_attributes = config.attributes is not None
    settings = spec.update_settings(spec.get_recipe_settings(config.recipe, has_attributes), changes, has_attributes)
    return replace(config, model=name, settings=settings)


def restore_config(
    directory: Path, config: RunConfig, specified_settings: Set[str], sessions: Sessions, device: torch.device
) -> RunConfig:
    """Complete `config` from the checkpoint: the settings that the caller did not specify, and the base model."""
    record = read_run_record(directory)
    config = _drop_unsupported_content(config, record)
    if record is None:
        stored = _read_version_1_settings(directory, config)
        return replace(config, settings=_merge_settings(stored, config, specified_settings))
    if not record.matches(config.name, config.recipe, None):
        raise InputError(
            f"cannot resume {directory}: it trains {record.model_name} with recipe {record.recipe}, not {config.name} "
            f"with recipe {config.recipe}. To start anew, delete {directory / storage.CHECKPOINT}"
        )
    base_model, attributes = config.base_model, config.attributes
    # A model that this run itself produced, as by `max_steps`, is not the one that the run began with.
    if base_model is None or base_model.provenance.data_digest == compute_data_digest(sessions):
        base_model = None
        if record.provenance.warm_start:
            base_model = load_model(directory / storage.CHECKPOINT / storage.BASE_MODEL, device, config.backbone)
            if base_model.attributes is not None:
                attributes = (
                    base_model.attributes if attributes is None else base_model.attributes.merge_with(attributes)
                )
    if record.has_attributes and attributes is None:
        raise InputError(f"cannot resume {directory} without its attributes: give --items (attributes= in Python)")
    settings = _merge_settings(record.settings, config, specified_settings)
    if base_model is not None:
        settings.require_same_architecture(base_model.settings)
    return replace(config, settings=settings, attributes=attributes, base_model=base_model)


def load_finished_model(
    directory: Path, config: RunConfig, specified_settings: Set[str], sessions: Sessions, device: torch.device
) -> FittedModel | None:
    """Return the model in `directory` if it is the finished result of this run. There must be no checkpoint."""
    record = read_run_record(directory)
    if record is None or not record.provenance.finished or not record.matches(config.name, config.recipe, config.seed):
        return None
    if _merge_settings(record.settings, config, specified_settings) != _merge_settings(record.settings, config, set()):
        return None
    if record.provenance.data_digest not in (None, compute_data_digest(sessions)):
        return None
    model = load_model(directory, device, config.backbone)
    if record.provenance.data_digest is None and not _has_equal_click_counts(model, sessions):
        return None
    config = _drop_unsupported_content(config, record)
    return model if config.attributes is None or _includes_attributes(model, config) else None


def _read_version_1_settings(directory: Path, config: RunConfig) -> dict[str, Any]:
    """A version 1 checkpoint has only its resolved settings. A custom backbone then had the shared settings alone."""
    identity = storage.read_metadata(directory / storage.CHECKPOINT)["identity"]
    names = identity.keys() & (config.settings if config.backbone is None else Settings).declarations.keys()
    # Automatic values and a warm start's learning rates are resolved again.
    unresolved = {name for name in ("epochs", "batch_size", "patience") if not getattr(config.settings, name)}
    if config.base_model is not None:
        unresolved |= {"learning_rate", "item_learning_rate"}
    return {name: getattr(config.settings, name) if name in unresolved else identity[name] for name in names}


def _merge_settings(stored: dict[str, Any], config: RunConfig, specified_settings: Set[str]) -> Settings:
    specified = {name: getattr(config.settings, name) for name in specified_settings}
    return parse_stored_settings(type(config.settings), stored | specified)


def _has_equal_click_counts(model: FittedModel, sessions: Sessions) -> bool:
    """Format version 1 has no data digest; its click counts identify the data instead."""
    indices = model.catalogue.get_indices(sessions.item_ids)[sessions.clicks]
    return bool((indices >= 0).all()) and np.array_equal(np.bincount(indices), model.catalogue.clicks)


def _includes_attributes(model: FittedModel, config: RunConfig) -> bool:
    if model.attributes is None or config.attributes is None:
        return False
    merged = model.attributes.merge_with(config.attributes)
    return (
        merged.leaves == model.attributes.leaves
        and np.array_equal(merged.triples, model.attributes.triples)
        and merged.content.keys() == model.attributes.content.keys()
        and all(np.array_equal(array, model.attributes.content[key], True) for key, array in merged.content.items())
    )


def _drop_unsupported_content(config: RunConfig, record: RunRecord | None) -> RunConfig:
    """An older release read only leaves from the same attribute table, so its run continues without content."""
    if config.attributes is None or (record is not None and record.supports_content):
        return config
    return replace(config, attributes=replace(config.attributes, content={}))
