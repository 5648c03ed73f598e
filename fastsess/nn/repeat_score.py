"""A learned logit offset for each item that is already in the session."""

import torch
from torch import Tensor, nn

from fastsess.batching.batch import Batch
from fastsess.nn.linear import Linear
from fastsess.ops.feature_head import feature_head
from fastsess.ops.repeat_rows import ROW_COUNTS, compute_repeat_rows


class RepeatScore(nn.Module):
    def __init__(self, width: int, hidden: int = 32) -> None:
        super().__init__()
        self.from_state = Linear(width, hidden)
        self.tables = nn.ParameterList(torch.randn(rows, hidden) * 0.1 for rows in ROW_COUNTS)
        self.out = Linear(hidden, 1)

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """[N]"""
        rows = compute_repeat_rows(states, vars(batch)) if batch.repeat_rows is None else batch.repeat_rows
        return feature_head(self.from_state(states), torch.cat([*self.tables]), self.out.weight, self.out.bias, rows)
