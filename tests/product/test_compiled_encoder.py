"""The compiled forward pass of the default model equals its PyTorch modules."""

import copy

import numpy as np
import pytest
import torch

import fastsess
from fastsess.batching.batch import Batch
from fastsess.batching.host import build_session_graphs
from fastsess.data.packing import lengths_to_offsets
from fastsess.inference.compiled_encoder import CompiledEncoder
from fastsess.inference.factory import build_network
from fastsess.inference.host_query import to_tensor_query
from fastsess.models import PosPool
from tests.helpers import create_recommender, get_dataset, get_fitted_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the model would be on the GPU")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repeat_score": False, "scale": 0},
        {"positions": False, "width": 7},
        {"attributes": True, "raw_channel": True},
    ],
)
def test_compiled_query_equals_network_query(settings):
    torch.manual_seed(0)
    recommender, generator = create_recommender("pospool", **settings), np.random.default_rng(0)
    item_count = 30 if recommender.attributes is None else len(recommender.attributes.item_ids)
    network = build_network("pospool", recommender.settings, item_count, recommender.attributes).eval()
    lengths = np.repeat([1, 2, 5, 7, 12, 70], 4)  # the longest exceed every feature's table
    clicks = np.concatenate([generator.integers((2, 4, 30, 1)[row % 4], size=size) for row, size in enumerate(lengths)])
    offsets = lengths_to_offsets(lengths)
    graphs = build_session_graphs(clicks, offsets[:-1], offsets[1:])
    with torch.no_grad():
        for weights in network.parameters():
            weights.normal_(0, 0.3)
        vectors = network.encoder.get_item_vectors()
        expected = network.build_query(Batch.from_graphs(graphs, None, torch.device("cpu")), vectors)
    actual = to_tensor_query(CompiledEncoder.from_network(network, vectors).build_query(graphs))
    torch.testing.assert_close(actual.x, expected.x)
    if expected.pairs is None:
        assert not actual.pairs.values.any()
    else:
        torch.testing.assert_close(actual.pairs, expected.pairs)


def test_subclass_of_default_backbone_is_not_compiled():
    model = get_fitted_model("pospool").fitted_model
    network = copy.deepcopy(model.network)
    network.encoder.backbone.__class__ = type("Subclass", (PosPool,), {})
    assert model.compiled_encoder is not None and CompiledEncoder.from_network(network, model.vectors) is None


def test_forced_backend_runs_the_network(monkeypatch):
    model, sessions = get_fitted_model("pospool"), get_dataset()[1].to_lists()[:9]
    compiled = model.recommend(sessions, 5)
    monkeypatch.delattr(CompiledEncoder, "build_query")
    with fastsess.backend("torch"):
        expected = model.recommend(sessions, 5)
    assert compiled.items == expected.items
    np.testing.assert_allclose(compiled.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_default_model_scores_are_bitwise_batch_invariant(exclude_seen):
    model, sessions = get_fitted_model("pospool"), get_dataset()[1].to_lists()[:32]
    together = model.recommend(sessions, exclude_seen=exclude_seen)
    alone = [model.recommend([session], exclude_seen=exclude_seen) for session in sessions]
    assert [(result.items[0], result.scores[0]) for result in alone] == list(
        zip(together.items, together.scores, strict=True)
    )
