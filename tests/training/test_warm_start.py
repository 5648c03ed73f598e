"""The replay of stored sessions, and the partial reset of the embeddings."""

import copy
import functools
from collections import Counter

import numpy as np
import pytest
import torch

import fastsess
from fastsess.data.synthetic import generate_shop
from fastsess.training.training_sessions import TrainingSessions
from fastsess.training.warm_start import MAX_RESET_FRACTION, compute_reset_fractions

SESSIONS = generate_shop(n_sessions=700, n_items=60)[0].prepared()
OLD, NEW = SESSIONS.take(slice(600)), SESSIONS.take(slice(600, 640))


@functools.cache
def get_base_model():
    return fastsess.Recommender(width=16, epochs=3, device="cpu").fit(OLD, progress=False)


def build_training_sessions(sessions, **changes):
    base = get_base_model()
    return TrainingSessions.from_sessions(sessions, base.fitted_model, base.settings.apply_changes(changes))


def count_sessions(sessions):
    return Counter(tuple(session[-40:]) for session in sessions.to_lists())


@pytest.mark.parametrize("first_session", [0, 450, 600], ids=["cumulative", "rolling", "one-day"])
def test_replay_trains_on_each_session_once_and_validates_on_new_ones(first_session):
    result = build_training_sessions(SESSIONS.take(slice(first_session, 640)))
    assert count_sessions(result.sessions) == count_sessions(SESSIONS.take(slice(640)))
    assert 600 < result.fit_count < 640 and result.sessions.to_lists()[600:] == NEW.to_lists()
    assert len(result.new_clicks.clicks) == len(NEW.clicks)


@pytest.mark.parametrize("replay", [0, 3])
def test_replay_is_proportional_to_the_new_sessions(replay):
    result = build_training_sessions(NEW, replay=replay).sessions
    assert len(result) == (1 + replay) * len(NEW)
    assert count_sessions(result) <= count_sessions(OLD) + count_sessions(NEW)


def test_reset_is_proportional_to_coverage_and_learning_rate():
    catalogue, settings = get_base_model().fitted_model.catalogue, get_base_model().settings
    np.testing.assert_allclose(compute_reset_fractions(OLD, catalogue, settings), MAX_RESET_FRACTION)
    assert compute_reset_fractions(OLD.take(slice(6)), catalogue, settings).max() < 0.02
    assert compute_reset_fractions(OLD, catalogue, settings.apply_changes({"item_learning_rate": 3e-5})).max() < 0.01


@pytest.mark.parametrize(("sessions", "replay", "is_reset"), [(NEW, 32, True), (NEW, 0, False), (OLD, 32, False)])
def test_warm_start_resets_embeddings_only_with_replay_and_new_sessions(sessions, replay, is_reset):
    base = get_base_model()
    model = copy.copy(base).configure(replay=replay).fit(sessions, max_steps=1, progress=False)
    before, after = (each.fitted_model.network.encoder.table.weight[: len(base.item_ids)] for each in (base, model))
    assert bool(torch.dist(before, after) > 0.2 * before.norm()) == is_reset
