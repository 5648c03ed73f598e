"""An encoder with its scoring head. Cosine scores, the sampled softmax and the repeat score serve every backbone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.nn.encoder import Encoder, Encoding, ItemVectors
from fastsess.nn.repeat_score import RepeatScore
from fastsess.ops.sampled_softmax import sampled_cross_entropy

CALIBRATION_TERMS = 12


class Query(NamedTuple):
    """The session side of the scores, as `ops.linear_cross_entropy`, `ops.topk` and `ops.rank` take it."""

    x: Tensor
    pairs: ops.Pairs | None
    attention: ops.TargetAttention | None


class NextItemModel(nn.Module):
    """An encoder and the scoring head. Calling it on a `TrainingBatch` returns the scalar training loss.

    Args:
        encoder: An `Encoder` or `AttrGAU`.
        scale: The norm of the session vectors, which gives scaled cosines with unit candidates. 0 leaves them unscaled.
        repeat_score: Whether to add a learned logit offset for each item that is already in the session.

    Example:
        >>> network = models.NextItemModel(models.Encoder(models.SRGNN(8), models.ItemTable(5, 8)))
        >>> batch = models.Batch.from_lists([[0, 3]])
        >>> network(models.TrainingBatch(batch, torch.arange(5), batch.node_item, targets=torch.tensor([1]))).shape
        torch.Size([])
    """

    calibration: Tensor  # the weights of inference.calibration, a buffer so that they are saved
    ranker: Tensor | None  # likewise for inference.ranker; `build_network` creates it

    def __init__(self, encoder: Encoder, scale: float = 0.0, repeat_score: bool = False) -> None:
        super().__init__()
        self.encoder, self.scale = encoder, scale
        self.repeat_score = RepeatScore(encoder.table.weight.shape[1]) if repeat_score else None
        self.register_buffer("calibration", torch.zeros(CALIBRATION_TERMS))
        self.register_buffer("ranker", None)

    def forward(self, training_batch: TrainingBatch) -> Tensor:
        with self.encoder.cache_convolution():
            encoding, vectors = self.encoder(training_batch)
            candidates = self.encoder.get_candidates() if training_batch.log_weights is None else vectors.candidates
        batch, targets = training_batch.batch, training_batch.targets
        if training_batch.log_weights is None:
            x, pairs, attention = self._build_query(encoding, batch, batch.node_item)
            loss = ops.linear_cross_entropy(x, candidates, targets, pairs=pairs, attention=attention)
        else:
            x, pairs, attention = self._build_query(encoding, batch, training_batch.node_row)
            session_items = pairs or ops.Pairs(
                batch.node_offsets, training_batch.node_row, x.new_zeros(len(training_batch.node_row))
            )
            loss = sampled_cross_entropy(
                x,
                candidates,
                targets,
                training_batch.log_weights,
                session_items,
                attention,
                training_batch.session_count,
            )
        return sum(encoding.auxiliary_losses, loss)

    def build_query(self, batch: Batch, item_vectors: ItemVectors) -> Query:
        """The query for `item_vectors.candidates`, where `item_vectors` is `encoder.get_item_vectors()`."""
        return self._build_query(self.encoder.encode(batch, item_vectors, batch.node_item), batch, batch.node_item)

    def _build_query(self, encoding: Encoding, batch: Batch, node_candidate: Tensor) -> Query:
        pairs = None
        if self.repeat_score is not None:
            pairs = ops.Pairs(batch.node_offsets, node_candidate, self.repeat_score(encoding.states, batch))
        x = ops.normalize(encoding.sessions, self.scale) if self.scale else encoding.sessions
        return Query(x, pairs, self.encoder.backbone.target_attention(encoding.states, batch))
