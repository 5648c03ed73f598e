"""GC-SAN (Xu et al., 2019): self-attention over the states of a session's graph."""

from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.gated_graph import GatedGraph
from fastsess.nn.linear import Linear
from fastsess.registry import ATTRGAU_RECIPES, ModelSpec
from fastsess.settings import Settings, setting


class GCSANSettings(Settings):
    residual: bool = setting(False, "A residual connection around the attention", fast=True)
    blocks: int = setting(1, "Self-attention blocks", minimum=1, maximum=64)
    attention_share: float = setting(0.6, "ω, the weight of the attention's output against the last state", maximum=1)


class AttentionBlock(nn.Module):
    """F = softmax(H Wq (H Wk)ᵀ / √d) H Wv, then ReLU(F W1 + b1) W2 + b2 + F. `residual` adds H to F."""

    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.qkv = Linear(width, 3 * width, bias=False)
        self.feed_forward = nn.Sequential(Linear(width, width), nn.ReLU(), Linear(width, width))

    def forward(self, clicks: Tensor, batch: Batch, last_only: bool) -> Tensor:
        attended = ops.session_attention(self.qkv(clicks).unflatten(1, (3, -1)), batch.click_offsets)
        if self.residual:
            attended = attended + clicks
        if last_only:
            attended = attended.index_select(0, batch.click_offsets[1:] - 1)
        return self.feed_forward(attended) + attended


class GCSAN(Backbone):
    """A gated graph layer, and a readout by self-attention.

    Args:
        width: The embedding dimension D.
        blocks: The number of self-attention blocks.
        attention_share: ω, the weight of the attention's output. The last click's state has weight 1 − ω.
        residual: Whether each block adds its input to the attention's output.

    Example:
        >>> backbone, batch = models.GCSAN(10, blocks=2), models.Batch.from_lists([[4, 2, 4], [7]])
        >>> backbone.readout(backbone.graph_step(torch.randn(3, 10), batch), batch).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, blocks: int = 1, attention_share: float = 0.6, residual: bool = False) -> None:
        super().__init__()
        self.gated_graph = GatedGraph(width)
        self.blocks = nn.ModuleList(AttentionBlock(width, residual) for _ in range(blocks))
        self.attention_share = attention_share

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        return self.gated_graph(x, batch)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        attended = batch.at_clicks(states)
        for block in self.blocks:
            attended = block(attended, batch, last_only=block is self.blocks[-1])
        return self.attention_share * attended + (1 - self.attention_share) * batch.at_last_click(states)


SPEC = ModelSpec("GC-SAN", GCSAN, GCSANSettings, {"paper": {"width": 120}}, attribute_recipes=ATTRGAU_RECIPES)
