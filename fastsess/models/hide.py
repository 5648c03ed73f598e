"""HIDE (Li et al., 2022): attention over a hypergraph of each session, for each factor (intent) of the embeddings."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.nn.backbone import Backbone, Cooccurrence
from fastsess.nn.linear import Linear, make_weights_positive
from fastsess.ops.segments import segment_softmax, segment_sum
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting

WINDOW, SUCCESSORS, INTENT = range(3)  # the types of hyperedges
LOGIT_SCALE = 10


class HIDESettings(Settings):
    factors: int = setting(5, "The number of factors of an embedding", minimum=1, divides="width")
    max_window: int = setting(
        6, "The longest window of clicks that forms a hyperedge", fast=3, minimum=2, maximum=32, search=(2, 3, 6)
    )
    intent_weight: float = setting(1e-4, "The weight of the factor classifier's loss", mutable=True, search=10)

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return super().get_backbone_arguments(item_count) | {"positions": self.max_clicks}


class Hypergraph(NamedTuple):
    """A list of I incidences, some of them masked so that its length does not depend on tensor values."""

    edges: Tensor  # [I]
    nodes: Tensor  # [I]
    mask: Tensor  # [I, K, 1] whether the node belongs to the hyperedge, for each factor
    edge_types: Tensor  # [hyperedges]


def select_intent_nodes(cosines: Tensor, batch: Batch) -> Tensor:
    """[N, K]: whether a node is among the ⌊0.4 n⌋ + 1 of its session's n nodes with the highest `cosines` [N, K]."""
    order = cosines.argsort(dim=0, descending=True, stable=True)
    order = order.gather(0, batch.node_session[order].argsort(dim=0, stable=True))
    limits = batch.node_offsets[:-1] + 2 * batch.node_offsets.diff() // 5
    is_selected = torch.arange(len(order), device=order.device) <= limits[batch.node_session]
    return torch.zeros_like(order, dtype=torch.bool).scatter_(0, order, is_selected[:, None].expand_as(order))


