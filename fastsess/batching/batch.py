"""The input of a model: packed prefixes, as tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastsess.batching.host import Indices, SessionGraphs, build_session_graphs, compute_log_gaps
from fastsess.ops.graph import Csr, SparseGraph


def to_device(array: NDArray, device: torch.device) -> Tensor:
    """A host array as a tensor. The copy to a GPU does not wait for the work queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Batch:
    """B packed prefixes with T clicks and N nodes. A node is one distinct item of one prefix.

    No prefix is padded. Tensors have one row per session [B], per click [T] or per node [N], and the methods convert
    among the three. The comments on the fields give their shapes.

    Example:
        >>> batch = Batch.from_lists([[5, 7, 5], [9]])
        >>> batch.node_item, batch.click_node
        (tensor([5, 7, 9]), tensor([0, 1, 0, 2]))
        >>> batch.sum(batch.at_clicks(batch.node_item)), batch.at_last_click(batch.node_item)
        (tensor([17,  9]), tensor([5, 9]))
    """

    click_offsets: Tensor  # [B + 1]
    click_session: Tensor  # [T]
    click_node: Tensor  # [T]
    click_age: Tensor  # [T] clicks that follow it in its prefix
    node_offsets: Tensor  # [B + 1]
    node_session: Tensor  # [N]
    node_item: Tensor  # [N]
    node_count: Tensor  # [N] its number of clicks
    node_age: Tensor  # [N] of its latest click
    last_node: Tensor  # [B]
    edge_rows: Tensor  # [edges] the columns of `directed_graph`
    graph: SparseGraph  # [2N, N]: row 2n averages the predecessors of node n, row 2n + 1 its successors
    gaps: Tensor | None  # [T] log(1 + seconds since the previous click); None without timestamps
    length_bounds: Indices  # [B] on the host: the i-th longest prefix has at most length_bounds[i] clicks
    # Derived from the above; a fixed-shape step computes them ahead, for many batches at once.
    directed_transpose: Csr | None = None  # of `directed_graph`
    repeat_rows: Tensor | None = None  # [N, features] for `RepeatScore`

    @classmethod
    def build(
        cls,
        clicks: Indices,
        starts: Indices,
        ends: Indices,
        times: NDArray[np.float64] | None = None,
        device: torch.device | str = "cpu",
    ) -> "Batch":
        """Build the batch of the prefixes `clicks[starts[b]:ends[b]]`, which must not be empty.

        Args:
            clicks: [C] item indices.
            starts: [B] the index in `clicks` of each prefix's first click.
            ends: [B] the index after its last click.
            times: [C] timestamps in seconds, for `gaps`.
            device: The device of the tensors.
        """
        graphs = build_session_graphs(clicks, starts, ends)
        return cls.from_graphs(
            graphs, None if times is None else compute_log_gaps(times, ends, graphs), torch.device(device)
        )

    @classmethod
    def from_graphs(cls, graphs: SessionGraphs, gaps: NDArray[np.float32] | None, device: torch.device) -> "Batch":
        *layout, offsets, columns, weights = (to_device(array, device) for array in graphs)
        nodes = len(graphs.node_item)
        tensors: dict[str, Any] = dict(zip(graphs._fields, layout, strict=False))
        return cls(
            **tensors,
            graph=SparseGraph(Csr(offsets, columns, weights), (2 * nodes, nodes)),
            gaps=None if gaps is None else to_device(gaps, device),
            length_bounds=np.sort(np.diff(graphs.click_offsets))[::-1],
        )

    @classmethod
    def from_lists(cls, sessions: list[list[int]], device: torch.device | str = "cpu") -> "Batch":
        """Build a batch from lists of item indices, on `device`.

        Raises:
            ValueError: `sessions`, or one of them, is empty.
        """
        if not sessions or not all(sessions):
            raise ValueError("a batch needs at least one session, and a click in each")
        offsets = np.cumsum([0, *map(len, sessions)])
        return cls.build(np.concatenate(sessions, dtype=np.int64), offsets[:-1], offsets[1:], device=device)

    def __len__(self) -> int:
        return self.last_node.shape[0]

    @property
    def lengths(self) -> Tensor:
        """[B] clicks per prefix."""
        return self.click_offsets.diff()

    @property
    def directed_graph(self) -> SparseGraph:
        """[2N, 2N]: like `graph`, where node n sends its row 2n along its edges and its row 2n + 1 against them."""
        (offsets, _, weights), rows = self.graph.matrix, self.graph.shape[0]
        return SparseGraph(Csr(offsets, self.edge_rows, weights), (rows, rows), self.directed_transpose)

    def at_clicks(self, states: Tensor) -> Tensor:
        """Node rows [N, ...] -> click rows [T, ...]."""
        return states.index_select(0, self.click_node)

    def at_last_click(self, states: Tensor) -> Tensor:
        """Node rows [N, ...] -> session rows [B, ...]."""
        return states.index_select(0, self.last_node)

    def spread(self, sessions: Tensor) -> Tensor:
        """Session rows [B, ...] -> click rows [T, ...]."""
        return sessions.index_select(0, self.click_session)

    def sum(self, clicks: Tensor) -> Tensor:
        """Click rows [T, ...] -> session rows [B, ...]."""
        return clicks.new_zeros(len(self), *clicks.shape[1:]).index_add_(0, self.click_session, clicks)

    def mean(self, clicks: Tensor) -> Tensor:
        """Click rows [T, D] -> session rows [B, D]."""
        return self.sum(clicks) / self.lengths.unsqueeze(1)


class TrainingBatch(NamedTuple):
    """A batch with its targets, and the U items whose vectors the step needs.

    In a fixed-shape step the last sessions are padding, with the target IGNORE_INDEX, and `items` holds duplicates.
    Only the first of equal items is referenced, and the others have a log weight of −inf.

    Example:
        >>> batch, items = Batch.from_lists([[0], [1], [0]]), torch.tensor([0, 1])
        >>> padded = TrainingBatch(batch, items, batch.node_item, torch.tensor([1, 0, -100]), padding_count=1)
        >>> padded.drop_padding(torch.zeros(3, 8)).shape
        torch.Size([2, 8])
    """

    batch: Batch
    items: Tensor  # [U] the clicked items; under a sampled softmax also the targets and negatives
    node_row: Tensor  # [N] indices into `items`
    targets: Tensor  # [B] item indices; under a sampled softmax indices into `items`
    log_weights: Tensor | None = None  # [U] −log of the inclusion probability; None for the full softmax
    progress: float | Tensor = 1.0  # the completed fraction of the planned steps
    padding_count: int = 0  # the number of padding sessions

    @property
    def session_count(self) -> int:
        return len(self.batch) - self.padding_count

    def drop_padding(self, sessions: Tensor) -> Tensor:
        """Session rows [B, ...] without the padding, for a loss that relates the sessions of a batch."""
        return sessions[: self.session_count] if self.padding_count else sessions
