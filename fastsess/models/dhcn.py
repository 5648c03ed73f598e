"""DHCN (Xia et al., 2021): a convolution over the hypergraph of all training prefixes, and a line graph contrast."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, softplus

from fastsess import ops
from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.data.packing import concatenate_ranges
from fastsess.data.prefixes import Prefixes
from fastsess.nn.backbone import Backbone
from fastsess.nn.item_graph import NeighbourMean, multiply_graphs
from fastsess.nn.linear import Linear, make_weights_positive
from fastsess.ops.attention_pool import attention_pool
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting

CLUSTER_COUNT, CLUSTERING_ROUNDS = 32, 4
# Reordering costs four passes over the table per step. It saves more if the table exceeds the L2 cache, and the
# products read each row many times.
MIN_REORDERED_BYTES, MIN_REORDERED_READS_PER_ROW = 4 << 20, 32


class DHCNSettings(Settings):
    layers: int = setting(3, "L, the depth of both convolutions", fast=1, minimum=1, maximum=64, search=(1, 2, 3))
    hypergraph_k: int = setting(
        256, "The entries kept in each row of the propagation matrix", fast=16, minimum=1, maximum=4096
    )
    contrast_weight: float = setting(0.01, "β, the weight of the line graph's loss", fast=0.0, mutable=True, search=10)

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return super().get_backbone_arguments(item_count) | {"item_count": item_count, "positions": self.max_clicks}


def _propagate_labels(graph: ops.SparseGraph, hop_count: int) -> Tensor:
    """[nodes] cluster labels. From a seeded start, each node repeatedly takes the dominant label `hop_count` away."""
    generator = torch.Generator().manual_seed(hop_count)
    labels = torch.randint(CLUSTER_COUNT, graph.shape[:1], generator=generator)
    for _ in range(CLUSTERING_ROUNDS):
        scores = ops.propagate(graph, one_hot(labels, CLUSTER_COUNT).float(), [0] * hop_count + [1])
        labels = normalize(scores - scores.mean(0), dim=0).argmax(1)  # standardized, or one label would take over
    return labels


class ReorderedGraph:
    """A square CPU matrix with each cluster's nodes made contiguous, so that a product reads mostly cached rows."""

    def __init__(self, source: ops.SparseGraph) -> None:
        self.source, node_count = source, source.shape[0]
        coarse_labels, fine_labels = (_propagate_labels(source, hop_count) for hop_count in (4, 2))
        old_indices = (coarse_labels * CLUSTER_COUNT + fine_labels).argsort(stable=True)
        new_indices, (rows, columns, values) = old_indices.argsort(), source.coo()
        self.graph = ops.SparseGraph.from_coo(new_indices[rows], new_indices[columns], values, source.shape)
        # As matrices, both permutations are gathers in the backward pass too.
        self.permutation, self.inverse_permutation = (
            ops.SparseGraph.from_coo(torch.arange(node_count), indices, values.new_ones(node_count), source.shape)
            for indices in (old_indices, new_indices)
        )

    def propagate(self, x: Tensor, coefficients: list[float]) -> Tensor:
        """`ops.propagate(source, x, coefficients)`, up to the order of summation."""
        x = ops.propagate(self.graph, ops.propagate(self.permutation, x, (0, 1)), coefficients)
        return ops.propagate(self.inverse_permutation, x, (0, 1))


class Hypergraph(NeighbourMean):
    """P = D⁻¹ H B⁻¹ Hᵀ, limited to the k largest entries per row so that the saved buffers have a fixed shape."""

    weights: Tensor  # [items, k] the entries of H B⁻¹ Hᵀ at `neighbours`

    def __init__(self, item_count: int, k: int) -> None:
        super().__init__(item_count, k)
        self.register_buffer("weights", torch.zeros(item_count, self.k))
        self._reordered: ReorderedGraph | None = None

    def propagate(self, x: Tensor, coefficients: list[float]) -> Tensor:
        """Σ_l coefficients[l] · P^l x. Only training repeats this often enough to amortize a reordering."""
        graph = self.get_graph(x.device)
        reads_per_row = (len(coefficients) - 1) * len(graph.matrix.columns) / len(x)
        is_large = x.numel() * x.element_size() >= MIN_REORDERED_BYTES and reads_per_row >= MIN_REORDERED_READS_PER_ROW
        if not (self.training and x.is_cpu and is_large):
            return ops.propagate(graph, x, coefficients)
        if self._reordered is None or self._reordered.source is not graph:
            self._reordered = ReorderedGraph(graph)
        return self._reordered.propagate(x, coefficients)

    def set_hyperedges(self, items: Tensor, lengths: Tensor) -> None:
        """Hyperedge e is the set of the next `lengths[e]` of `items`. An item in none keeps its row of P."""
        item_count, edge_count = len(self.weights), len(lengths)
        keys = (torch.repeat_interleave(lengths) * item_count + items).unique()
        edges, items = keys // item_count, keys % item_count
        product = multiply_graphs(
            ops.SparseGraph.from_coo(items, edges, torch.ones(len(keys)), (item_count, edge_count)),
            ops.SparseGraph.from_coo(edges, items, 1 / edges.bincount()[edges], (edge_count, item_count)),
        )
        rows, columns, values = product.coo()
        order = values.argsort(descending=True, stable=True)
        order = order[rows[order].argsort(stable=True)]
        ranks = torch.arange(len(rows)) - product.matrix.offsets[rows]
        kept, neighbours, weights = ranks < self.k, self.neighbours.cpu(), self.weights.cpu()
        neighbours[rows[ranks == 0]] = -1
        neighbours[rows[kept], ranks[kept]] = columns[order[kept]].int()
        weights[rows[kept], ranks[kept]] = values[order[kept]].to(weights.dtype)
        self.weights.copy_(weights)
        self.set_neighbours(neighbours.clone())

    def _get_edge_weights(self, is_edge: Tensor) -> Tensor:
        return self.weights * is_edge


