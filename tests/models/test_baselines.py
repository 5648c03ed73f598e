"""Each baseline against the padded form of its equations, in float64."""

import importlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastsess
from bench import padded_baselines
from bench.padded import PaddedBatch
from fastsess import models
from fastsess.data.prefixes import Prefixes
from fastsess.data.synthetic import generate_shop
from fastsess.inference.factory import build_network
from tests.helpers import MODELS, TRAINABLE_MODELS

ITEM_COUNT = 12
# Single clicks, self-loops, repeats inside a window, repeated edges, and lengths in several buckets.
SESSIONS = [[3], [0, 1, 0, 2, 2], [4, 1], [5, 5], [2, 3, 4], [6, 7, 8, 6, 7, 9, 1, 0, 10, 7, 3], [9], [1, 2, 1, 2]]
every_baseline = pytest.mark.parametrize("name", padded_baselines.NAMES)


def create_prefixes(sessions):
    """One prefix for each list of clicks."""
    offsets = np.cumsum([0, *map(len, sessions)])
    return Prefixes(np.concatenate(sessions), None, offsets[:-1], offsets[1:], np.full(len(sessions), -1), 0)


def create_network(name):
    """Large random weights, so that every term and nonlinearity affects the loss."""
    torch.manual_seed(0)
    network = build_network(name, fastsess.Recommender(name, recipe="paper", width=20).settings, ITEM_COUNT, None)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.35)
    network.encoder.backbone.set_training_prefixes(create_prefixes(SESSIONS))
    network.encoder.start_epoch(cooccurrence=None)
    return network.eval()


def create_training_batch(sessions, length_margin=0):
    batch = models.Batch.from_lists(sessions)
    batch = replace(batch, length_bounds=batch.length_bounds + np.int64(length_margin))
    return models.TrainingBatch(batch, torch.arange(ITEM_COUNT), batch.node_item, torch.arange(len(sessions)))


def test_every_model_has_a_padded_reference():
    assert sorted([*MODELS, *padded_baselines.NAMES]) == TRAINABLE_MODELS


@every_baseline
@pytest.mark.parametrize(
    ("sessions", "length_margin"), [(SESSIONS, 0), (SESSIONS, 3), ([[2], [5]], 0)], ids=["exact", "loose", "no_edges"]
)
def test_loss_and_gradients_match_padded_reference(name, sessions, length_margin):
    network, training_batch = create_network(name).double(), create_training_batch(sessions, length_margin)
    reference = importlib.import_module(f"bench.padded_baselines.{name}").compute_loss
    padded_batch, results = PaddedBatch(training_batch.batch), []
    for compute_loss in (network, lambda _: reference(network.encoder, padded_batch, training_batch.targets)):
        torch.manual_seed(0)
        loss = compute_loss(training_batch)
        results.append([loss, *torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)])
    torch.testing.assert_close(*results)


@every_baseline
def test_step_accepts_mixed_dtypes_under_autocast(name):
    """On a CPU, autocast gives bfloat16 from linear layers and float32 from the ops, which exposes dtype mismatches."""
    network = create_network(name)
    with torch.autocast("cpu", torch.bfloat16):
        loss = network(create_training_batch(SESSIONS))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(network.parameters())))


@pytest.mark.parametrize("name", ["hide", "dhcn"])
def test_attention_only_readout_learns_under_cosine_scores(name):
    train, test = generate_shop(n_sessions=1000, n_items=200)[0].split()
    settings = {"width": 40, "epochs": 1, "calibrate": False, "repeat_score": False}
    actual, expected = (
        fastsess.Recommender(each, **settings).fit(train, progress=False).evaluate(test)["hr@20"]
        for each in (name, "pospool")
    )
    assert actual > 0.8 * expected, (actual, expected)
