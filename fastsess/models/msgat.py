"""MSGAT: a gated graph layer and sparse (α-entmax) attention, with each session treated as a batch of one.

The published code adds vectors of the most similar sessions in the batch. In the standard test files an adjacent row
is often the same prefix plus its target, which leaks the label. Here a session is its own only neighbour.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import selu

from fastsess import ops
from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.dropout import Dropout
from fastsess.nn.functional import clip_norm, entmax
from fastsess.nn.gated_graph import GatedGraph
from fastsess.nn.linear import Linear
from fastsess.nn.packing import LengthBuckets
from fastsess.ops.segments import segment_sum
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting

MAX_NORM = 1.5  # of item and position embeddings
LOGIT_SCALE = 20


class MSGATSettings(Settings):
    heads: int = setting(5, "Self-attention heads", minimum=1, divides="width")
    hidden_dropout: float = setting(
        0.2, "On the queries, the feed-forward output and the session vector", fast=0.1, maximum=0.99, mutable=True
    )
    neighbour_dropout: float = setting(0.4, "On the neighbour vector", fast=0.1, maximum=0.99, mutable=True)

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return super().get_backbone_arguments(item_count) | {"positions": self.max_clicks}


class SparseSelfAttention(nn.Module):
    """α-entmax self-attention over a session's clicks and an appended zero row, then a feed-forward network."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, Dropout(dropout)
        self.query, self.alpha = Linear(width, width), Linear(width // heads, 1)
        self.feed_forward = nn.Sequential(Linear(width, width), nn.ReLU(), Linear(width, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, clicks: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From `clicks` [T, W]: the outputs at the clicks [T, W] and at the appended rows [B, W]."""
        offsets = batch.click_offsets + torch.arange(len(batch) + 1, device=clicks.device)
        click_rows, appended_rows = (
            torch.arange(len(clicks), device=clicks.device) + batch.click_session,
            offsets[1:] - 1,
        )
        rows = clicks.new_zeros(len(clicks) + len(batch), clicks.shape[1]).index_copy(0, click_rows, clicks)
        queries, rows = (x.unflatten(1, (self.heads, -1)) for x in (self.dropout(self.query(rows).relu()), rows))
        alpha = 1 + self.alpha(queries.index_select(0, appended_rows)).sigmoid()[..., None]  # [B, heads, 1, 1]
        buckets, outputs = LengthBuckets(offsets, batch.length_bounds + 1, len(rows)), []
        padded = buckets.pad(queries * rows.shape[2] ** -0.5), buckets.pad(rows), buckets.masks, buckets.sessions
        for query, value, mask, sessions in zip(*padded, strict=True):
            query, value = query.transpose(1, 2), value.transpose(1, 2)  # [b, heads, L, W / heads]
            weights = entmax(query @ value.mT, mask[:, None, None], alpha.index_select(0, sessions))
            outputs.append((weights.to(value.dtype) @ value).transpose(1, 2))
        attended = buckets.pack(outputs).flatten(1)
        output = self.norm(attended + self.dropout(self.feed_forward(attended)))
        return output.index_select(0, click_rows), output.index_select(0, appended_rows)


class MSGAT(Backbone):
    """20 (s + ν), where s is the unit session vector and ν adds to s the normalized sum of the session's items.

    Its node states have dimension 2·D, so the graph layer runs in `readout`, after AttrGAU has fused its channels.

    Args:
        width: The embedding dimension D.
        positions: The maximum session length.
        heads: The number of self-attention heads, which must divide `width`.
        hidden_dropout: The dropout rate of the queries, the feed-forward output and the session vector.
        neighbour_dropout: The dropout rate of ν.

    Example:
        >>> MSGAT(10).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        width: int,
        positions: int = 200,
        heads: int = 5,
        hidden_dropout: float = 0.0,
        neighbour_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        state_width = 2 * width
        self.position = nn.Parameter(0.1 * torch.randn(positions, width) / width**0.5)
        self.norm, self.gated_graph = nn.LayerNorm(state_width), GatedGraph(state_width)
        self.self_attention = SparseSelfAttention(state_width, heads, hidden_dropout)
        self.key, self.query = Linear(state_width, state_width, bias=False), Linear(state_width, state_width)
        self.attention, self.alpha = Linear(state_width, 1, bias=False), Linear(state_width, 1)
        self.from_last, self.from_click = Linear(state_width, state_width), Linear(state_width, state_width)
        self.output = Linear(2 * state_width, width)
        self.dropout, self.neighbour_dropout = Dropout(hidden_dropout), Dropout(neighbour_dropout)

    def project_candidates(self, vectors: Tensor) -> Tensor:
        return ops.normalize(vectors)

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        return clip_norm(x, MAX_NORM)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        positions = clip_norm(self.position, MAX_NORM).index_select(0, batch.node_age)
        nodes = self.gated_graph(self.norm(torch.cat([states, positions], 1)), batch)
        clicks = batch.at_clicks(nodes)
        outputs, target = self.self_attention(clicks, batch)
        logits = self.attention((self.key(outputs) + batch.spread(self.query(target))).relu())
        weights = self._normalize_logits(logits[:, 0], 1 + self.alpha(target).sigmoid(), batch)
        values = (batch.spread(self.from_last(batch.at_last_click(nodes))) + self.from_click(clicks)).sigmoid()
        sessions = self.output(torch.cat([batch.sum(weights[:, None] * values), target], 1))
        sessions = ops.normalize(self.dropout(selu(sessions)))
        relation = ops.normalize(selu(segment_sum(states.detach(), batch.node_session, len(batch))))
        return LOGIT_SCALE * (sessions + self.neighbour_dropout(sessions + relation))

    @staticmethod
    def _normalize_logits(logits: Tensor, alpha: Tensor, batch: Batch) -> Tensor:
        """[T]: entmax within each session. One scalar per click is cheap to pad to the longest session."""
        length = int(batch.length_bounds[0])
        indices = batch.click_session * length + batch.click_age
        padded = logits.new_zeros(len(batch) * length).index_copy(0, indices, logits).view(-1, length)
        mask = torch.arange(length, device=logits.device) < batch.lengths[:, None]
        return entmax(padded, mask, alpha).flatten().index_select(0, indices)


SPEC = ModelSpec("MSGAT", MSGAT, MSGATSettings, {"paper": {"max_clicks": 70, "batch_size": 512, "decay_every": 5}})
