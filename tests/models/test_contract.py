"""What every registered model must do, under both recipes, with and without AttrGAU. A new model's file is enough."""

import json
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import fastsess
from fastsess.training.optimizer import Optimizer
from tests.helpers import (
    create_recommender,
    every_recipe,
    every_registered_model,
    get_dataset,
    get_fitted_model,
    get_scores_by_item,
    have_equal_weights,
)


@every_registered_model
@every_recipe
@pytest.mark.parametrize("attributes", [False, True])
def test_training_lowers_the_loss(name, recipe, attributes):
    first, last = get_fitted_model(name, recipe, attributes).run.history[:2]
    assert last["loss"] < first["loss"]


@every_registered_model
def test_cold_items_leave_the_other_item_vectors_unchanged(name):
    fitted_model = get_fitted_model(name, "fast", True).fitted_model
    cold = fastsess.read_attributes([("cold-item", *fitted_model.attributes.leaves[0])])
    extended = replace(fitted_model, attributes=fitted_model.attributes.merge_with(cold)).vectors
    expected = fitted_model.network.encoder.get_item_vectors()
    actual = (extended.channels[0][:-1],), extended.candidates[:-1]
    torch.testing.assert_close(actual, tuple(expected))


@every_registered_model
def test_defaults_learn_a_cycle_of_six_items(name):
    rng = np.random.default_rng(0)
    sessions = [
        [(first + n) % 6 for n in range(length)] for first, length in rng.integers((0, 2), 6, (300, 2)).tolist()
    ]
    model = fastsess.Recommender(name).fit(sessions, progress=False)
    assert model.recommend([[item] for item in range(6)], k=1).items == [[(item + 1) % 6] for item in range(6)]


@every_registered_model
@every_recipe
@pytest.mark.parametrize("attributes", [False, True])
def test_scores_are_batch_invariant(name, recipe, attributes):
    model = get_fitted_model(name, recipe, attributes)
    ids = model.item_ids
    alone = get_scores_by_item(model.recommend([ids[:2]], k=99))
    batched = model.recommend([ids[:3], ids[:2], (ids * 9)[:200]], k=99)
    assert get_scores_by_item(batched, 1) == pytest.approx(alone, abs=1e-5)


@every_registered_model
@every_recipe
@pytest.mark.parametrize("attributes", [False, True])
def test_save_and_load_preserve_the_model(name, recipe, attributes, tmp_path):
    model = get_fitted_model(name, recipe, attributes)
    model.save(tmp_path / "a" / "b")
    loaded = fastsess.load(tmp_path / "a" / "b")
    assert loaded.report(get_dataset()[1]) == model.report(get_dataset()[1])
    assert loaded.settings == model.settings
    assert sorted(path.suffix for path in (tmp_path / "a" / "b").iterdir()) == [".json", ".safetensors"]


@every_registered_model
@every_recipe
def test_resumed_run_equals_uninterrupted_run(name, recipe, tmp_path, monkeypatch):
    """The run is interrupted twice: at the end of an epoch, and within the next one."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # plotting the learning curves takes longer than training

    def fit(**options):
        settings = {"epochs": 4, "patience": 9, "negatives": 8 * (recipe == "fast"), "device": "cpu"}
        train = get_dataset()[0].take(slice(150))
        return create_recommender(name, recipe, True, **settings).fit(train, progress=False, **options)

    uninterrupted = fit()
    epoch_end = uninterrupted.run.history[1]["steps"]
    for stop in (epoch_end, epoch_end + 3):
        stopped = fit(out=tmp_path, resume=stop > epoch_end, max_steps=stop)
        assert (stopped.run.steps, stopped.run.finished) == (stop, False)
    with mock.patch.object(Optimizer, "step", autospec=True, side_effect=Optimizer.step) as spy:
        resumed = fit(out=tmp_path, resume=True)
    assert spy.call_count == uninterrupted.run.steps - stop
    assert have_equal_weights(uninterrupted, resumed)
    rows = [json.loads(line) for line in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in rows] == [row["loss"] for row in uninterrupted.run.history]
    assert not (tmp_path / "checkpoint").exists()
