"""SR-GNN and TAGNN match the outputs of their authors' code."""

import numpy as np
import pytest
import torch

import fastsess
from fastsess import models, ops
from tests.helpers import SHARED

PUBLISHED_KEYS = {
    "gated_graph.incoming.weight": "W_in",
    "gated_graph.incoming.bias": "b_in",
    "gated_graph.outgoing.weight": "W_out",
    "gated_graph.outgoing.bias": "b_out",
    **{f"gated_graph.gru.{part}": f"gru_{part}" for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")},
    "from_last.weight": "W1",
    "from_last.bias": "b1",
    "from_click.weight": "W2",
    "from_click.bias": "b2",
    "merge.weight": "W3",
    "merge.bias": "b3",
}


@pytest.mark.skipif(not (SHARED / "golden").is_dir(), reason="the authors' outputs are not in ../shared/golden")
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("name", "backbone_class"), [("srgnn", models.SRGNN), ("tagnn", models.TAGNN)])
def test_scores_loss_and_gradient_match_published_code(name, backbone_class, backend):
    golden = {key: torch.from_numpy(value) for key, value in np.load(SHARED / "golden" / f"{name}.npz").items()}
    state = {key: golden[published_key] for key, published_key in PUBLISHED_KEYS.items()}
    state |= {"gated_graph.message_bias": torch.cat([golden["c_in"], golden["c_out"]]), "q.weight": golden["q"][None]}
    if name == "tagnn":
        state["to_keys.weight"] = golden["Wt"]
    network = models.NextItemModel(models.Encoder(backbone_class(12), models.ItemTable(30, 12)))
    network.encoder.backbone.load_state_dict(state)
    network.encoder.table.load_state_dict({"weight": golden["E"]})
    offsets = golden["offsets"].numpy()
    batch = models.Batch.build(golden["clicks"].numpy(), offsets[:-1], offsets[1:])

    with fastsess.backend(backend):
        loss = network(models.TrainingBatch(batch, torch.arange(30), batch.node_item, golden["targets"]))
        loss.backward()
        x, _, attention = network.build_query(batch, network.encoder.get_item_vectors())
        scores, items = ops.topk(x, golden["E"], 30, attention=attention)

    torch.testing.assert_close(torch.empty(7, 30).scatter(1, items, scores), golden["scores"])
    torch.testing.assert_close(loss, golden["loss"])
    torch.testing.assert_close(network.encoder.table.weight.grad, golden["grad_E"])
