"""What each study trains and measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LONG_TAIL_GROUPS = 6
WITHHELD_FRACTION = 0.1
ATTRIBUTE_RANK = "attribute-rank"  # AttrGAU's Table I, which trains nothing


class TrainingCondition(NamedTuple):
    attributes: bool
    changes: tuple[tuple[str, Any], ...] = ()
    session_fraction: float = 1.0  # of the training sessions
    withheld_fraction: float = 0.0  # of the items, whose training clicks are removed


class EvaluationCondition(NamedTuple):
    """The test data and candidates of one evaluation."""

    noise: float = 0.0  # random clicks added to a prefix, per real click
    cold: bool = False
    examples: str = "all"  # or "withheld target", "withheld last click", or "popularity 1" to "popularity 6"


class Row(NamedTuple):
    condition: str
    variant: str
    training: TrainingCondition
    evaluation: EvaluationCondition = EvaluationCondition()


@dataclass(frozen=True)
class Plan:
    title: str
    axis: str  # the label of the conditions
    rows: list[Row]
    model: str | None = None  # the only model that the study applies to
    enabled_settings: Mapping[str, Any] = field(default_factory=dict)  # to ablate; a recipe may disable them


_VARIANTS = {"backbone": False, "AttrGAU": True}
_ATTRGAU_COMPONENTS = {
    "attribute_layers": 2,
    "raw_channel": True,
    "fusion_dropout": 0.2,
    "layer_contrast_weight": 5e-4,
    "alignment_weight": 0.25,
    "uniformity_weight": 1.0,
}
_NO_CONTRAST, _NO_ALIGNMENT = ("layer_contrast_weight", 0.0), ("alignment_weight", 0.0)
_NO_UNIFORMITY = ("uniformity_weight", 0.0)
_ATTRGAU_ABLATIONS = {
    "full": (),
    "no contrast": (_NO_CONTRAST,),
    "no alignment": (_NO_ALIGNMENT,),
    "no uniformity": (_NO_UNIFORMITY,),
    "none of the three": (_NO_CONTRAST, _NO_ALIGNMENT, _NO_UNIFORMITY),
}
_EGDLTP_ABLATIONS = {
    "full": (),
    "no diffusion": (("diffusion_layers", 0),),
    "no gated network": (("gated_network", False),),
    "no contrast": (("contrast_weight", 0.0),),
    "no curriculum": (("curriculum_pace", 0.0),),
}
_COLD_VARIANTS = {"backbone": (False, False), "AttrGAU": (True, False), "AttrGAU, cold candidates": (True, True)}

PLANS = {
    "attrgau-ablation": Plan(
        "AttrGAU without each of its losses",
        "parts",
        [Row("no attributes", "backbone", TrainingCondition(False))]
        + [Row(label, "AttrGAU", TrainingCondition(True, changes)) for label, changes in _ATTRGAU_ABLATIONS.items()],
        enabled_settings=_ATTRGAU_COMPONENTS,
    ),
    "egdltp-ablation": Plan(
        "EGDLTP-CCL without each of its components",
        "parts",
        [Row(label, "EGDLTP-CCL", TrainingCondition(False, changes)) for label, changes in _EGDLTP_ABLATIONS.items()],
        model="egdltp",
        enabled_settings={"contrast_weight": 0.01},
    ),
    "sparsity": Plan(
        "Training on a random fraction of the sessions",
        "sessions",
        [
            Row(f"{fraction:.0%}", variant, TrainingCondition(attributes, session_fraction=fraction))
            for fraction in (0.25, 0.5, 0.75, 1.0)
            for variant, attributes in _VARIANTS.items()
        ],
    ),
    "noise": Plan(
        "Random clicks added to the test prefixes",
        "noise",
        [
            Row(f"{noise:.0%}", variant, TrainingCondition(attributes), EvaluationCondition(noise))
            for noise in (0.0, 0.25, 0.5, 0.75)
            for variant, attributes in _VARIANTS.items()
        ],
    ),
    "depth": Plan(
        "Layers of the attribute convolution",
        "layers",
        [Row(str(n), "AttrGAU", TrainingCondition(True, (("attribute_layers", n),))) for n in (1, 2, 3, 4)],
    ),
    "long-tail": Plan(
        "Equal groups of test examples, from the least clicked targets to the most",
        "group",
        [
            Row(str(group), variant, TrainingCondition(attributes), EvaluationCondition(examples=f"popularity {group}"))
            for group in range(1, LONG_TAIL_GROUPS + 1)
            for variant, attributes in _VARIANTS.items()
        ],
    ),
    "cold": Plan(
        f"With {WITHHELD_FRACTION:.0%} of the items withheld from training",
        "examples",
        [
            Row(
                examples,
                variant,
                TrainingCondition(attributes, withheld_fraction=WITHHELD_FRACTION),
                EvaluationCondition(cold=cold, examples=examples),
            )
            for examples in ("all", "withheld target", "withheld last click")
            for variant, (attributes, cold) in _COLD_VARIANTS.items()
        ],
    ),
}
STUDY_NAMES = (*PLANS, ATTRIBUTE_RANK)
