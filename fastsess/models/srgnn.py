"""SR-GNN (Wu et al., 2019): a gated step over the session's graph, then attention from the last click."""

from typing import Any

import torch
from torch import Tensor, nn

from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.gated_graph import GatedGraph
from fastsess.nn.linear import Linear
from fastsess.ops.attention_pool import attention_pool
from fastsess.registry import ATTRGAU_RECIPES, ModelSpec
from fastsess.settings import Settings, setting


class SRGNNSettings(Settings):
    positions: bool = setting(False, "Position embeddings in the readout, by distance from the last click", fast=True)

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return {"positions": self.max_clicks if self.positions else 0}


class SRGNN(Backbone):
    """A gated graph layer, and a readout by additive attention from the last click.

    Args:
        width: The embedding dimension D.
        positions: The number of position embeddings in the attention, indexed by distance from the last click.

    Example:
        >>> backbone, batch = models.SRGNN(10), models.Batch.from_lists([[4, 2, 4], [7]])
        >>> backbone.readout(backbone.graph_step(torch.randn(3, 10), batch), batch).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, positions: int = 0) -> None:
        super().__init__()
        self.gated_graph = GatedGraph(width)
        self.from_last, self.from_click = Linear(width, width), Linear(width, width)
        self.q = Linear(width, 1, bias=False)
        self.merge = Linear(2 * width, width)
        self.position = nn.Parameter(torch.zeros(positions, width)) if positions else None

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        return self.gated_graph(x, batch)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks, last = batch.at_clicks(states), batch.at_last_click(states)
        queries = self.from_last(last)
        return self.merge(torch.cat([self.pool(clicks, self.from_click(clicks), queries, batch), last], 1))

    def pool(self, clicks: Tensor, keys: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        """Clicks and their keys [T, D], and queries [B, D] -> [B, D]."""
        layout = batch.click_session, batch.click_age, batch.click_offsets
        return attention_pool(clicks, keys, queries, self.q.weight, self.position, *layout)


SPEC = ModelSpec("SR-GNN", SRGNN, SRGNNSettings, attribute_recipes=ATTRGAU_RECIPES)
