"""Parses the models of a comparison: `NAME[+attrgau][:KEY=VALUE]...`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fastsess.data.attributes import Attributes
from fastsess.errors import InputError
from fastsess.evaluation.baselines import BASELINE_NAMES
from fastsess.experiments.code_digest import get_model_label
from fastsess.experiments.runs import RunSpec
from fastsess.recommender import Recommender
from fastsess.registry import BackboneFactory, find_models_with_setting, get_model_spec, list_models
from fastsess.settings import AttributeSettings

ATTRIBUTE_SUFFIX = "+attrgau"
ALL_MODELS = "all"

Models = str | Iterable[str | BackboneFactory] | Mapping[str, str | BackboneFactory]


class Entry(NamedTuple):
    label: str
    model: str | BackboneFactory
    uses_attributes: bool
    changes: dict[str, str]  # settings, and "recipe"

    def accepts(self, setting_name: str) -> bool:
        is_declared = get_model_spec(self.model).has_setting(setting_name)
        return is_declared and (self.uses_attributes or setting_name not in AttributeSettings.declarations)


def parse_entries(models: Models, has_attributes: bool) -> list[Entry]:
    """With attributes and no entry that asks for them, each model gets an entry without them and one with them."""
    if isinstance(models, Mapping):
        entries = [_parse_entry(model)._replace(label=str(label)) for label, model in models.items()]
    else:
        listed = [text.strip() for text in models.split(",")] if isinstance(models, str) else models
        entries = [_parse_entry(m) for model in listed for m in (list_models() if model == ALL_MODELS else [model])]
    if not entries:
        raise InputError("models is empty: give at least one model")
    if any(entry.uses_attributes for entry in entries):
        if not has_attributes:
            raise InputError(f"a model with {ATTRIBUTE_SUFFIX} needs item attributes: give --items, or attributes=")
    elif has_attributes:
        entries = [variant for entry in entries for variant in _list_variants(entry)]
    labels = [*BASELINE_NAMES, *(entry.label for entry in entries)]
    if duplicates := [label for index, label in enumerate(labels) if label in labels[:index]]:
        raise InputError(f"two rows are labelled {duplicates[0]!r}; remove one, or give models as {{label: model}}")
    return entries


def build_run_specs(
    entries: list[Entry], attributes: Attributes | None, recipe: str, settings: dict[str, Any], device: torch.device
) -> list[RunSpec]:
    """Validate every entry before any is trained. Each of `settings` applies to the entries that accept it."""
    for name in settings:
        if not any(entry.accepts(name) for entry in entries):
            required = "attributes" if name in AttributeSettings.declarations else find_models_with_setting(name)[0]
            raise InputError(f"the setting {name} applies to none of these models; it requires {required}")
    specs = []
    for entry in entries:
        changes = {name: value for name, value in settings.items() if entry.accepts(name)} | entry.changes
        entry_attributes = attributes if entry.uses_attributes else None
        base = Recommender(entry.model, entry_attributes, changes.pop("recipe", recipe), device=device)
        specs.append(replace(RunSpec.from_recommender(base.configure(**changes)), label=entry.label))
    return specs


def _parse_entry(model: str | BackboneFactory) -> Entry:
    if not isinstance(model, str):
        get_model_spec(model)
        return Entry(get_model_label(model), model, False, {})
    head, *assignments = model.split(":")
    name = head.removesuffix(ATTRIBUTE_SUFFIX)
    if name in BASELINE_NAMES:
        raise InputError(f"{name} is a baseline, which every comparison includes; remove it from the models")
    get_model_spec(name)
    if malformed := [assignment for assignment in assignments if "=" not in assignment]:
        raise InputError(f"a model is NAME[{ATTRIBUTE_SUFFIX}][:KEY=VALUE]..., but {model!r} has {malformed[0]!r}")
    pairs = (assignment.partition("=") for assignment in assignments)
    return Entry(model, name, name != head, {key.replace("-", "_"): value for key, _, value in pairs})


def _list_variants(entry: Entry) -> list[Entry]:
    if not get_model_spec(entry.model).is_trainable:
        return [entry]
    head, separator, tail = entry.label.partition(":")
    return [entry, entry._replace(label=f"{head}{ATTRIBUTE_SUFFIX}{separator}{tail}", uses_attributes=True)]
