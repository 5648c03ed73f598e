"""PosPool, the default model: a sum of the clicks' vectors, weighted by position, then a linear layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.linear import Linear
from fastsess.ops.position_pool import position_pool
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting


class PosPoolSettings(Settings):
    max_automatic_batch_size: ClassVar[int] = 1024

    positions: bool = setting(True, "A weight vector per distance from the last click; false shares one among all")

    @property
    def uses_times(self) -> bool:
        return False

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return {"positions": self.max_clicks if self.positions else 1}

    def estimate_epochs(self, example_count: int, prefix_click_count: int) -> float:
        """A click costs this backbone little, so it affords a fourth epoch on more data."""
        return max(super().estimate_epochs(example_count, prefix_click_count), min(4, 3_000_000 / example_count))


class PosPool(Backbone):
    """W Σ p_age(t) ⊙ x_t + b, where age(t) counts the clicks after click t.

    Args:
        width: The embedding dimension D.
        positions: The number of weight vectors p. Older clicks share the last one.

    Example:
        >>> models.PosPool(10).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    sliding_dropout_masks = True

    def __init__(self, width: int, positions: int = 40) -> None:
        super().__init__()
        # The initial session vector is a recency-weighted sum, which already ranks similar items first.
        self.position = nn.Parameter(torch.arange(1.0, positions + 1).rsqrt().unsqueeze(1).repeat(1, width))
        self.output = Linear(width, width)
        nn.init.eye_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        layout = batch.click_node, batch.click_age, batch.click_session, batch.click_offsets
        return self.output(position_pool(states, self.position, *layout))


# The softmax takes most of a step, in proportion to the width and to the number of shared candidates.
_FAST = {"width": 64, "negatives": 512, "session_negatives": False}
SPEC = ModelSpec("PosPool", PosPool, PosPoolSettings, {"fast": _FAST, "paper": {"initial_weights": "layerwise"}})
