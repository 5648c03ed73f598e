"""Constant sparse matrices, and AttrGAU's graph of items and attributes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator, require_in_range
from fastsess.ops.segments import offsets_to_segment_ids


class Csr(NamedTuple):
    """Row r holds `values[e]` at `columns[e]` for e in `offsets[r]:offsets[r + 1]`."""

    offsets: Tensor
    columns: Tensor
    values: Tensor

    def to(self, device: torch.device | str) -> "Csr":
        return Csr(*(part.to(device, non_blocking=str(device) != "cpu") for part in self))


class SparseGraph(NamedTuple):
    """A constant sparse matrix for `propagate`. Build it with `from_coo`, which validates it once for all calls.

    Args:
        matrix: The entries in CSR format. The constructor does not validate them.
        shape: The numbers of rows and columns.
        transposed: The transpose in CSR format. With it, the backward pass gathers instead of scattering.

    Example:
        >>> graph = ops.SparseGraph.from_coo([0, 1], [1, 0], [2.0, 3.0], (2, 2))
        >>> graph.block(slice(1, 2), slice(None)).to_dense()
        tensor([[3., 0.]])
    """

    matrix: Csr
    shape: tuple[int, int]
    transposed: Csr | None = None

    @classmethod
    def from_coo(cls, rows: Any, cols: Any, values: Any, shape: tuple[int, int]) -> "SparseGraph":
        """The matrix with `values[e]` at `(rows[e], cols[e])`. Repeated entries add up.

        Args:
            rows: [entries] row indices, as a tensor, array or list.
            cols: [entries] column indices.
            values: [entries] constants.
            shape: The numbers of rows and columns.

        Raises:
            IndexError: An index is out of range.
            ValueError: `shape` is not two sizes, or `values` requires a gradient.

        Example:
            >>> ops.SparseGraph.from_coo([0, 0], [1, 1], [1.0, 2.0], (1, 2)).to_dense()
            tensor([[0., 3.]])
        """
        validator = ArgumentValidator("SparseGraph.from_coo")
        if isinstance(values, list | tuple):  # torch.as_tensor would drop the elements' gradients
            values = [validator.check_constant_scalar("values", value) for value in values]
        values = torch.as_tensor(values)
        validator.dtype = values.dtype
        values = validator.check_constants(
            "values", values if values.is_floating_point() else values.float(), "entries"
        )
        rows, cols = (
            validator.check_indices("rows", _as_index_tensor(rows), "entries"),
            validator.check_indices("cols", _as_index_tensor(cols), "entries"),
        )
        if len(shape) != 2 or min(shape) < 0:
            raise ValueError(f"SparseGraph.from_coo: shape must be two sizes, got {shape}")
        n_rows, n_cols = (validator.check_integer("shape", size) for size in shape)
        require_in_range("rows", rows, n_rows)
        require_in_range("cols", cols, n_cols)
        flat_indices, inverse = torch.unique(rows * n_cols + cols, return_inverse=True)
        sums = values.new_zeros(len(flat_indices), dtype=torch.float64).index_add_(0, inverse, values.double())
        rows, cols, values = flat_indices // max(1, n_cols), flat_indices % max(1, n_cols), sums.to(values.dtype)
        column_order = cols.argsort(stable=True)
        return cls(
            Csr(_compute_row_offsets(rows, n_rows), cols, values),
            (n_rows, n_cols),
            Csr(_compute_row_offsets(cols, n_cols), rows[column_order], values[column_order]),
        )

    def coo(self) -> tuple[Tensor, Tensor, Tensor]:
        return (
            offsets_to_segment_ids(self.matrix.offsets, len(self.matrix.columns)),
            self.matrix.columns,
            self.matrix.values,
        )

    def to_dense(self) -> Tensor:
        rows, cols, values = self.coo()
        return values.new_zeros(self.shape).index_put_((rows, cols), values, accumulate=True)

    def block(self, rows: slice, cols: slice) -> "SparseGraph":
        """The submatrix `self.to_dense()[rows, cols]`. The slices may have any step, also a negative one."""
        row, col, values = self.coo()
        row_map, n_rows = _map_slice("rows", rows, self.shape[0], values.device)
        col_map, n_cols = _map_slice("cols", cols, self.shape[1], values.device)
        row, col = row_map[row], col_map[col]
        is_selected = (row >= 0) & (col >= 0)
        return self.from_coo(row[is_selected], col[is_selected], values[is_selected], (n_rows, n_cols))

    def to(self, device: torch.device | str) -> "SparseGraph":
        return SparseGraph(self.matrix.to(device), self.shape, self.transposed and self.transposed.to(device))


def attribute_graph(triples: Any, n_items: int, n_parents: int, n_leaves: int) -> SparseGraph:
    """AttrGAU's normalized adjacency matrix (eq. 9–11). An item or leaf in no triple has a zero row.

    Args:
        triples: [n, 3] indices (item, parent, leaf), as a tensor, array or list. Repeats count once.
        n_items: The number of items.
        n_parents: The number of parents, such as "color".
        n_leaves: The number of leaves, such as "red".

    Returns:
        A square graph whose nodes are the items, then the parents, then the leaves.

    Raises:
        IndexError: An index is out of range.

    Example:
        >>> ops.attribute_graph([(0, 0, 0), (1, 0, 1)], n_items=2, n_parents=1, n_leaves=2).shape
        (5, 5)
    """
    validator = ArgumentValidator("attribute_graph")
    validator.sizes["columns"] = 3
    triples = _as_index_tensor(triples)
    triples = validator.check_indices("triples", triples if triples.numel() else triples.reshape(0, 3), "n columns")
    sizes = {"item": n_items, "parent": n_parents, "leaf": n_leaves}
    for column, (name, size) in enumerate(sizes.items()):
        require_in_range(f"the {name} column of triples", triples[:, column], size)
    # Sorting scalar keys is much faster than unique(dim=0).
    edges, edge = torch.unique(triples[:, 1] * n_leaves + triples[:, 2], return_inverse=True)
    keys = torch.unique(triples[:, 0] * len(edges) + edge)
    item, edge = keys // max(1, len(edges)), edges[keys % max(1, len(edges))]
    parent, leaf = n_items + edge // max(1, n_leaves), n_items + n_parents + edge % max(1, n_leaves)

    node_count = n_items + n_parents + n_leaves
    degree = torch.bincount(torch.cat([item, leaf]), minlength=node_count).double()
    symmetric = (degree[item] * degree[leaf]).rsqrt()
    parent_nodes = torch.arange(n_items, n_items + n_parents, device=triples.device)
    blocks = [
        (item, leaf, symmetric),
        (leaf, item, symmetric),
        (item, parent, 1 / degree[item]),
        (leaf, parent, 1 / degree[leaf]),
        (parent_nodes, parent_nodes, degree.new_ones(n_parents)),
    ]
    rows, cols, values = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    return SparseGraph.from_coo(rows, cols, values.float(), (node_count, node_count))


def _map_slice(name: str, selection: slice, size: int, device: torch.device) -> tuple[Tensor, int]:
    """Each of `size` indices' position in the slice, or -1 if it is not selected; and the length of the slice."""
    if not isinstance(selection, slice):
        raise TypeError(f"SparseGraph.block: {name} must be a slice, got {type(selection).__name__}")
    selected = range(size)[selection]
    positions = torch.arange(len(selected), device=device)
    mapping = positions.new_full((size,), -1)
    mapping[selected.start + selected.step * positions] = positions
    return mapping, len(selected)


def _as_index_tensor(values: Any) -> Tensor:
    tensor = torch.as_tensor(values)
    return tensor if tensor.numel() else tensor.long()  # an empty list is inferred as float


def _compute_row_offsets(rows: Tensor, n_rows: int) -> Tensor:
    return torch.nn.functional.pad(torch.bincount(rows, minlength=n_rows).cumsum(0), (1, 0))
