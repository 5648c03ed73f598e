"""SASRec (Kang and McAuley, 2018) as RecBole defines it: a causal transformer, trained with cross-entropy."""

from typing import Any

import torch
from torch import Tensor, nn

from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.dropout import Dropout
from fastsess.nn.linear import Linear
from fastsess.nn.packing import LengthBuckets
from fastsess.ops.segments import segment_softmax
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting

NORM_EPSILON = 1e-12
INITIAL_STD = 0.02


class SASRecSettings(Settings):
    blocks: int = setting(2, "Transformer blocks", minimum=1, maximum=64, search=(1, 2, 3))
    heads: int = setting(2, "Attention heads", minimum=1, divides="width")
    hidden_dropout: float = setting(
        0.5, "On the transformer's input and each sublayer's output", fast=0.1, maximum=0.99, mutable=True
    )
    attention_dropout: float = setting(0.5, "On the attention weights", fast=0.1, maximum=0.99, mutable=True)

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return super().get_backbone_arguments(item_count) | {"positions": self.max_clicks}


class TransformerBlock(nn.Module):
    """Causal self-attention and a feed-forward network, each with a residual connection and then LayerNorm."""

    def __init__(self, width: int, heads: int, hidden_dropout: float, attention_dropout: float) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.query, self.key_value, self.output = Linear(width, width), Linear(width, 2 * width), Linear(width, width)
        self.feed_forward = nn.Sequential(Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width))
        self.attention_norm, self.output_norm = (nn.LayerNorm(width, NORM_EPSILON) for _ in range(2))
        self.dropout, self.attention_dropout = Dropout(hidden_dropout), Dropout(attention_dropout)

    def forward(self, clicks: Tensor, buckets: LengthBuckets) -> Tensor:
        """[T, D] -> [T, D]. Padding follows a session's clicks, so the causal mask also excludes it."""
        qkv = torch.cat([self.query(clicks) * self.scale, self.key_value(clicks)], 1)
        outputs = []
        for bucket in buckets.pad(qkv.unflatten(1, (3, self.heads, -1))):
            queries, keys, values = bucket.permute(2, 0, 3, 1, 4).unbind()  # [b, heads, L, D / heads]
            logits = queries @ keys.mT
            logits = logits + logits.new_full(logits.shape[2:], -torch.inf).triu(1)
            outputs.append((self.attention_dropout(logits.softmax(3)) @ values).transpose(1, 2))
        return self._apply_sublayers(clicks, buckets.pack(outputs))

    def encode_last_clicks(self, clicks: Tensor, batch: Batch) -> Tensor:
        """[T, D] -> [B, D]: the rows of `forward` at each session's last click, at a cost linear in its length."""
        last = clicks.index_select(0, batch.click_offsets[1:] - 1)
        queries = batch.spread(self.query(last) * self.scale).unflatten(1, (self.heads, -1))
        keys, values = self.key_value(clicks).unflatten(1, (2, self.heads, -1)).unbind(1)
        weights = segment_softmax((queries * keys).sum(2, keepdim=True), batch.click_session, len(batch))
        return self._apply_sublayers(last, batch.sum(self.attention_dropout(weights) * values))

    def _apply_sublayers(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.output(attended.flatten(1))))
        return self.output_norm(x + self.dropout(self.feed_forward(x)))


class SASRec(Backbone):
    """The output of a causal transformer at the last click.

    Args:
        width: The embedding dimension D. The feed-forward networks have dimension 4·D.
        positions: The maximum session length. Positions count from the oldest click.
        blocks: The number of transformer blocks.
        heads: The number of attention heads, which must divide `width`.
        hidden_dropout: The dropout rate of the input and of each sublayer's output.
        attention_dropout: The dropout rate of the attention weights.

    Example:
        >>> SASRec(10).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        width: int,
        positions: int = 50,
        blocks: int = 2,
        heads: int = 2,
        hidden_dropout: float = 0.0,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.position = nn.Parameter(INITIAL_STD * torch.randn(positions, width))
        self.norm, self.dropout = nn.LayerNorm(width, NORM_EPSILON), Dropout(hidden_dropout)
        self.blocks = nn.ModuleList(
            TransformerBlock(width, heads, hidden_dropout, attention_dropout) for _ in range(blocks)
        )
        for layer in self.modules():
            if isinstance(layer, Linear):
                nn.init.normal_(layer.weight, std=INITIAL_STD)
                nn.init.zeros_(layer.bias)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        positions = batch.spread(batch.lengths - 1) - batch.click_age
        clicks = self.dropout(self.norm(batch.at_clicks(states) + self.position.index_select(0, positions)))
        *blocks, last_block = self.blocks
        assert isinstance(last_block, TransformerBlock)
        buckets = LengthBuckets(batch.click_offsets, batch.length_bounds, len(clicks))
        for block in blocks:
            clicks = block(clicks, buckets)
        return last_block.encode_last_clicks(clicks, batch)


_PAPER = {
    "width": 64,
    "max_clicks": 50,
    "initial_weights": "layerwise",
    "epochs": 300,
    "batch_size": 2048,
    "weight_decay": 0.0,
    "decay_every": 300,
}
SPEC = ModelSpec("SASRec", SASRec, SASRecSettings, {"paper": _PAPER})