class DHCN(Backbone):
    """Item vectors (E + PE + … + P^L E) / (L + 1), and a readout by attention with position embeddings.

    Args:
        width: The embedding dimension D.
        item_count: The number of items.
        positions: The maximum session length.
        layers: L, the depth of the hypergraph and line graph convolutions.
        hypergraph_k: The number of entries kept in each row of P.
        contrast_weight: β, the weight of the contrast between session vectors and their line graph views.

    Example:
        >>> DHCN(10, item_count=8).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        width: int,
        item_count: int,
        positions: int = 200,
        layers: int = 3,
        hypergraph_k: int = 256,
        contrast_weight: float = 0.01,
    ) -> None:
        super().__init__()
        self.layer_count, self.contrast_weight = layers, contrast_weight
        self.hypergraph = Hypergraph(item_count, hypergraph_k)
        self.position, self.with_position = nn.Parameter(torch.zeros(positions, width)), Linear(2 * width, width)
        self.from_click, self.from_mean = Linear(width, width), Linear(width, width, bias=False)
        self.attention = Linear(width, 1, bias=False)
        make_weights_positive(self.attention)

    def set_training_prefixes(self, prefixes: Prefixes) -> None:
        starts = prefixes.get_truncated_starts(len(self.position))
        lengths = prefixes.ends - starts
        items = prefixes.clicks[concatenate_ranges(starts, lengths)]
        self.hypergraph.set_hyperedges(torch.from_numpy(items), torch.from_numpy(lengths))

    def convolve_items(self, embeddings: Tensor) -> Tensor:
        coefficients = [1 / (self.layer_count + 1)] * (self.layer_count + 1)
        return self.hypergraph.propagate(embeddings, coefficients)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks, layout = batch.at_clicks(states), (batch.click_session, batch.click_age, batch.click_offsets)
        hidden = self.with_position(torch.cat([self.position.index_select(0, batch.click_age), clicks], 1)).tanh()
        keys, queries = self.from_click(hidden), self.from_mean(batch.mean(clicks))
        return attention_pool(clicks, keys, queries, self.attention.weight, None, *layout)

    def side_loss(self, sessions: Tensor, embeddings: Tensor, training_batch: TrainingBatch) -> Tensor | None:
        if not self.contrast_weight:
            return None
        views, sessions = (
            self._convolve_line_graph(embeddings.detach(), training_batch),
            training_batch.drop_padding(sessions),
        )
        rows, columns = (torch.rand(size, device=sessions.device).argsort() for size in sessions.shape)
        positive, negative = (
            (x * views).sum(1) for x in (sessions, sessions.index_select(0, rows).index_select(1, columns))
        )
        return self.contrast_weight * (softplus(-positive) + softplus(negative)).sum()

    def _convolve_line_graph(self, embeddings: Tensor, training_batch: TrainingBatch) -> Tensor:
        """[sessions, D]: mean embeddings, propagated over the Jaccard indices of the batch's sessions."""
        batch, item_count = training_batch.batch, len(training_batch.items)
        incidence = embeddings.new_zeros(len(batch) * item_count)
        incidence.index_fill_(0, batch.node_session * item_count + training_batch.node_row, 1)
        incidence = training_batch.drop_padding(incidence.view(-1, item_count))
        intersections, sizes = incidence @ incidence.T, incidence.sum(1)
        jaccard = intersections / (sizes[:, None] + sizes - intersections)
        jaccard = jaccard / jaccard.sum(1, keepdim=True)
        means = views = training_batch.drop_padding(batch.mean(embeddings[batch.at_clicks(batch.node_item)]))
        for _ in range(self.layer_count):
            views = means + jaccard @ views
        return views / (self.layer_count + 1)


_RECIPES: dict[str, dict[str, Any]] = {"paper": {"weight_decay": 0.0, "decay_every": 30}, "fast": {"neighbours": 0}}
SPEC = ModelSpec("DHCN", DHCN, DHCNSettings, _RECIPES)
