"""AttrGAU's graph convolution (eq. 6–14), computed only for the item rows that a step reads."""

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.nn.item_graph import GraphLayer, multiply_graphs


class AttributeConvolution(nn.Module):
    """Propagates embeddings over the graph of items, attribute names (parents) and attribute values (leaves).

    `weight` holds the parents' and then the leaves' embeddings; these high-degree nodes are called hubs. Items are
    adjacent to hubs only. With h_l the hubs' rows of Ã^l E, the items' rows are Ã_items,hubs · h_{l−1}, and h_{l+1}
    needs no item rows. The item table is therefore read once, for h_1, at any depth.

    Args:
        triples: [n, 3] indices (item, parent, leaf).
        sizes: The numbers of items, parents and leaves.
        width: The embedding dimension D.
        layers: The depth L.
        leaf_gain: Whether to multiply each leaf by the square root of its degree, which cancels eq. 7's division.

    Raises:
        IndexError: An index in `triples` is out of range.

    Example:
        >>> convolution = models.AttributeConvolution(torch.tensor([[0, 0, 0], [1, 0, 0]]), (5, 1, 1), 8)
        >>> table = torch.randn(5, 8)
        >>> convolution.encode_items(table, convolution.compute_hub_layers(table, 1)).shape
        torch.Size([5, 8])
    """

    gain: Tensor

    def __init__(
        self, triples: Tensor, sizes: tuple[int, int, int], width: int, layers: int = 2, leaf_gain: bool = False
    ) -> None:
        super().__init__()
        item_count, self.parent_count, leaf_count = sizes
        graph = ops.attribute_graph(triples, *sizes)
        items, hubs = slice(item_count), slice(item_count, None)
        self.layers = layers
        self.weight = nn.Parameter(torch.randn(self.parent_count + leaf_count, width) / width**0.5)
        self.to_items = GraphLayer(graph.block(items, hubs))
        self.from_items = GraphLayer(graph.block(hubs, items))
        self.among_hubs = GraphLayer(graph.block(hubs, hubs))
        self.through_items = (
            GraphLayer(multiply_graphs(self.from_items.graph, self.to_items.graph)) if layers > 1 else None
        )
        degree = self.from_items.graph.matrix.offsets.diff().clamp_min(1).unsqueeze(1)
        self.register_buffer("gain", degree.sqrt() if leaf_gain else torch.ones_like(degree), persistent=False)

    def compute_hub_layers(self, item_table: Tensor, depth: int) -> list[Tensor]:
        """h_0 … h_depth, each [hubs, D]."""
        layers = [self.weight * self.gain]
        for level in range(depth):
            if level == 0:
                from_items = self.from_items(item_table)
            else:
                assert self.through_items is not None
                from_items = self.through_items(layers[-2])
            layers.append(from_items + self.among_hubs(layers[-1]))
        return layers

    def encode_items(self, embeddings: Tensor, hub_layers: list[Tensor], items: Tensor | None = None) -> Tensor:
        """Eq. 8: the holistic vectors [len(items), D] of `items`, from their `embeddings`."""
        return (embeddings + self.to_items(self._sum_input_layers(hub_layers), items)) / (self.layers + 1)

    def encode_cold_items(self, triples: Tensor, count: int, hub_layers: list[Tensor]) -> Tensor:
        """Eq. 8 for `count` items outside the graph, which have no embedding and do not affect the hubs."""
        item, parent, leaf = triples.T
        leaf = leaf + self.parent_count
        degree = torch.bincount(item, minlength=count)[item]
        leaf_degree = self.from_items.graph.matrix.offsets.diff().to(leaf.device)[leaf]
        weights = torch.cat([1 / degree, (degree * leaf_degree).rsqrt()])
        graph = ops.SparseGraph.from_coo(item.repeat(2), torch.cat([parent, leaf]), weights, (count, len(self.weight)))
        return GraphLayer(graph)(self._sum_input_layers(hub_layers)) / (self.layers + 1)

    def _sum_input_layers(self, hub_layers: list[Tensor]) -> Tensor:
        return sum(hub_layers[1 : self.layers], hub_layers[0])
