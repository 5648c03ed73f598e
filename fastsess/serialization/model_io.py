"""Converts a fitted model to and from the metadata and tensors of its directory."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsess.data.attributes import Attributes
from fastsess.data.catalogue import Catalogue
from fastsess.data.click_counts import ClickCounts
from fastsess.data.content import ContentKey
from fastsess.data.ids import to_id_array
from fastsess.data.provenance import Provenance
from fastsess.errors import CorruptDataError, InputError
from fastsess.inference.factory import build_network
from fastsess.inference.fitted_model import FittedModel
from fastsess.registry import CUSTOM_MODEL, DEFAULT_MODEL, BackboneFactory, get_model_spec, list_models
from fastsess.serialization import storage
from fastsess.settings import RECIPES, Settings

_NETWORK, _COUNTS, _SESSION_HASHES = "network.", "counts.", "session_hashes"


def describe_run(model: FittedModel) -> storage.Metadata:
    """Return the metadata that a model and its checkpoint share."""
    metadata = {"model": model.name, "recipe": model.recipe, "seed": model.seed, "settings": asdict(model.settings)}
    metadata["provenance"] = model.provenance.to_metadata()
    return metadata if model.attributes is None else metadata | {"attributes": True, "supports_content": True}


def save_model(model: FittedModel, directory: Path) -> None:
    """The caller holds the lock on `directory`."""
    catalogue, attributes = model.catalogue, model.attributes
    metadata = describe_run(model) | {"typical_gap": catalogue.typical_gap, "items": catalogue.ids.tolist()}
    tensors = {_NETWORK + name: tensor for name, tensor in model.network.state_dict().items()}
    tensors |= {_COUNTS + name: torch.from_numpy(array) for name, array in catalogue.counts.to_arrays().items()}
    if attributes is not None:
        item_ids, content_keys = attributes.item_ids.tolist(), list(attributes.content)
        metadata["attributes"] = {"items": item_ids, "leaves": attributes.leaves, "content": content_keys}
        tensors["item_leaves"] = torch.from_numpy(attributes.triples[:, [0, 2]]).int()
        tensors |= {f"content.{n}": torch.from_numpy(array) for n, array in enumerate(attributes.content.values())}
    if model.session_hashes is not None:
        tensors[_SESSION_HASHES] = torch.from_numpy(model.session_hashes.view(np.int64))
    storage.write(directory, metadata, tensors)


def load_model(directory: Path, device: torch.device, backbone: BackboneFactory | None) -> FittedModel:
    metadata, tensors = storage.read(directory, lambda values: check_supported_metadata(directory, values))
    if "identity" in metadata:
        raise InputError(f"{directory} is a checkpoint; resume its run to get a model")
    if metadata.get("model") == CUSTOM_MODEL and backbone is None:
        raise InputError(f"{directory} was trained with a custom backbone; pass that class as load(backbone=)")
    if metadata.get("model") != CUSTOM_MODEL and backbone is not None:
        raise InputError(f"{directory} was trained with a built-in model; call load() without backbone=")
    settings_class = get_model_spec(backbone or metadata.get("model", DEFAULT_MODEL)).settings
    with _report_corruption(directory):
        model, recipe, seed = backbone or metadata["model"], metadata["recipe"], metadata["seed"]
        stored, ids = metadata["settings"], to_id_array(metadata["items"])
        if backbone is not None and "provenance" not in metadata:
            # In format version 1, a subclass of a built-in backbone had its constructor's defaults.
            stored = {name: stored[name] for name in Settings.declarations.keys() & stored.keys()}
        settings = parse_stored_settings(settings_class, stored)
        counts = ClickCounts.from_arrays({name: t.numpy() for name, t in _select_by_prefix(_COUNTS, tensors).items()})
        catalogue, attributes = Catalogue(ids, counts, metadata["typical_gap"]), None
        if "attributes" in metadata:
            items, leaves = metadata["attributes"]["items"], list(map(tuple, metadata["attributes"]["leaves"]))
            attributes = Attributes.from_pairs(to_id_array(items), leaves, *tensors["item_leaves"].long().numpy().T)
            keys = [ContentKey(*key) for key in metadata["attributes"].get("content", [])]
            attributes = replace(
                attributes, content={key: tensors[f"content.{n}"].numpy() for n, key in enumerate(keys)}
            )
        clicked_attributes = attributes and attributes.for_items(ids)
        provenance = Provenance.from_metadata(metadata["provenance"]) if "provenance" in metadata else Provenance()
    with torch.random.fork_rng(devices=[]):  # an error in a custom backbone's constructor passes unchanged
        network = build_network(model, settings, len(ids), clicked_attributes).float()
    state = _select_by_prefix(_NETWORK, tensors)
    if backbone is not None:
        _check_backbone_shapes(directory, network.state_dict(), state)
    with _report_corruption(directory):
        network.load_state_dict(state)
    hashes = tensors[_SESSION_HASHES].numpy().view(np.uint64) if _SESSION_HASHES in tensors else None
    return FittedModel(
        model, recipe, seed, settings, catalogue, attributes, network.to(device).eval(), provenance, hashes
    )


def parse_stored_settings(settings_class: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """A file may also hold the settings of other models, which are dropped."""
    declarations = settings_class.declarations
    return settings_class(
        **{name: declarations[name].parse(name, stored[name]) for name in declarations.keys() & stored.keys()}
    )


def check_supported_metadata(directory: Path, metadata: storage.Metadata) -> None:
    """A newer release may add models, recipes, settings and choices without changing the format version."""
    choices = {"model": (*list_models(), CUSTOM_MODEL), "recipe": RECIPES}
    for spec in map(get_model_spec, list_models()):
        for name, declaration in spec.settings.declarations.items():
            choices[name] = choices.get(name, ()) + declaration.choices
    settings = metadata["settings"] if isinstance(metadata.get("settings"), dict) else {}
    unknown = [f"the setting {name!r}" for name in settings if name not in choices]
    values = settings | {name: metadata[name] for name in ("model", "recipe") if name in metadata}
    unknown += [f"{name}={value!r}" for name, value in values.items() if value not in (choices.get(name) or [value])]
    if unknown:
        raise InputError(
            f"{directory} was saved by a newer release: this fastsess does not know {unknown[0]}; upgrade fastsess"
        )


@contextlib.contextmanager
def _report_corruption(directory: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise CorruptDataError(directory, f"its metadata does not fit its weights ({error!r})") from None


def _check_backbone_shapes(directory: Path, actual: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    for name in sorted(actual.keys() | saved.keys()):
        actual_shape, saved_shape = (
            list(state[name].shape) if name in state else "absent" for state in (actual, saved)
        )
        if name.startswith("encoder.backbone.") and actual_shape != saved_shape:
            raise InputError(
                f"backbone= differs from the one that {directory} was trained with: "
                f"{name.removeprefix('encoder.backbone.')} is {actual_shape}, and {saved_shape} in the saved model. "
                "Pass the same class with the same arguments"
            )


def _select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
