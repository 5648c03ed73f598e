"""A subclass of a built-in backbone builds the network of that built-in model."""

import functools
import json
import shutil

import fastsess
from fastsess import models
from fastsess.registry import get_model_spec
from fastsess.serialization import storage
from tests.helpers import (
    ROOT,
    create_recommender,
    every_model,
    every_recipe,
    fit_ranker_on_few_examples,
    get_dataset,
    get_fitted_model,
    have_equal_weights,
)


def make_subclass(name):
    return type("Subclass", (get_model_spec(name).backbone,), {})


def fit_backbone(model, **settings):
    return (
        create_recommender(model, **settings)
        .fit(get_dataset()[0], max_steps=1, progress=False)
        .fitted_model.network.encoder.backbone
    )


@every_model
@every_recipe
def test_empty_subclass_trains_the_same_weights(name, recipe):
    assert (
        fastsess.Recommender(make_subclass(name), recipe=recipe).settings
        == fastsess.Recommender(name, recipe=recipe).settings
    )
    with fit_ranker_on_few_examples():
        model = create_recommender(make_subclass(name), recipe).fit(get_dataset()[0], progress=False)
    assert have_equal_weights(model, get_fitted_model(name, recipe))


def test_settings_apply_to_subclass_with_custom_constructor():
    class Subclass(models.GCSAN):
        def __init__(self, width):
            super().__init__(width, attention_share=0.25)

    backbone = fit_backbone(Subclass, blocks=2)
    assert (backbone.attention_share, [block.residual for block in backbone.blocks]) == (0.25, [True, True])


def test_explicit_arguments_override_settings():
    assert len(fit_backbone(functools.partial(models.SRGNN), max_clicks=7).position) == 7
    assert fit_backbone(functools.partial(models.SRGNN, positions=0)).position is None
    assert fit_backbone(make_subclass("srgnn"), positions=False).position is None
    assert models.SRGNN(8).position is None


def test_version_1_model_of_a_subclass_keeps_its_constructor_defaults(tmp_path):
    directory = shutil.copytree(ROOT / "tests/product/released/v1/gcsan-fast", tmp_path / "old")
    metadata = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(metadata | {"model": "custom"}))
    fastsess.load(directory, backbone=make_subclass("gcsan")).save(tmp_path / "new")
    for path in (directory, tmp_path / "new"):
        backbone = fastsess.load(path, backbone=make_subclass("gcsan")).fitted_model.network.encoder.backbone
        assert metadata["settings"]["residual"] and not backbone.blocks[0].residual


def test_version_1_checkpoint_of_a_subclass_resumes(tmp_path):
    """In version 1 the stored `positions` was true, and the subclass had no position embeddings all the same."""
    subclass, sessions = make_subclass("srgnn"), get_dataset()[0]
    arguments = {"positions": False, "rerank": False, "device": "cpu"}
    expected = create_recommender(subclass, **arguments).fit(sessions, progress=False)
    create_recommender(subclass, **arguments).fit(sessions, out=tmp_path, max_steps=3, progress=False)
    metadata, tensors = storage.read(tmp_path / "checkpoint")
    version_1_names = json.loads((ROOT / "tests/product/released/v1/gcsan-fast/model.json").read_text())["settings"]
    identity = {
        name: value
        for name, value in metadata["identity"].items()
        if name in {"model", "seed", "data", *version_1_names}
    }
    identity["positions"] = True
    storage.write(tmp_path / "checkpoint", {"identity": identity, "state": metadata["state"]}, tensors)
    actual = create_recommender(subclass, device="cpu").fit(sessions, out=tmp_path, resume=True, progress=False)
    assert have_equal_weights(actual, expected)
