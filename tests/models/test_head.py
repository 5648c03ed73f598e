"""The scoring head, and complete networks on each backend."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

import fastsess
from fastsess import models
from fastsess.nn.item_graph import NeighbourMean
from fastsess.ops.repeat_rows import get_repeat_features
from fastsess.ops.runtime import backends
from fastsess.training.loader import BatchLoader
from tests.helpers import every_model, every_recipe, get_dataset, get_fitted_model


def test_gcsan_matches_its_equations():
    torch.manual_seed(0)
    backbone, sessions = models.GCSAN(6, blocks=2), [[0, 1, 0, 2], [3]]
    batch = models.Batch.from_lists(sessions)
    states = torch.randn(4, 6)
    for clicks, result in zip(sessions, backbone.readout(states, batch), strict=True):
        h = states[clicks]
        for block in backbone.blocks:
            q, k, v = block.qkv(h).chunk(3, 1)
            f = (q @ k.T / 6**0.5).softmax(1) @ v
            h = block.feed_forward(f) + f
        torch.testing.assert_close(result, 0.6 * h[-1] + 0.4 * states[clicks[-1]])


def test_repeat_features_encode_repeat_patterns():
    features = get_repeat_features(vars(models.Batch.from_lists([[7, 7, 3, 3, 7], [7], [1, 2] + [2] * 6])))
    assert torch.stack(features, 1).tolist() == [
        [0, 2, 0b011001, 4, 3, 0b001010],
        [1, 1, 0b000110, 4, 3, 0b001010],
        [0, 0, 0b000001, 0, 0, 0b000000],
        [7, 0, 0b000000, 7, 6, 0b111111],
        [0, 6, 0b111111, 7, 6, 0b111111],
    ]


@pytest.mark.parametrize("repeat_score", [False, True])
def test_sampled_softmax_does_not_reweight_session_items_or_target(repeat_score):
    torch.manual_seed(0)
    network = models.NextItemModel(
        models.Encoder(models.SRGNN(6), models.ItemTable(8, 6), normalize=True), 5, repeat_score
    )
    batch, targets, log_weights = models.Batch.from_lists([[0, 1, 0], [2]]), torch.tensor([1, 5]), torch.rand(8)
    loss = network(models.TrainingBatch(batch, torch.arange(8), batch.node_item, targets, log_weights))

    vectors = network.encoder.get_item_vectors()
    x, pairs, _ = network.build_query(batch, vectors)
    offsets = log_weights.repeat(2, 1)
    offsets[[0, 1], targets] = 0
    offsets[batch.node_session, batch.node_item] = pairs.values if repeat_score else 0
    torch.testing.assert_close(loss, cross_entropy(x @ vectors.candidates.T + offsets, targets))


def create_loader(model, **changes):
    fitted_model, train = model.fitted_model, get_dataset()[0]
    examples = fitted_model.build_prefixes(train, *train.get_example_ranges())
    return BatchLoader(
        examples, len(fitted_model.catalogue), replace(fitted_model.settings, **changes), fitted_model.device
    )


@pytest.mark.parametrize("session_negatives", [False, True])
def test_sampling_weights_are_unbiased(session_negatives):
    loader, total = (
        create_loader(get_fitted_model(), negatives=8, batch_size=4, session_negatives=session_negatives),
        torch.zeros(len(get_fitted_model().item_ids)),
    )
    for training_batch, _, _ in (step for epoch in range(4) for step in loader.iter_epoch(0, epoch)):
        total[training_batch.items.cpu()] += training_batch.log_weights.exp().cpu()
    assert ((total / (4 * loader.step_count) - 1).abs() < 0.25).all()


@every_model
@every_recipe
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_training_step_matches_the_fallbacks(name, recipe, backend):
    model = get_fitted_model(name, recipe, True)
    if (
        reason := backends.get_unsupported_reason(backend, model.device.type, torch.float32)
        if backend != "auto"
        else None
    ):
        pytest.skip(reason)
    network = model.fitted_model.network
    training_batch = next(create_loader(model, batch_size=3, negatives=8 * (recipe == "fast")).iter_epoch(0, 0))[0]
    results = []
    for selected_backend in (backend, "torch"):
        torch.manual_seed(0)
        with fastsess.backend(selected_backend):
            loss = network(training_batch)
            results.append([loss, *(g.to_dense() for g in torch.autograd.grad(loss, list(network.parameters())))])
    torch.testing.assert_close(*results)


def test_neighbour_mean_is_equal_with_and_without_the_transpose():
    neighbours, x = torch.tensor([[2, 1], [-1, -1], [0, -1]]), torch.randn(3, 4)
    for with_transpose in (False, True):
        layer = NeighbourMean(3, 2, with_transpose)
        layer.set_neighbours(neighbours)
        torch.testing.assert_close(layer(x), torch.stack([(x[1] + x[2]) / 2, torch.zeros(4), x[0]]))
        with pytest.raises(IndexError, match="below the item count, 3"):
            layer.set_neighbours(neighbours + 1)
