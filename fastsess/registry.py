"""Finds models by file name: `fastsess/models/<name>.py` defines `SPEC`. Listing them does not import torch."""

import contextvars
import difflib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastsess.errors import InputError
from fastsess.settings import AttributeSettings, Settings

_PACKAGE = "fastsess.models"
DEFAULT_MODEL = "pospool"
DEFAULT_PAPER_MODEL = "srgnn"  # `DEFAULT_MODEL` has no published recipe to reproduce
# The reading of AttrGAU for the backbones of its paper; docs/attrgau.md has its effect.
ATTRGAU_RECIPES: dict[str, dict[str, Any]] = {
    "paper": {"scale": 12.0, "enriched_scores": True, "leaf_gain": True, "layer_contrast_weight": 0.0}
}
CUSTOM_MODEL = "custom"  # the stored name of a user's backbone
BackboneFactory = Callable[[int], Any]  # width -> a user's `Backbone`

# While a backbone is being built: its registered class, and a function that returns that class's arguments.
_pending_build: contextvars.ContextVar[tuple[Any, Callable[[], dict[str, Any]]]] = contextvars.ContextVar("build")


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """What a model's file declares.

    Attributes:
        title: The model's published name.
        backbone: A `Backbone` subclass, called with the width and with `settings.get_backbone_arguments(...)`.
        settings: `Settings`, or a subclass that declares the model's own.
        recipes: For each recipe's name, the shared settings that this model overrides.
        attribute_recipes: The same, in addition, for a model with attributes.
        is_trainable: False for a model with no weights, which takes no attributes and no shared setting but max_clicks.
    """

    title: str
    backbone: type[Any] | None
    settings: type[Settings] = Settings
    recipes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    attribute_recipes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, kw_only=True)
    is_trainable: bool = True

    def __post_init__(self) -> None:
        if self.backbone is not None:
            self.backbone.__init__ = _fill_omitted_arguments(self.backbone, self.backbone.__init__)

    def get_recipe_settings(self, recipe: str, has_attributes: bool = False) -> Settings:
        attribute_changes = self.attribute_recipes.get(recipe, {}) if has_attributes else {}
        return replace(self.settings.from_recipe(recipe), **{**self.recipes.get(recipe, {}), **attribute_changes})

    def has_setting(self, name: str) -> bool:
        is_used = self.is_trainable or name == "max_clicks" or name not in Settings.declarations
        return is_used and name in self.settings.declarations

    def update_settings(self, settings: Settings, changes: Mapping[str, Any], has_attributes: bool) -> Settings:
        """`Settings.apply_changes`, with an error for each name that does not apply to this model."""
        if has_attributes and not self.is_trainable:
            raise InputError(f"{self.title} takes no item attributes, except --filter-attributes when recommending")
        for name in changes:
            if not self.has_setting(name):
                supported = " or ".join(find_models_with_setting(name))
                raise InputError(f"the setting {name} is not supported by {self.title}; it requires model={supported}")
            if name in AttributeSettings.declarations and not has_attributes:
                raise InputError(f"the setting {name} requires attributes (--items, or attributes= in Python)")
        settings = settings.apply_changes(changes)
        if has_attributes and settings.alignment_weight and not settings.raw_channel:
            raise InputError("alignment_weight compares two channels, so it needs raw_channel=true")
        return settings

    def build_backbone(self, model: str | BackboneFactory, settings: Settings, item_count: int) -> Any:
        """Build the registered class, or a user's subclass of it, which then follows `settings` as well."""
        factory = self.backbone if isinstance(model, str) else model
        assert factory is not None
        token = _pending_build.set((self.backbone, lambda: settings.get_backbone_arguments(item_count)))
        try:
            return factory(settings.width)
        finally:
            _pending_build.reset(token)


def _fill_omitted_arguments(backbone: type[Any], constructor: Callable[..., None]) -> Callable[..., None]:
    """A user's subclass is called with the width alone, so `build_backbone` supplies the omitted arguments."""

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        pending_backbone, get_arguments = _pending_build.get((None, dict))
        signature = inspect.signature(constructor)
        omitted = signature.parameters.keys() - signature.bind_partial(*args, **kwargs).arguments.keys()
        if omitted and pending_backbone is backbone:
            kwargs |= {name: value for name, value in get_arguments().items() if name in omitted}
        constructor(*args, **kwargs)

    return construct


_CUSTOM_SPEC = ModelSpec("a custom backbone", None)


def list_models() -> list[str]:
    """Return the names that `Recommender` and `--model` accept.

    Example:
        >>> "srgnn" in list_models()
        True
    """
    return sorted({module.name for module in pkgutil.iter_modules([Path(__file__).with_name("models")])})


def get_model_spec(model: str | BackboneFactory) -> ModelSpec:
    """Return the spec of a name, or of the built-in backbone that a user's class derives from.

    Raises:
        InputError: If `model` is neither a registered name nor callable.
    """
    if isinstance(model, str) and model in list_models():
        return importlib.import_module(f"{_PACKAGE}.{model}").SPEC
    if not callable(model) or hasattr(type(model), "state_dict"):  # a module instance is callable too
        raise InputError(f"unknown model {model!r}: choose from {', '.join(list_models())}, or pass a Backbone class")
    while isinstance(model, functools.partial):
        model = model.func
    for base in getattr(model, "__mro__", ()):
        if base.__module__.startswith(f"{_PACKAGE}."):
            return get_model_spec(base.__module__.split(".")[2])
    return _CUSTOM_SPEC


def get_default_model(recipe: str) -> str:
    return DEFAULT_PAPER_MODEL if recipe == "paper" else DEFAULT_MODEL


def get_model_name(model: str | BackboneFactory) -> str:
    return model if isinstance(model, str) else CUSTOM_MODEL


def find_models_with_setting(name: str) -> list[str]:
    """Raises `InputError`, with the closest matches, if no model has the setting."""
    declarations = {model: get_model_spec(model).settings.declarations for model in list_models()}
    if supported := [model for model in declarations if get_model_spec(model).has_setting(name)]:
        return supported
    all_names: Iterable[str] = dict.fromkeys(name for names in declarations.values() for name in names)
    matches = difflib.get_close_matches(name, all_names, cutoff=0.5)
    hint = f"did you mean {' or '.join(matches)}?" if matches else f"there are {', '.join(all_names)}"
    raise InputError(f"unknown setting {name!r}; {hint}")
