"""A one-layer head over a dense input plus the embeddings of several categorical features."""

import torch
from torch import Tensor

from fastsess.ops.runtime.fusion import Fusion


def compute_feature_head(hidden: Tensor, table: Tensor, weight: Tensor, bias: Tensor, rows: Tensor) -> Tensor:
    """[N]: weight · relu(hidden + Σ_f table[rows[:, f]]) + bias, for hidden [N, H], weight [1, H] and rows [N, F].

    Each feature has its own range of the table's rows.
    """
    for feature_rows in rows.T:
        hidden = hidden + table.index_select(0, feature_rows)
    return torch.nn.functional.linear(hidden.relu(), weight, bias).squeeze(1)


feature_head = Fusion(
    compute_feature_head, lambda hidden, table, *_: table.new_empty(len(hidden)), "feature_head", 4, ("cpp", "triton")
)
