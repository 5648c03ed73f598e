"""Every setting affects training, and an invalid one raises an error that names it."""

import functools
import runpy

import pytest

import fastsess
from bench.steps import PRINTED_ATTRGAU
from fastsess.registry import get_model_spec
from fastsess.settings import AttributeSettings, Settings
from tests.helpers import ROOT, TRAINABLE_MODELS, create_recommender, get_dataset, get_fitted_model, have_equal_weights

CHANGES = {
    "width": 10,
    "max_clicks": 4,
    "dropout": 0.5,
    "scale": 3,
    "negatives": 5,
    "neighbours": 2,
    "initial_weights": "normal",
    "schedule": "anneal",
    "epochs": 1,
    "batch_size": 64,
    "learning_rate": 0.01,
    "item_learning_rate": 0.01,
    "weight_decay": 0.1,
    "decay_every": 1,
    "blocks": 3,
    "state_dropout": 0.2,
    "hidden_dropout": 0.3,
    "attention_dropout": 0.2,
    "max_norm": 0.1,
    "attention_share": 0.2,
    "factors": 2,
    "patch": 2,
    "patch_stride": 3,
    "patch_width": 4,
    "patch_heads": 1,
    "item_graph": "cooccurrence",
    "item_graph_k": 2,
    "diffusion_layers": 0,
    "diffusion_heads": 2,
    "diffusion_step": 0.1,
    "diffusion_keys": 5,
    "contrast_weight": 0,
    "contrast_negatives": 2,
    "curriculum_pace": 0,
    "attribute_layers": 3,
    "fusion_dropout": 0.5,
    "layer_contrast_weight": 0,
    "temperature": 1,
    "alignment_weight": 0,
    "uniformity_weight": 0,
}
SHARED_CASES = [
    (name, "srgnn")
    for name in Settings.declarations
    if name not in ("raw_channel", "replay", "patience", "session_negatives", "rerank")
]
MODEL_CASES = [
    (name, model)
    for model in TRAINABLE_MODELS
    for name in get_model_spec(model).settings.declarations
    if name not in Settings.declarations
]


@functools.cache
def fit_model(name, attributes, **changes):
    sessions = get_dataset()[0].take(slice(100))
    settings = {"batch_size": 32} | (PRINTED_ATTRGAU if attributes else {}) | changes  # all of AttrGAU's losses are on
    return create_recommender(name, "paper", attributes, **settings).fit(sessions, progress=False)


@pytest.mark.parametrize(("setting", "name"), SHARED_CASES + MODEL_CASES)
def test_setting_changes_weights(setting, name):
    """A setting that `CHANGES` lacks is doubled, and a Boolean one is negated, so most new settings need no entry."""
    attributes = setting in AttributeSettings.declarations
    default = fit_model(name, attributes)
    value = getattr(default.settings, setting)
    value = not value if isinstance(value, bool) else CHANGES.get(setting, 2 * value)
    assert not have_equal_weights(default, fit_model(name, attributes, **{setting: value}))


def test_raw_channel_changes_the_weights():
    both, one = (fit_model("srgnn", True, alignment_weight=0, raw_channel=raw) for raw in (True, False))
    assert not have_equal_weights(both, one)


def test_session_negatives_changes_the_weights():
    shared, separate = (fit_model("srgnn", False, negatives=5, session_negatives=value) for value in (True, False))
    assert not have_equal_weights(shared, separate)


def test_patience_controls_early_stopping():
    runs = [fit_model("srgnn", False, epochs=9, learning_rate=0, patience=patience).run for patience in (1, 3)]
    assert [len(run.history) for run in runs] == [2, 4]


def test_settings_page_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_settings.py"))
    assert generator["PATH"].read_text(encoding="utf-8") == generator["generate_page"](), "run `make docs`"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "bert"}, "unknown model 'bert'"),
        ({"recipe": "slow"}, "unknown recipe"),
        ({"epoch": 2}, "did you mean epochs"),
        ({"epochs": 2.5}, "epochs must be an integer"),
        ({"dropout": "nan"}, "dropout must be a number"),
        ({"learning_rate": -1}, "learning_rate must be a number from 0"),
        ({"validate": "maybe"}, "true or false"),
        ({"model": "srgnn", "blocks": 2}, "requires model=gcsan"),
        ({"temperature": 1}, "requires attributes"),
        ({"model": "egdltp", "width": 64}, "multiple of factors"),
        ({"model": "egdltp", "diffusion_layers": 3}, "no effect while contrast_weight is 0"),
        ({"seed": -1}, "seed must be"),
        ({"device": "cuda:99"}, "cannot use device"),
    ],
)
def test_invalid_setting_raises(arguments, message):
    with pytest.raises(fastsess.InputError, match=message):
        fastsess.Recommender(**arguments)


def test_configure_rejects_architecture_change_after_fit():
    with pytest.raises(fastsess.InputError, match="width is part of the fitted model"):
        get_fitted_model().configure(width=10)


@pytest.mark.parametrize(
    ("name", "example_count", "expected"),
    [("srgnn", 700_000, (512, 3)), ("pospool", 700_000, (1024, 4)), ("pospool", 16_000_000, (1024, 2))],
)
def test_automatic_batch_size_and_epochs_depend_on_the_model(name, example_count, expected):
    settings = fastsess.Recommender(name).settings.resolve_automatic_values(example_count, 4 * example_count, 1.0)
    assert (settings.batch_size, settings.epochs) == expected
