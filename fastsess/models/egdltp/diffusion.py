"""EGDLTP-CCL's diffusion over all items (eq. 1–8)."""

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.nn.backbone import Cooccurrence
from fastsess.nn.item_graph import NeighbourMean
from fastsess.nn.linear import Linear
from fastsess.ops.linear import linear


def energy(x: Tensor, previous: Tensor, weight: float = 1.0) -> Tensor:
    """Eq. 6: ‖x − previous‖² + ν Σ_ij g(‖x̂_i − x̂_j‖²), with g(z) = 2z − z²/4.

    On unit rows g is 3 − 2c − c² in their cosine c, so the sum over pairs needs only Gram sums.
    """
    unit = ops.normalize(x).double()
    pairs = 3 * len(x) ** 2 - 2 * unit.sum(0).square().sum() - (unit.T @ unit).square().sum()
    return (x - previous).square().sum() + weight * pairs


class DiffusionLayer(nn.Module):
    """x ← (1 − δ) x + δ · (attention(q, k, v) + Ā v) / 2, averaged over the heads."""

    def __init__(self, width: int, heads: int, step: float) -> None:
        super().__init__()
        self.heads, self.step = heads, step
        self.query, self.key = Linear(width, heads * width, bias=False), Linear(width, heads * width, bias=False)
        self.value = Linear(heads * width, width, bias=False)

    def forward(self, x: Tensor, keys: Tensor, neighbor_means: Tensor) -> Tensor:
        """Update the rows `x` [n, D], which attend to the rows `keys` [m, D]. `neighbor_means` [n, D] is Ā x."""
        q, k = self.query(x).unflatten(1, (self.heads, -1)), self.key(keys).unflatten(1, (self.heads, -1))
        # Attention and Ā both commute with the value projection, so it comes last.
        mixed = ops.diffusion_attention(q, k, keys.unsqueeze(1).expand_as(k)).add_(neighbor_means.unsqueeze(1))
        coefficient = self.step / (2 * self.heads)
        return linear(mixed.flatten(1), self.value.weight * coefficient).add_(x, alpha=1 - self.step)


class Diffusion(nn.Module):
    """Diffusion of the item table by linear attention over all items and by a k-nearest-neighbour graph.

    Args:
        item_count: The number of items.
        width: The embedding dimension D.
        layers: The depth.
        heads: The number of attention heads, each of dimension D.
        step: δ of eq. 8.
        item_graph: "euclidean" (eq. 1–3, among the embeddings) or "cooccurrence" (the paper's prose).
        k: The number of neighbours per item.
        key_count: The number of items, sampled uniformly at each call, that estimate the attention. 0 uses all items.

    Example:
        >>> models.Diffusion(5, 8, k=2)(torch.randn(5, 8), rows=torch.tensor([4, 0])).shape
        torch.Size([2, 8])
    """

    def __init__(
        self,
        item_count: int,
        width: int,
        layers: int = 2,
        heads: int = 1,
        step: float = 0.5,
        item_graph: str = "euclidean",
        k: int = 10,
        key_count: int = 0,
    ) -> None:
        super().__init__()
        self.euclidean, self.key_count = item_graph == "euclidean", key_count
        self.graph = NeighbourMean(item_count, k)
        self.layers = nn.ModuleList(DiffusionLayer(width, heads, step) for _ in range(layers))

    def set_neighbours(self, embeddings: Tensor, cooccurrence: Cooccurrence) -> None:
        if len(self.layers):
            k = self.graph.k
            self.graph.set_neighbours(ops.nearest_neighbours(embeddings, k) if self.euclidean else cooccurrence(k))

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        """[len(rows), D] of the diffused table `x` [items, D]."""
        keys = torch.randint(len(x), (self.key_count,), device=x.device) if 0 < self.key_count < len(x) else None
        return self._diffuse(x, len(self.layers), rows, keys)

    def _diffuse(self, table: Tensor, depth: int, rows: Tensor | None, keys: Tensor | None) -> Tensor:
        """The `rows` of the table after `depth` layers that attend to the items `keys`. None selects all items."""
        if depth == 0:
            return _select_rows(table, rows)
        layer, k = self.layers[depth - 1], self.graph.k
        if depth == 1 or rows is None or keys is None or len(rows) * (1 + k) + len(keys) >= len(table):
            x = self._diffuse(table, depth - 1, None, keys)
            return layer(_select_rows(x, rows), _select_rows(x, keys), self.graph(x, rows))
        # The previous layer runs only on the rows that this one reads. Duplicates stay, so that shapes are fixed.
        neighbors = self.graph.neighbours.index_select(0, rows)
        inputs = self._diffuse(table, depth - 1, torch.cat([rows, keys, neighbors.clamp_min(0).flatten()]), keys)
        x, key_rows, neighbor_rows = inputs.split([len(rows), len(keys), neighbors.numel()])
        weights = nn.functional.normalize((neighbors >= 0).to(x.dtype), p=1).unsqueeze(2)
        return layer(x, key_rows, (neighbor_rows.unflatten(0, (-1, k)) * weights).sum(1))

    @torch.no_grad()
    def compute_energies(self, x: Tensor) -> list[float]:
        """Eq. 6, before the first layer and after each layer."""
        values = [energy(x, x)]
        for layer in self.layers:
            previous, x = x, layer(x, x, self.graph(x))
            values.append(energy(x, previous))
        return [float(value) for value in values]


def _select_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
