"""Disen-GNN (Li et al., 2022): a gated graph network and attention for each factor of the item embeddings."""

from typing import cast

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.nn.backbone import Backbone
from fastsess.nn.dropout import Dropout
from fastsess.nn.linear import Linear
from fastsess.ops.segments import segment_sum
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting

PROPAGATION_STEPS = 2  # per layer
EPSILON = 1e-8  # under the square roots of distance correlation


class DisenGNNSettings(Settings):
    factors: int = setting(5, "The number of factors of an embedding", minimum=1, divides="width")
    layers: int = setting(2, "Graph layers, each of two gated steps", minimum=1, maximum=64, search=(1, 2))
    layer_dropout: float = setting(0.1, "Between graph layers", maximum=0.99, mutable=True)
    independence_weight: float = setting(
        1 / 3, "The weight of the factors' summed distance correlations", fast=0.0, mutable=True, search=10
    )


def sum_distance_correlations(factors: Tensor, weights: Tensor) -> Tensor:
    """Σ_{k<l} dCor(X^k, X^l) of unit vectors `factors` [K, n, F], whose rows have relative frequencies `weights`."""
    # The diagonal is set to exactly 0, since the square root would amplify its rounding error.
    is_diagonal = torch.eye(len(weights), dtype=torch.bool, device=weights.device)
    distances = ((2 - 2 * factors @ factors.mT).clamp_min(0).masked_fill(is_diagonal, 0) + EPSILON).sqrt()
    means = distances @ weights  # [K, N]
    centered = distances - means[:, :, None] - (means - (means @ weights)[:, None])[:, None]
    centered = (centered * (weights[:, None] * weights).sqrt()).flatten(1)
    covariances = ((centered @ centered.T).clamp_min(0) + EPSILON).sqrt()
    variances = covariances.diagonal()
    return (covariances * (variances[:, None] * variances).rsqrt()).triu(1).sum()


class FactorLayer(nn.Module):
    """Gated steps whose edge weights are the similarities of each factor, then a gated residual connection."""

    def __init__(self, width: int, factors: int) -> None:
        super().__init__()
        self.factor_shape, factor_width = (factors, width // factors), width // factors
        self.projection, self.message = Linear(width, width), Linear(factor_width, 2 * factor_width)
        self.message_bias = nn.Parameter(torch.zeros(2, 1, factor_width))
        self.from_messages = Linear(2 * factor_width, 3 * factor_width)
        self.from_state = Linear(factor_width, 3 * factor_width)
        self.gate_input, self.gate_output = Linear(width, width), Linear(width, width)
        self.gate = Linear(width, 1, bias=False)

    def project(self, x: Tensor) -> Tensor:
        """[n, D] -> [n, K, F] unit vectors."""
        return ops.normalize(self.projection(x).view(-1, self.factor_shape[1])).view(-1, *self.factor_shape)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        rows, neighbours, _ = batch.graph.coo()  # row 2n + direction, for each edge of node n
        nodes, row_count, factors = rows // 2, 2 * len(x), self.project(x)
        for _ in range(PROPAGATION_STEPS):
            similarities = (factors.index_select(0, nodes) * factors.index_select(0, neighbours)).sum(2, keepdim=True)
            totals = segment_sum(similarities.abs(), rows, row_count).clamp_min(1e-12).index_select(0, rows)
            projected = self.message(factors).unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)  # [2N, K, F]
            messages = segment_sum(similarities / totals * projected.index_select(0, batch.edge_rows), rows, row_count)
            messages = (messages.unflatten(0, (-1, 2)) + self.message_bias).transpose(1, 2).flatten(2)  # [N, K, 2F]
            state = factors.flatten(0, 1)
            state = ops.gru_gates(self.from_messages(messages.flatten(0, 1)), self.from_state(state), state)
            factors = state.view_as(factors)
        output = factors.flatten(1)
        gate = self.gate((self.gate_input(x) + self.gate_output(output)).sigmoid())
        return output + gate * (x - output)


class DisenGNN(Backbone):
    """Graph layers and an attention readout per factor, scored against the last layer's factor projections.

    Args:
        width: The embedding dimension D.
        factors: The number of factors K, which must divide `width`.
        layers: The number of graph layers.
        layer_dropout: The dropout rate between layers.
        independence_weight: The weight of the distance correlation loss.

    Example:
        >>> backbone, batch = DisenGNN(10), models.Batch.from_lists([[4, 2, 4], [7]])
        >>> backbone.readout(backbone.graph_step(torch.randn(3, 10), batch), batch).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        width: int,
        factors: int = 5,
        layers: int = 2,
        layer_dropout: float = 0.0,
        independence_weight: float = 1 / 3,
    ) -> None:
        super().__init__()
        self.factor_width, self.independence_weight = width // factors, independence_weight
        self.layers = nn.ModuleList(FactorLayer(width, factors) for _ in range(layers))
        self.dropout = Dropout(layer_dropout)
        self.from_last, self.from_click = (Linear(self.factor_width, self.factor_width) for _ in range(2))
        self.attention = Linear(self.factor_width, 1, bias=False)
        self.merge = Linear(2 * self.factor_width, self.factor_width)

    def project_candidates(self, vectors: Tensor) -> Tensor:
        return cast(FactorLayer, self.layers[-1]).project(vectors).flatten(1)

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(self.dropout(x) if index else x, batch)
        return x

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        factors = states.unflatten(1, (-1, self.factor_width))
        clicks, last = batch.at_clicks(factors), batch.at_last_click(factors)
        weights = self.attention((batch.spread(self.from_last(last)) + self.from_click(clicks)).sigmoid())
        return self.merge(torch.cat([batch.sum(weights * clicks), last], 2)).flatten(1)

    def side_loss(self, sessions: Tensor, embeddings: Tensor, training_batch: TrainingBatch) -> Tensor | None:
        if not self.independence_weight:
            return None
        # Nodes of the same item have the same vector, so each item is one row, weighted by its number of real nodes.
        batch = training_batch.batch
        is_real = (batch.node_session < training_batch.session_count).to(embeddings.dtype)
        counts = embeddings.new_zeros(len(embeddings)).index_add_(0, batch.node_item, is_real)
        counts, items = counts.topk(min(len(counts), len(is_real)))
        with torch.autocast(items.device.type, enabled=False):  # double centering cancels in bfloat16
            factors = cast(FactorLayer, self.layers[0]).project(embeddings.index_select(0, items)).transpose(0, 1)
            return self.independence_weight * sum_distance_correlations(factors, counts / counts.sum())


SPEC = ModelSpec("Disen-GNN", DisenGNN, DisenGNNSettings, {"paper": {"width": 80, "epochs": 7, "learning_rate": 5e-3}})
