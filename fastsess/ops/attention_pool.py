"""SR-GNN's readout: each session's clicks, summed under additive attention from its last click."""

import torch
from torch import Tensor

from fastsess.ops.runtime.fusion import Fusion
from fastsess.ops.segments import segment_sum


def get_attention_logits(
    keys: Tensor, queries: Tensor, weight: Tensor, positions: Tensor | None, sessions: Tensor, ages: Tensor
) -> Tensor:
    """[T, 1]: weight · σ(queries[sessions] + keys + positions[ages]). Older clicks share the last position."""
    hidden = queries.index_select(0, sessions) + keys
    if positions is not None:
        hidden = hidden + positions.index_select(0, ages.clamp_max(len(positions) - 1))
    return torch.nn.functional.linear(hidden.sigmoid(), weight)


def compute_attention_pool(
    values: Tensor,
    keys: Tensor,
    queries: Tensor,
    weight: Tensor,
    positions: Tensor | None,
    sessions: Tensor,
    ages: Tensor,
    _offsets: Tensor,
) -> Tensor:
    """[B, D] from values and keys [T, D], queries [B, D] and weight [1, D]. The logits are used with no softmax."""
    logits = get_attention_logits(keys, queries, weight, positions, sessions, ages)
    return segment_sum(logits * values, sessions, len(queries))


attention_pool = Fusion(
    compute_attention_pool, lambda values, _keys, queries, *_: values.new_empty(queries.shape), "attention_pool", 5
)
