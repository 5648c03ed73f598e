"""Gated graph neural network layers over session graphs."""

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch
from fastsess.nn.linear import Linear
from fastsess.ops.linear import linear


class GatedGraph(nn.Module):
    """SR-GNN's step: h = GRUCell([mean_in(W_in x + b_in) + c_in, mean_out(W_out x + b_out) + c_out], x)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.incoming, self.outgoing = Linear(width, width), Linear(width, width)
        self.message_bias = nn.Parameter(torch.zeros(2 * width))
        self.gru = nn.GRUCell(2 * width, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gru = self.gru
        weight = torch.cat([self.incoming.weight, self.outgoing.weight])
        projected = linear(x, weight, torch.cat([self.incoming.bias, self.outgoing.bias]))  # [N, 2·D]
        messages = ops.propagate(batch.directed_graph, projected.view(-1, x.shape[1]), (0.0, 1.0)).view_as(projected)
        from_input = linear(messages, gru.weight_ih, linear(self.message_bias, gru.weight_ih, gru.bias_ih))
        return ops.gru_gates(from_input, linear(x, gru.weight_hh, gru.bias_hh), x)


class FactorGatedGraph(nn.Module):
    """EGDLTP-CCL's step (eq. 10, 11): each factor of a node passes through gates with shared weights."""

    def __init__(self, factor_width: int) -> None:
        super().__init__()
        self.width = factor_width
        self.incoming, self.outgoing = Linear(factor_width, factor_width), Linear(factor_width, factor_width)
        self.from_messages = Linear(2 * factor_width, 3 * factor_width, bias=False)
        self.gates_from_state = Linear(factor_width, 2 * factor_width, bias=False)
        self.new_from_state = Linear(factor_width, factor_width, bias=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        means = ops.propagate(batch.graph, x, (0.0, 1.0)).unflatten(0, (-1, 2))  # [N, 2, D]
        incoming, outgoing = (mean.reshape(-1, self.width) for mean in means.unbind(1))
        return self.update(x.reshape(-1, self.width), incoming, outgoing).view_as(x)

    def update(self, state: Tensor, incoming: Tensor, outgoing: Tensor) -> Tensor:
        """One row [width] for each factor of each node, and the means over its predecessors and successors."""
        messages = self.from_messages(torch.cat([self.incoming(incoming), self.outgoing(outgoing)], 1))
        gates, candidate = messages.split(2 * self.width, 1)
        update, reset = (gates + self.gates_from_state(state)).sigmoid().chunk(2, 1)
        candidate = (candidate + self.new_from_state(reset * state)).tanh()
        return state + update * (candidate - state)
