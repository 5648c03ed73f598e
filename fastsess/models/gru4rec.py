"""GRU4Rec (Hidasi et al., 2016): the last state of a GRU over the clicks, scored against the input embeddings.

This variant trains on shuffled prefixes with backpropagation through time. The authors' code carries a detached state
through session-parallel batches, and has an output bias and its own optimizer.
"""

from torch import Tensor

from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.dropout import Dropout
from fastsess.nn.linear import Linear
from fastsess.nn.packing import run_gru
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting


class GRU4RecSettings(Settings):
    state_dropout: float = setting(0.1, "On the GRU's last state", maximum=0.99, mutable=True, search=(0.0, 0.1, 0.3))


class GRU4Rec(Backbone):
    """The last state of a GRU over the clicks.

    Args:
        width: The dimension D of embeddings and states.
        state_dropout: The dropout rate of the last state.

    Example:
        >>> GRU4Rec(10).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, state_dropout: float = 0.0) -> None:
        super().__init__()
        self.from_input, self.from_state = Linear(width, 3 * width), Linear(width, 3 * width)
        self.dropout = Dropout(state_dropout)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks = run_gru(self.from_input(states), self.from_state, batch)
        return self.dropout(clicks.index_select(0, batch.click_offsets[1:] - 1))


SPEC = ModelSpec("GRU4Rec", GRU4Rec, GRU4RecSettings, {"paper": {"max_clicks": 50}})