def build_hypergraph(batch: Batch, intent_mask: Tensor, max_window: int) -> Hypergraph:
    """Windows of 2 to `max_window` clicks, each node with its successors, and each session's `intent_mask` [N, K]."""
    (node_count, factor_count), click_count, device = intent_mask.shape, len(batch.click_node), intent_mask.device
    parts: list[tuple[Tensor, ...]] = []

    def add_edges(edge_type: int, count: int, edges: Tensor, nodes: Tensor, mask: Tensor) -> None:
        first_edge, types = sum(len(part[-1]) for part in parts), edges.new_full((count,), edge_type)
        parts.append((edges + first_edge, nodes, mask[..., None].expand(-1, factor_count, 1), types))

    by_age = batch.click_age.argsort(descending=True, stable=True)  # the starts of the longest windows come first
    for size in range(2, max_window + 1):
        starts = by_age[: int((batch.length_bounds - size + 1).clip(0).sum()), None]
        members = batch.click_node[(starts + torch.arange(size, device=device)).clamp_max(click_count - 1)]
        is_repeat = (members[:, :, None] == members[:, None]).tril(-1).any(2)
        mask = (batch.click_age[starts] >= size - 1) & ~is_repeat
        edges = torch.arange(members.numel(), device=device) // size
        add_edges(WINDOW, len(starts), edges, members.flatten(), mask.view(-1, 1))
    nodes, (rows, neighbours, _) = torch.arange(node_count, device=device), batch.graph.coo()
    is_successor = (rows % 2 == 1) & (neighbours != rows // 2)
    mask = torch.cat([is_successor.new_ones(node_count), is_successor])
    add_edges(SUCCESSORS, node_count, torch.cat([nodes, rows // 2]), torch.cat([nodes, neighbours]), mask[:, None])
    add_edges(INTENT, len(batch), batch.node_session, nodes, intent_mask)
    return Hypergraph(*map(torch.cat, zip(*parts, strict=True)))


class HIDE(Backbone):
    """One layer of hypergraph attention per factor, and a readout by attention with position embeddings.

    Args:
        width: The embedding dimension D.
        positions: The maximum session length.
        factors: The number of factors K, which must divide `width`.
        max_window: The longest window of consecutive clicks that forms a hyperedge.
        intent_weight: The weight of the loss of a classifier that predicts k from a session's mean of factor k.

    Example:
        >>> backbone, batch = HIDE(10), models.Batch.from_lists([[4, 2, 4], [7]])
        >>> backbone.readout(backbone.graph_step(torch.randn(3, 10), batch), batch).shape
        torch.Size([2, 10])
    """

    prototype: Tensor  # [K, F] the mean of the item table at the start of the epoch

    def __init__(
        self, width: int, positions: int = 200, factors: int = 5, max_window: int = 6, intent_weight: float = 1e-4
    ) -> None:
        super().__init__()
        self.max_window, self.intent_weight, factor_width = max_window, intent_weight, width // factors
        self.register_buffer("prototype", torch.zeros(factors, factor_width))
        self.node_attention, self.edge_attention = (
            nn.Parameter(torch.randn(3, factors, factor_width) / width**0.5) for _ in range(2)
        )
        self.position = nn.Parameter(torch.zeros(positions, width))
        self.with_position, self.query = Linear(2 * width, width, bias=False), Linear(2 * width, width, bias=False)
        self.from_click, self.from_query, self.from_product = (Linear(width, width) for _ in range(3))
        self.attention, self.classifier = Linear(3 * width, 1, bias=False), Linear(factor_width, factors)
        make_weights_positive(self.attention)

    def start_epoch(self, embeddings: Tensor, cooccurrence: Cooccurrence) -> None:
        self.prototype.copy_(embeddings.mean(0).view_as(self.prototype))

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        context = x + batch.mean(batch.at_clicks(x)).index_select(0, batch.node_session)
        x, context = x.unflatten(1, self.prototype.shape), context.unflatten(1, self.prototype.shape)
        intent_mask = select_intent_nodes(torch.cosine_similarity(x.detach(), self.prototype, dim=2), batch)
        edges, nodes, mask, edge_types = build_hypergraph(batch, intent_mask, self.max_window)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, segments: Tensor, segment_count: int) -> Tensor:
            logits = leaky_relu((queries.index_select(0, edges) * keys).sum(2, keepdim=True), 0.2)
            # A finite fill value, because a hyperedge may be masked entirely. No node then attends to it.
            weights = segment_softmax(logits.where(mask, torch.finfo(logits.dtype).min), segments, segment_count)
            return segment_sum(weights * values, segments, segment_count)

        members, edge_count = x.index_select(0, nodes), len(edge_types)
        queries = segment_sum(members * mask, edges, edge_count) * self.node_attention.index_select(0, edge_types)
        edge_states = attend(queries, members, members, edges, edge_count)
        queries = edge_states * self.edge_attention.index_select(0, edge_types)
        states = attend(queries, context.index_select(0, nodes), edge_states.index_select(0, edges), nodes, len(x))
        return (states * (1 + (states * self.prototype).sigmoid())).flatten(1)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks = batch.at_clicks(states)
        keys = self.with_position(torch.cat([self.position.index_select(0, batch.click_age), clicks], 1)).tanh()
        queries = self.query(torch.cat([batch.mean(clicks), batch.at_last_click(states)], 1))
        products = self.from_product(batch.spread(queries) * clicks)
        features = torch.cat([self.from_click(keys), batch.spread(self.from_query(queries)), products], 1)
        return LOGIT_SCALE * batch.sum(self.attention(features.sigmoid()) * clicks)

    def compute_state_loss(self, states: Tensor, training_batch: TrainingBatch) -> Tensor:
        batch = training_batch.batch
        means = segment_sum(states, batch.node_session, len(batch)) / batch.node_offsets.diff()[:, None]
        logits = self.classifier(training_batch.drop_padding(means).unflatten(1, self.prototype.shape))  # [B, K, K]
        return -self.intent_weight * logits.log_softmax(2).diagonal(dim1=1, dim2=2).mean()


SPEC = ModelSpec("HIDE", HIDE, HIDESettings, {"paper": {"epochs": 20}})
