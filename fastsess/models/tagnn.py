"""TAGNN (Yu et al., 2020): SR-GNN with a softmax in its readout, and attention from each candidate to the session."""

from torch import Tensor

from fastsess.batching.batch import Batch
from fastsess.models.srgnn import SRGNN, SRGNNSettings
from fastsess.nn.linear import Linear
from fastsess.ops import TargetAttention
from fastsess.ops.attention_pool import get_attention_logits
from fastsess.ops.segments import segment_softmax
from fastsess.registry import ATTRGAU_RECIPES, ModelSpec


class TAGNN(SRGNN):
    """SR-GNN with normalized attention weights and target attention.

    Args:
        width: The embedding dimension D.
        positions: The number of position embeddings in the readout, as in `SRGNN`.

    Example:
        >>> backbone, batch = models.TAGNN(10), models.Batch.from_lists([[4, 2, 4], [7]])
        >>> backbone.readout(backbone.graph_step(torch.randn(3, 10), batch), batch).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, positions: int = 0) -> None:
        super().__init__(width, positions)
        self.to_keys = Linear(width, width, bias=False)

    def pool(self, clicks: Tensor, keys: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        logits = get_attention_logits(keys, queries, self.q.weight, self.position, batch.click_session, batch.click_age)
        return batch.sum(segment_softmax(logits, batch.click_session, len(batch)) * clicks)

    def target_attention(self, states: Tensor, batch: Batch) -> TargetAttention:
        return TargetAttention(self.to_keys(states), states, batch.node_offsets, batch.node_count.float())


SPEC = ModelSpec("TAGNN", TAGNN, SRGNNSettings, attribute_recipes=ATTRGAU_RECIPES)
