"""The item embeddings, with gradients that are sparse in the rows that a step reads."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.nn.item_graph import NeighbourMean
from fastsess.ops.table_rows import RowLookup


class ItemTable(nn.Module):
    """One embedding per item.

    Args:
        item_count: The number of items.
        width: The embedding dimension D.
        neighbours: The number of co-occurring items whose mean embedding is added to each item's.

    Example:
        >>> models.ItemTable(5, 8)(torch.tensor([4, 0])).shape
        torch.Size([2, 8])
    """

    def __init__(self, item_count: int, width: int, neighbours: int = 0) -> None:
        super().__init__()
        # A small initial norm, since a rare item's embedding retains much of its random initialization.
        self.weight = nn.Parameter(0.3 * torch.randn(item_count, width) / width**0.5)
        self.neighbour_mean = NeighbourMean(item_count, neighbours, with_transpose=False) if neighbours else None
        self._lookups: list[RowLookup] | None = None

    @contextlib.contextmanager
    def record_lookups(self) -> Iterator[list[RowLookup]]:
        """Avoid a table-sized gradient: lookups become autograd leaves, whose gradients the caller applies."""
        self._lookups = []
        try:
            yield self._lookups
        finally:
            self._lookups = None

    def forward(self, items: Tensor | None = None, normalize: bool = False) -> Tensor:
        """[len(items), D], or all rows. `normalize` scales each to unit norm."""
        vectors: Tensor = self.weight
        if items is not None and self._lookups is not None:
            neighbours = None if self.neighbour_mean is None else self.neighbour_mean.neighbours
            self._lookups.append(RowLookup.create(self.weight, neighbours, items, normalize))
            return self._lookups[-1].vectors
        if items is not None:
            vectors = vectors.index_select(0, items)
        if self.neighbour_mean is not None:
            # No gradient to the neighbours: validation metrics are equal, and a step updates far fewer rows.
            vectors = vectors + self.neighbour_mean(self.weight.detach(), items)
        return ops.normalize(vectors) if normalize else vectors
