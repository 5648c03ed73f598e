"""The settings of every model. The `paper` values are SR-GNN's published ones, which a `ModelSpec` may override."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from fastsess.errors import InputError
from fastsess.settings.declaration import RECIPES, Section, setting


class EncoderSettings(Section):
    """Encoder"""

    width: int = setting(100, "The dimension of embeddings and hidden states", minimum=1, maximum=4096)
    max_clicks: int = setting(
        200,
        "Maximum sequence length: older clicks are ignored",
        fast=40,
        minimum=1,
        maximum=1024,
        search=(10, 20, 40, 80),
    )
    dropout: float = setting(
        0.0, "On the input vectors", fast=0.3, maximum=0.99, mutable=True, search=(0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
    )
    neighbours: int = setting(
        0, "Co-occurring items whose mean embedding is added to an item's", fast=8, maximum=256, search=(0, 4, 8, 16)
    )
    initial_weights: str = setting(
        "uniform",
        "U(±1/√width), N(0, 0.1²), or each layer's default",
        fast="layerwise",
        choices=("uniform", "normal", "layerwise"),
    )


class ScoringSettings(Section):
    """Scoring"""

    scale: float = setting(0.0, "Logit scale of cosine scores; 0 gives dot products", fast=12.0, search=1.5)
    repeat_score: bool = setting(False, "A learned logit offset for items already in the session", fast=True)
    negatives: int = setting(
        0, "Sampled per step, in addition to the batch's items; 0 gives the full softmax", fast=1024, mutable=True
    )
    session_negatives: bool = setting(
        True, "Whether the clicks of the batch's other sessions are negatives too", requires="negatives", mutable=True
    )
    calibrate: bool = setting(False, "[Calibrate the scores](training.md#calibration) on held-out sessions", fast=True)
    rerank: bool = setting(
        False,
        "Add the [ranker](training.md#the-ranker), which stores training sessions",
        fast=True,
        requires="calibrate",
    )

    @property
    def uses_ranker(self) -> bool:
        return self.calibrate and self.rerank


class TrainingSettings(Section):
    """Training"""

    schedule: str = setting(
        "steps",
        "The [learning rate schedule](training.md#recipes)",
        fast="anneal",
        choices=("steps", "anneal"),
        mutable=True,
    )
    epochs: int = setting(30, "The maximum. 0 gives from 12 on small data to 2 on large", fast=0, mutable=True)
    batch_size: int = setting(
        100, "0 gives 1/256 of the examples, from 32 to 512, or to 1024 for `pospool`", fast=0, mutable=True
    )
    learning_rate: float = setting(1e-3, "Of Adam", fast=4e-3, mutable=True, search=4)
    item_learning_rate: float = setting(
        0.0, "Of the item table's row-wise RMSprop; 0 trains the table with Adam", fast=3e-3, mutable=True, search=3
    )
    weight_decay: float = setting(1e-5, "L2 penalty on what Adam trains", fast=0.0, mutable=True, search=10)
    decay_every: int = setting(
        3, "Epochs until the learning rate is multiplied by 0.1", minimum=1, requires="schedule=steps", mutable=True
    )
    patience: int = setting(
        10, "Epochs with no gain before early stopping. 0 gives 3, or 1 above 100,000 examples", fast=0, mutable=True
    )
    validate: bool = setting(True, "Whether to stop early on held-out sessions", mutable=True)
    replay: int = setting(
        0,
        "Stored sessions that a [warm start](training.md#warm-start) trains on per new one",
        fast=32,
        requires="rerank",
        mutable=True,
    )


class AttributeSettings(Section):
    """AttrGAU"""

    attribute_layers: int = setting(
        2, "L, the depth of the convolution", fast=1, minimum=1, maximum=64, search=(1, 2, 3)
    )
    leaf_gain: bool = setting(False, "Undo eq. 7's division by the square root of a leaf's degree", fast=True)
    raw_channel: bool = setting(True, "Run the backbone on the raw vectors too", fast=False)
    enriched_scores: bool = setting(False, "Score candidates by their enriched vectors", fast=True)
    fusion_dropout: float = setting(0.2, "The dropout rate of eq. 16", fast=0.0, maximum=0.99, mutable=True)
    layer_contrast_weight: float = setting(5e-4, "λ1, the weight of eq. 15", fast=0.0, mutable=True, search=10)
    temperature: float = setting(0.2, "τ of eq. 15", minimum=1e-3, requires="layer_contrast_weight", mutable=True)
    all_anchors: bool = setting(
        False, "Sum eq. 15 over every item and leaf", requires="layer_contrast_weight", mutable=True
    )
    alignment_weight: float = setting(0.25, "λ2·γ1; needs `raw_channel`", fast=0.0, mutable=True, search=10)
    uniformity_weight: float = setting(1.0, "λ2·γ2", fast=0.0, mutable=True, search=10)

    @property
    def supports_cold_items(self) -> bool:
        """Whether attributes alone give a vector that the network can read and score."""
        return self.enriched_scores and not self.raw_channel

    def require_cold_items(self, has_attributes: bool) -> None:
        if not (has_attributes and self.supports_cold_items):
            raise InputError(
                "cold items need a model trained with attributes, enriched_scores=true and raw_channel=false, "
                "which are the fast recipe's defaults"
            )


class Settings(AttributeSettings, TrainingSettings, ScoringSettings, EncoderSettings):
    """All shared settings, as one frozen dataclass. A model with additional settings subclasses this.

    The constructor takes each setting as a keyword, defaults to the `paper` values, and validates nothing.
    `apply_changes` parses and validates. docs/settings.md lists the fields.

    Example:
        >>> Settings.from_recipe("fast").apply_changes({"width": "64"}).width
        64
    """

    max_automatic_batch_size: ClassVar[int] = 512

    @classmethod
    def from_recipe(cls, recipe: str) -> Self:
        """Return the defaults of `recipe`. Raise `InputError` unless it is in `RECIPES`."""
        if recipe not in RECIPES:
            raise InputError(f"unknown recipe {recipe!r}: choose {' or '.join(RECIPES)}")
        return cls(**{name: declaration.get_default(recipe) for name, declaration in cls.declarations.items()})

    @property
    def uses_times(self) -> bool:
        """Whether batches carry the time gaps of a log that has them."""
        return True

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        """The keywords of the backbone's constructor: by default, the settings that the subclass adds."""
        return {name: value for name, value in vars(self).items() if name not in Settings.declarations}

    def apply_changes(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with parsed `changes`, whose names must be declared. A change with no effect is an error."""
        parsed = {name: self.declarations[name].parse(name, value) for name, value in changes.items()}
        settings = replace(self, **parsed)
        for name in changes:
            switch, _, expected = (self.declarations[name].requires or "").partition("=")
            if switch and not (getattr(settings, switch) == expected if expected else getattr(settings, switch)):
                raise InputError(f"the setting {name} has no effect while {switch} is {getattr(settings, switch)}")
        settings.check_consistency()
        return settings

    def check_consistency(self) -> None:
        """Raise `InputError` for values that contradict each other. A subclass may extend this."""
        for name, declaration in self.declarations.items():
            if (other := declaration.divides) and getattr(self, other) % getattr(self, name):
                raise InputError(f"{other}={getattr(self, other)} must be a multiple of {name}={getattr(self, name)}")

    def require_same_architecture(self, fitted: "Settings") -> None:
        for name, declaration in self.declarations.items():
            if not declaration.mutable and getattr(self, name) != getattr(fitted, name):
                raise InputError(f"{name} is part of the fitted model and must stay {getattr(fitted, name)}")

    def estimate_epochs(self, example_count: int, prefix_click_count: int) -> float:
        """The number of epochs within a fixed compute budget, before rounding."""
        epoch_cost = example_count + prefix_click_count / 4  # the softmax costs per example, the backbone per click
        return min(12, 4_000_000 / epoch_cost)

    def resolve_automatic_values(
        self,
        example_count: int,
        prefix_click_count: int,
        new_click_fraction: float = 1,
        learned_click_fraction: float = 1,
    ) -> Self:
        """Replace a `batch_size`, `epochs` or `patience` of 0 by a value that suits the size of the data.

        On a warm start, `new_click_fraction` of all clicks that the model will have seen are new, which multiplies the
        automatic epoch count. With the replayed ones they are `learned_click_fraction`. The learning rates are
        multiplied by max(0.2, its square root), to limit forgetting.
        """
        learning_rate_scale = max(0.2, learned_click_fraction**0.5)
        epochs = self.estimate_epochs(example_count, prefix_click_count)
        return replace(
            self,
            batch_size=self.batch_size or min(self.max_automatic_batch_size, max(32, example_count // 256)),
            epochs=self.epochs or max(2, round(new_click_fraction * epochs)),
            learning_rate=learning_rate_scale * self.learning_rate,
            item_learning_rate=learning_rate_scale * self.item_learning_rate,
            patience=self.patience or (1 if example_count > 100_000 else 3),  # a small validation set is noisy
        )
