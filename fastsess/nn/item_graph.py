"""Modules that multiply by a constant sparse matrix, which they move to their input's device."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.ops.graph import Csr


class GraphLayer(nn.Module):
    """x -> A x, or the selected `rows` of it."""

    def __init__(self, graph: ops.SparseGraph) -> None:
        super().__init__()
        self.graph = graph

    def get_graph(self, device: torch.device) -> ops.SparseGraph:
        if self.graph.matrix.offsets.device != device:
            self.graph = self.graph.to(device)
        return self.graph

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return ops.propagate(self.get_graph(x.device), x, (0.0, 1.0), rows)


class NeighbourMean(GraphLayer):
    """The mean over each item's k neighbours (EGDLTP-CCL eq. 3). The neighbours are saved with the weights.

    Without `with_transpose` the matrix is built with no sort, in a fraction of the time and memory. That suits an input
    that needs no gradient, since the backward pass is then slower.
    """

    neighbours: Tensor  # [items, k], padded with -1

    def __init__(self, item_count: int, k: int, with_transpose: bool = True) -> None:
        super().__init__(ops.SparseGraph.from_coo([], [], [], (item_count, item_count)))
        self.k, self.with_transpose = k, with_transpose
        self.register_buffer("neighbours", torch.full((item_count, k), -1, dtype=torch.int32))
        self.register_load_state_dict_post_hook(NeighbourMean._rebuild)

    def set_neighbours(self, neighbours: Tensor) -> None:
        self.neighbours.fill_(-1)[:, : neighbours.shape[1]] = neighbours
        self._rebuild()

    def _rebuild(self, *_: Any) -> None:
        is_edge = self.neighbours >= 0
        weights, offsets = self._get_edge_weights(is_edge), nn.functional.pad(is_edge.sum(1).cumsum(0), (1, 0))
        values = (weights / weights.sum(1, keepdim=True)).masked_select(is_edge)
        graph = ops.SparseGraph(Csr(offsets, self.neighbours.masked_select(is_edge).long(), values), self.graph.shape)
        if bool((self.neighbours >= len(self.neighbours)).any()):  # a loaded file may hold any value
            raise IndexError(f"neighbour indices must be below the item count, {len(self.neighbours)}")
        self.graph = ops.SparseGraph.from_coo(*graph.coo(), graph.shape) if self.with_transpose else graph

    def _get_edge_weights(self, is_edge: Tensor) -> Tensor:
        """[items, k], before each row is normalized to sum 1."""
        return is_edge.float()


def multiply_graphs(left: ops.SparseGraph, right: ops.SparseGraph) -> ops.SparseGraph:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns that sparse CSR is in beta
        a, b = (torch.sparse_csr_tensor(*g.matrix, g.shape, check_invariants=False) for g in (left, right))
        product = (a @ b).to_sparse_coo().coalesce()
    rows, cols = product.indices()
    return ops.SparseGraph.from_coo(rows, cols, product.values(), (left.shape[0], right.shape[1]))
