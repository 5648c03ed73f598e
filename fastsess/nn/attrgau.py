"""AttrGAU: item attributes around any backbone (eq. 15–20)."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastsess import ops
from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.data.attributes import Attributes
from fastsess.data.content import Content
from fastsess.nn.attribute_content import ContentProjection
from fastsess.nn.attribute_convolution import AttributeConvolution
from fastsess.nn.backbone import Backbone
from fastsess.nn.dropout import Dropout
from fastsess.nn.encoder import Encoder, Encoding, ItemVectors
from fastsess.nn.item_table import ItemTable
from fastsess.ops.cross_entropy import IGNORE_INDEX
from fastsess.settings import Settings


@dataclass(frozen=True)
class Constraints:
    """AttrGAU's loss weights (eq. 19 and 20). A loss with weight 0 is not computed.

    Args:
        layer_contrast: λ1, the weight of the cross-layer contrast.
        alignment: λ2·γ1.
        uniformity: λ2·γ2.
        temperature: τ of the cross-layer contrast.
        all_anchors: Whether eq. 15 sums over all items and leaves, instead of those in the batch.

    Example:
        >>> models.Constraints(uniformity=0).alignment
        0.25
    """

    layer_contrast: float = 5e-4
    alignment: float = 0.25
    uniformity: float = 1.0
    temperature: float = 0.2
    all_anchors: bool = False


class AttrGAU(Encoder):
    """An encoder that runs one backbone on two channels: raw and attribute-enriched item vectors.

    Args:
        backbone: The session encoder, shared by the channels.
        table: The item embeddings.
        convolution: Computes the enriched vectors.
        constraints: The weights of the auxiliary losses.
        fusion_dropout: The dropout rate of eq. 16.
        raw_channel: Whether to run the raw channel in addition to the enriched one.
        enriched_scores: Whether the candidates are the enriched vectors, instead of the raw ones.
        dropout: The dropout rate of the node vectors.
        normalize: Whether item vectors have unit norm.
        attribute_names: The name of each row of `convolution.weight`, by which a warm start matches rows.
        content: Adds the items' numbers, words and pretrained vectors to the enriched channel.

    Example:
        >>> convolution = models.AttributeConvolution(torch.tensor([[0, 0, 0], [1, 0, 0]]), (5, 1, 1), 8)
        >>> len(models.AttrGAU(models.SRGNN(8), models.ItemTable(5, 8), convolution).get_item_vectors().channels)
        2
    """

    def __init__(
        self,
        backbone: Backbone,
        table: ItemTable,
        convolution: AttributeConvolution,
        constraints: Constraints = Constraints(),
        *,
        fusion_dropout: float = 0.2,
        raw_channel: bool = True,
        enriched_scores: bool = False,
        dropout: float = 0.0,
        normalize: bool = False,
        attribute_names: Sequence[Hashable] = (),
        content: ContentProjection | None = None,
    ) -> None:
        super().__init__(backbone, table, dropout, normalize)
        self.convolution, self.constraints, self.fusion_dropout = convolution, constraints, Dropout(fusion_dropout)
        self.raw_channel, self.enriched_scores = raw_channel, enriched_scores
        self.attribute_names = attribute_names  # of the rows of `convolution.weight`
        self.content = content
        self._max_hubs_per_item = int(convolution.to_items.graph.matrix.offsets.diff().max())

    @classmethod
    def from_settings(
        cls, backbone: Backbone, table: ItemTable, attributes: Attributes, settings: Settings
    ) -> "AttrGAU":
        # Attributes with content alone get one isolated parent and leaf, so that no tensor is empty.
        parents, leaves = attributes.parents or [""], attributes.leaves or [("", "")]
        sizes = (len(table.weight), len(parents), len(leaves))
        triples, layer_count = torch.from_numpy(attributes.triples), settings.attribute_layers
        loss_weights = settings.layer_contrast_weight, settings.alignment_weight, settings.uniformity_weight
        return cls(
            backbone,
            table,
            AttributeConvolution(triples, sizes, settings.width, layer_count, settings.leaf_gain),
            Constraints(*loss_weights, settings.temperature, settings.all_anchors),
            fusion_dropout=settings.fusion_dropout,
            raw_channel=settings.raw_channel,
            enriched_scores=settings.enriched_scores,
            dropout=settings.dropout,
            normalize=settings.scale > 0,
            attribute_names=[*parents, *leaves],
            content=ContentProjection(attributes.content, settings.width) if attributes.content else None,
        )

    def get_item_vectors(self, items: Tensor | None = None) -> ItemVectors:
        hub_layers = self.convolution.compute_hub_layers(self.table.weight, self.convolution.layers - 1)
        return self._encode_channels(items, hub_layers)

    def get_candidates(self) -> Tensor:
        if self.enriched_scores:
            return self.get_item_vectors().candidates
        return self.project_candidates(self._project_and_normalize(self._look_up(None)))

    def encode_cold_items(self, triples: Tensor, count: int, content: Content | None = None) -> Tensor:
        """[count, D] enriched vectors from attributes alone. `triples` indexes these items from 0."""
        hub_layers = self.convolution.compute_hub_layers(self.table.weight, self.convolution.layers - 1)
        vectors = self.convolution.encode_cold_items(triples, count, hub_layers)
        if self.content is not None and content:
            vectors = vectors + self.content.encode_cold_items(content, count) / (self.convolution.layers + 1)
        return self._project_and_normalize(vectors)

    def encode(self, batch: Batch, vectors: ItemVectors, node_row: Tensor) -> Encoding:
        return self._fuse([self._graph_step(channel, batch, node_row) for channel in vectors.channels], batch)

    def remap_base_weights(self, base: Encoder) -> dict[str, Tensor]:
        """Parents, leaves and content features are matched by name; new ones keep their initial embeddings."""
        assert isinstance(base, AttrGAU)
        weights = {
            "convolution.weight": _copy_named_rows(
                base.convolution.weight, base.attribute_names, self.convolution.weight, self.attribute_names
            )
        }
        if base.content is not None and self.content is not None:
            weights["content.weight"] = _copy_named_rows(
                base.content.weight, base.content.row_names, self.content.weight, self.content.row_names
            )
        return weights

    def _forward_training(self, training_batch: TrainingBatch) -> tuple[Encoding, ItemVectors]:
        weights, batch = self.constraints, training_batch.batch
        # Items read hub layers 0 to L − 1; only the contrast of the leaves reads layer L.
        depth = self.convolution.layers if weights.layer_contrast else self.convolution.layers - 1
        hub_layers = self.convolution.compute_hub_layers(self.table.weight, depth)
        vectors = self._encode_channels(training_batch.items, hub_layers)
        states = [self._graph_step(channel, batch, training_batch.node_row) for channel in vectors.channels]
        encoding, losses = self._fuse(states, batch), []
        if weights.layer_contrast:
            losses.append(weights.layer_contrast * self._layer_contrast(training_batch, hub_layers))
        if weights.alignment or weights.uniformity:
            sessions = [self.backbone.readout(s, batch) for s in states] if self.raw_channel else [encoding.sessions]
            sessions = [training_batch.drop_padding(s) for s in sessions]
            if weights.alignment and self.raw_channel:
                losses.append(weights.alignment * ops.alignment(*sessions))  # eq. 17
            if weights.uniformity:
                losses += [weights.uniformity / len(sessions) * ops.uniformity(s) for s in sessions]  # eq. 18
        return encoding._replace(auxiliary_losses=tuple(losses)), vectors

    def _encode_channels(self, items: Tensor | None, hub_layers: list[Tensor]) -> ItemVectors:
        embeddings = self._look_up(items)
        enriched = self._project_and_normalize(self._enrich(embeddings, hub_layers, items))
        if self.enriched_scores and not self.raw_channel:
            return ItemVectors((enriched,), self.project_candidates(enriched))
        raw = self._project_and_normalize(embeddings)
        channels = (enriched, raw) if self.raw_channel else (enriched,)
        return ItemVectors(channels, self.project_candidates(enriched if self.enriched_scores else raw))

    def _enrich(self, embeddings: Tensor, hub_layers: list[Tensor], items: Tensor | None) -> Tensor:
        if self.content is not None:
            embeddings = embeddings + self.content(items)
        return self.convolution.encode_items(embeddings, hub_layers, items)

    def _fuse(self, states: list[Tensor], batch: Batch) -> Encoding:
        fused = self.fusion_dropout(states[0])
        if self.raw_channel:
            fused = fused + self.fusion_dropout(states[1])  # eq. 16
        return Encoding(self.backbone.readout(fused, batch), fused)

    def _layer_contrast(self, training_batch: TrainingBatch, hub_layers: list[Tensor]) -> Tensor:
        """Eq. 15: InfoNCE between each anchor's holistic vector and its embedding, summed over the anchors."""
        first_leaf, device = self.convolution.parent_count, training_batch.items.device
        # Masks select the anchors, so that no shape depends on the batch's values.
        if self.constraints.all_anchors:
            items = positives = torch.arange(len(self.table.weight), device=device)
            leaves = leaf_positives = torch.arange(len(hub_layers[0]) - first_leaf, device=device)
        else:
            items = training_batch.items
            positives = torch.full_like(items, IGNORE_INDEX).scatter_(
                0, training_batch.node_row, training_batch.batch.node_item
            )
            is_clicked = torch.zeros(len(self.table.weight), 1, device=device).index_fill_(
                0, training_batch.batch.node_item, 1
            )
            is_clicked_leaf = self.convolution.from_items(is_clicked)[first_leaf:, 0] > 0
            leaves = is_clicked_leaf.byte().argsort(descending=True, stable=True)[
                : len(items) * self._max_hubs_per_item
            ]
            leaf_positives = leaves.where(is_clicked_leaf[leaves], IGNORE_INDEX)
        embeddings, key_offset = self.table(items), None
        if training_batch.log_weights is None or self.constraints.all_anchors:
            keys = self.table()
        else:  # the sampled softmax's items serve as keys; an offset of −inf removes the duplicates
            keys, key_offset = embeddings, training_batch.log_weights.where(training_batch.log_weights.isneginf(), 0)
            positives = torch.arange(len(items), device=device).where(positives != IGNORE_INDEX, IGNORE_INDEX)
        holistic_items = self._enrich(embeddings, hub_layers, items)
        holistic_leaves = sum(hub_layers[1:], hub_layers[0])[first_leaf:]  # a cosine ignores the 1 / (L + 1)
        item_loss = self._sum_info_nce(holistic_items, keys, positives, key_offset)
        leaf_anchors = holistic_leaves.index_select(0, leaves)
        return item_loss + self._sum_info_nce(leaf_anchors, hub_layers[0][first_leaf:], leaf_positives, None)

    def _sum_info_nce(self, anchors: Tensor, keys: Tensor, positives: Tensor, key_offset: Tensor | None) -> Tensor:
        anchors, keys = ops.normalize(anchors, 1 / self.constraints.temperature), ops.normalize(keys)
        return ops.linear_cross_entropy(anchors, keys, positives, item_offset=key_offset, reduction="sum")


def _copy_named_rows(
    source: Tensor, source_names: Sequence[Hashable], target: Tensor, target_names: Sequence[Hashable]
) -> Tensor:
    """Return a copy of `target` in which each row that `source` also names has the value from `source`."""
    source_rows = {name: row for row, name in enumerate(source_names)}
    rows = torch.tensor([source_rows.get(name, -1) for name in target_names])
    result = target.detach().clone()
    result[rows >= 0] = source.detach()[rows[rows >= 0]].to(result)
    return result
