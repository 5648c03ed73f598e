"""Maps a batch to session vectors, through the item table and a backbone."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.data.content import Content
from fastsess.nn.backbone import Backbone, Cooccurrence
from fastsess.nn.dropout import Dropout
from fastsess.nn.item_table import ItemTable


class ItemVectors(NamedTuple):
    """The rows of selected items, or of all items."""

    channels: tuple[Tensor, ...]  # the backbone's inputs
    candidates: Tensor  # scored against the session vectors


class Encoding(NamedTuple):
    sessions: Tensor  # [B, D]
    states: Tensor  # [N, D]
    auxiliary_losses: tuple[Tensor, ...] = ()


class Encoder(nn.Module):
    """An item table and a backbone.

    Args:
        backbone: The session encoder.
        table: The item embeddings.
        dropout: The dropout rate of the node vectors.
        normalize: Whether item vectors have unit norm, as inputs and as candidates.

    Example:
        >>> encoder, batch = models.Encoder(models.SRGNN(8), models.ItemTable(5, 8)), models.Batch.from_lists([[0, 3]])
        >>> encoder.encode(batch, encoder.get_item_vectors(), batch.node_item).sessions.shape
        torch.Size([1, 8])
    """

    def __init__(self, backbone: Backbone, table: ItemTable, dropout: float = 0.0, normalize: bool = False) -> None:
        super().__init__()
        self.backbone, self.table, self.normalize = backbone, table, normalize
        self.dropout = Dropout(dropout, backbone.sliding_dropout_masks)
        self._convolved_table: Tensor | None = None

    @contextlib.contextmanager
    def cache_convolution(self) -> Iterator[None]:
        """Within this context, all lookups share one call of `Backbone.convolve_items`."""
        if self._overrides("convolve_items"):
            self._convolved_table = self._look_up(None)
        try:
            yield
        finally:
            self._convolved_table = None

    def get_item_vectors(self, items: Tensor | None = None) -> ItemVectors:
        if self._overrides("project") or self._overrides("convolve_items"):
            vectors = self._project_and_normalize(self._look_up(items))
        else:  # the table fuses the lookup with the normalization
            vectors = self.table(items, self.normalize)
        return ItemVectors((vectors,), self.project_candidates(vectors))

    def project_candidates(self, vectors: Tensor) -> Tensor:
        """Map a channel's rows [n, D] to candidates."""
        candidates = self.backbone.project_candidates(vectors)
        return ops.normalize(candidates) if self.normalize and candidates is not vectors else candidates

    def get_candidates(self) -> Tensor:
        """[items, D]"""
        return self.get_item_vectors().candidates

    def encode_cold_items(self, triples: Tensor, count: int, content: Content | None = None) -> Tensor:
        """[count, D] input vectors of items without training clicks. Only AttrGAU implements it."""
        raise NotImplementedError

    def encode(self, batch: Batch, vectors: ItemVectors, node_row: Tensor) -> Encoding:
        """`node_row` [N] is the row of each node's item in `vectors`."""
        states = self._graph_step(vectors.channels[0], batch, node_row)
        return Encoding(self.backbone.readout(states, batch), states)

    def forward(self, training_batch: TrainingBatch) -> tuple[Encoding, ItemVectors]:
        """Return the encoding with its auxiliary losses, and the vectors of `training_batch.items`."""
        encoding, vectors = self._forward_training(training_batch)
        losses = (
            *encoding.auxiliary_losses,
            self.backbone.side_loss(encoding.sessions, self.table.weight, training_batch),
            self.backbone.compute_state_loss(encoding.states, training_batch),
        )
        return encoding._replace(auxiliary_losses=tuple(loss for loss in losses if loss is not None)), vectors

    @torch.no_grad()
    def start_epoch(self, cooccurrence: Cooccurrence) -> None:
        if self.table.neighbour_mean is not None:
            self.table.neighbour_mean.set_neighbours(cooccurrence(self.table.neighbour_mean.k))
        self.backbone.start_epoch(self.table.weight, cooccurrence)

    def remap_base_weights(self, base: "Encoder") -> dict[str, Tensor]:
        """For a warm start: those entries of `base.state_dict()` whose rows have other indices in this encoder."""
        return {}

    def _forward_training(self, training_batch: TrainingBatch) -> tuple[Encoding, ItemVectors]:
        vectors = self.get_item_vectors(training_batch.items)
        return self.encode(training_batch.batch, vectors, training_batch.node_row), vectors

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self.backbone), hook) is not getattr(Backbone, hook)

    def _look_up(self, items: Tensor | None) -> Tensor:
        if not self._overrides("convolve_items"):
            return self.table(items)
        table = self.backbone.convolve_items(self.table()) if self._convolved_table is None else self._convolved_table
        return table if items is None else table.index_select(0, items)

    def _project_and_normalize(self, embeddings: Tensor) -> Tensor:
        vectors = self.backbone.project(embeddings)
        return ops.normalize(vectors) if self.normalize else vectors

    def _graph_step(self, channel: Tensor, batch: Batch, node_row: Tensor) -> Tensor:
        return self.backbone.graph_step(self.dropout.gather_rows(channel, node_row), batch)
