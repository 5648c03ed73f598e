"""AttrGAU against its equations, written out densely."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import fastsess
from fastsess import models, ops
from tests.helpers import TINY, get_dataset

SIZES = (9, 2, 5)  # item 8 has no attribute
TRIPLES = torch.tensor([[i, (i + j) % 5 // 3, (i + j) % 5] for i in range(8) for j in range(1 + i % 3)])
SESSIONS = [[0, 1, 0], [8], [3, 4, 3, 3]]


def compute_holistic(convolution, table):
    matrix, layer = ops.attribute_graph(TRIPLES, *SIZES).to_dense().double(), torch.cat([table, convolution.weight])
    return sum(matrix.matrix_power(power) @ layer for power in range(convolution.layers + 1)) / (convolution.layers + 1)


@pytest.mark.parametrize("layers", [1, 2, 3, 4])
def test_convolution_matches_equation_14(layers):
    convolution, table = models.AttributeConvolution(TRIPLES, SIZES, 6, layers).double(), torch.randn(9, 6).double()
    hubs, rows = convolution.compute_hub_layers(table, layers), torch.tensor([8, 2, 2])
    expected = compute_holistic(convolution, table)
    torch.testing.assert_close(convolution.encode_items(table[rows], hubs, rows), expected[rows], atol=1e-6, rtol=0)
    torch.testing.assert_close(sum(hubs) / (layers + 1), expected[9:], atol=1e-6, rtol=0)  # the graph is float32


@pytest.mark.parametrize("all_anchors", [False, True])
@pytest.mark.parametrize("backbone_class", [models.SRGNN, models.GCSAN])
def test_loss_matches_equation_20(backbone_class, all_anchors):
    torch.manual_seed(0)
    backbone, table = backbone_class(6), models.ItemTable(9, 6)
    convolution = models.AttributeConvolution(TRIPLES, SIZES, 6)
    constraints = models.Constraints(0.3, 0.25, 1.0, 0.2, all_anchors)
    network = models.NextItemModel(models.AttrGAU(backbone, table, convolution, constraints, fusion_dropout=0)).double()
    batch, targets = models.Batch.from_lists(SESSIONS), torch.tensor([2, 0, 8])
    items, node_row = batch.node_item.unique(return_inverse=True)
    loss = network(models.TrainingBatch(batch, items, node_row, targets))

    enriched = compute_holistic(convolution, table.weight)
    states = [backbone.graph_step(vectors[batch.node_item], batch) for vectors in (enriched, table.weight)]
    s_h, s_o, s_v = (backbone.readout(channel, batch) for channel in (*states, sum(states)))
    anchors = torch.arange(9) if all_anchors else items
    leaves = TRIPLES[torch.isin(TRIPLES[:, 0], anchors), 2].unique()
    contrast = sum(
        cross_entropy(normalize(holistic[rows]) @ normalize(embeddings).T / 0.2, rows, reduction="sum")
        for holistic, embeddings, rows in (
            (enriched[:9], table.weight, anchors),
            (enriched[11:], convolution.weight[2:], leaves),
        )
    )
    align = (normalize(s_h) - normalize(s_o)).square().sum(1).mean()
    uniform = sum(torch.pdist(normalize(s)).square().mul(-2).exp().mean().log() / 2 for s in (s_h, s_o))
    expected = cross_entropy(s_v @ table.weight.T, targets) + 0.3 * contrast + 0.25 * align + uniform

    parameters = list(network.parameters())
    actual, reference = ([value, *torch.autograd.grad(value, parameters)] for value in (loss, expected))
    torch.testing.assert_close(actual, reference, atol=1e-6, rtol=1e-6)  # the graph is float32


class MeanPool(models.Backbone):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Linear(width, width)

    def graph_step(self, x, batch):
        return x + self.mix(x).tanh()

    def readout(self, states, batch):
        return batch.mean(batch.at_clicks(states)) + batch.at_last_click(states)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_custom_backbone_trains_saves_and_loads(recipe, tmp_path):
    train, test, attributes = get_dataset()
    model = fastsess.Recommender(MeanPool, attributes, recipe, **(TINY | {"epochs": 6, "learning_rate": 0.02})).fit(
        train, progress=False
    )
    assert isinstance(model.fitted_model.network.encoder, models.AttrGAU)
    report = model.report(test)
    assert report.metrics["mrr@20"] > report.baselines["popularity"]["mrr@20"]
    model.save(tmp_path)
    assert fastsess.load(tmp_path, backbone=MeanPool).evaluate(test) == report.metrics
    with pytest.raises(fastsess.InputError, match="backbone="):
        fastsess.load(tmp_path)
