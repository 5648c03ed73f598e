"""NARM (Li et al., 2017): a GRU over the clicks, with attention from its last state."""

import torch
from torch import Tensor

from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.dropout import Dropout
from fastsess.nn.linear import Linear
from fastsess.nn.packing import run_gru
from fastsess.ops.segments import segment_softmax
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting


class NARMSettings(Settings):
    state_width: int = setting(100, "The dimension of the GRU's state", minimum=1, maximum=4096)
    state_dropout: float = setting(
        0.5, "On the attention's output and the last state", fast=0.1, maximum=0.99, mutable=True, search=(0.1, 0.5)
    )


class NARM(Backbone):
    """M [Σ a_t h_t; h_n], where h_t are GRU states and a = softmax(v · σ(A h_t + B h_n)).

    Args:
        width: The embedding dimension D.
        state_width: The dimension of the GRU's state.
        state_dropout: The dropout rate of M's input.

    Example:
        >>> NARM(10).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, state_width: int = 100, state_dropout: float = 0.0) -> None:
        super().__init__()
        self.from_input, self.from_state = Linear(width, 3 * state_width), Linear(state_width, 3 * state_width)
        self.key, self.query = (Linear(state_width, state_width, bias=False) for _ in range(2))
        self.attention = Linear(state_width, 1, bias=False)
        self.dropout, self.output = Dropout(state_dropout), Linear(2 * state_width, width, bias=False)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks = run_gru(self.from_input(states), self.from_state, batch)
        last = clicks.index_select(0, batch.click_offsets[1:] - 1)
        logits = self.attention((self.key(clicks) + batch.spread(self.query(last))).sigmoid())
        attended = batch.sum(segment_softmax(logits, batch.click_session, len(batch)) * clicks)
        return self.output(self.dropout(torch.cat([attended, last], 1)))


_PAPER = {
    "width": 50,
    "max_clicks": 19,
    "dropout": 0.25,
    "initial_weights": "layerwise",
    "batch_size": 512,
    "weight_decay": 0.0,
    "decay_every": 30,
}
SPEC = ModelSpec("NARM", NARM, NARMSettings, {"paper": _PAPER})
