"""Assembles many training batches at once on a device, in tensors of fixed shape and with no host synchronization.

Every tensor here has a leading dimension of K steps. Padding is a few extra sessions whose target is IGNORE_INDEX.
They are valid sessions over the batch's own items, so a model needs no mask: its loss gives them zero weight.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fastsess.data.ids import Indices
from fastsess.ops.cross_entropy import IGNORE_INDEX
from fastsess.ops.sampled_softmax import UNSAMPLED_LOG_WEIGHT

CAPACITY_DEVIATIONS = 6  # standard deviations of a batch's click count that the capacity covers
PADDING_LENGTH = 32  # the longest padding session to plan for; recurrent kernels run as long as the longest session


class Capacity(NamedTuple):
    session_count: int  # S, padding included
    click_count: int  # T, which also bounds the nodes; 2·T bounds the edges
    max_clicks: int

    @classmethod
    def estimate(cls, lengths: Indices, batch_size: int, max_clicks: int) -> "Capacity":
        """For random batches of examples with these lengths."""
        mean, margin = batch_size * float(lengths.mean()), CAPACITY_DEVIATIONS * float(lengths.std()) * batch_size**0.5
        low, high = max(mean - margin, batch_size), min(mean + margin, batch_size * int(lengths.max()))
        # Each padding session holds one click at least, so it absorbs one fewer than its length.
        padding_count = (high - low + 16) / max(1, min(max_clicks, PADDING_LENGTH) - 1)
        session_count = _round_up(batch_size + padding_count)
        click_count = min(_round_up(high + session_count - batch_size), session_count * max_clicks)
        return cls(session_count, click_count, max_clicks)

    def get_length_bounds(self) -> Indices:
        """[S]: the n longest sessions share the clicks that remain when each other session has one."""
        counts = np.arange(1, self.session_count + 1)
        return np.minimum((self.click_count - self.session_count) // counts + 1, self.max_clicks)

    def pad_lengths(self, lengths: Indices) -> tuple[Indices, np.ndarray]:
        """Fills the zeros at the end of each row of `lengths` [K, S] so that it sums to T. Also returns which rows fit.

        A row that does not fit still sums to T, but describes no real batch.
        """
        padding_count = (lengths == 0).sum(1)
        slack = self.click_count - lengths.sum(1)
        fits = (padding_count <= slack) & (slack <= padding_count * self.max_clicks)
        lengths = lengths * fits[:, None]
        is_padding = lengths == 0
        slack = self.click_count - lengths.sum(1, keepdims=True)
        bounds = is_padding.cumsum(1) * slack // is_padding.sum(1, keepdims=True)
        return lengths + np.diff(bounds, axis=1, prepend=0), fits


def assemble_graphs(clicks: Tensor, times: Tensor | None, prefixes: Tensor, click_count: int) -> dict[str, Tensor]:
    """The fields of `Batch`, from starts, lengths and targets in `prefixes` [3, K, S]. Padding comes last."""
    starts, lengths, targets = prefixes
    is_real_session = targets != IGNORE_INDEX
    indices = torch.arange(click_count, device=clicks.device).repeat(len(starts), 1)  # [K, T]
    click_offsets = pad(lengths.cumsum(1), (1, 0))
    click_session = _find_segments(click_offsets, indices)
    is_real = is_real_session.gather(1, click_session)
    click_index = indices - click_offsets.gather(1, click_session)
    positions = (starts.gather(1, click_session) + click_index) * is_real
    click_item, click_age = clicks[positions], lengths.gather(1, click_session) - 1 - click_index

    # A node is the first click of its item in its session. Each padding click is a node.
    keys = click_item.where(is_real, indices) * lengths.shape[1] + click_session
    sorted_keys, order = keys.sort(stable=True)
    first_click = order.gather(1, torch.searchsorted(sorted_keys, keys))
    nodes_before = pad((first_click == indices).cumsum(1), (1, 0))
    # Nodes with no click fill the capacity, shared evenly among the padding sessions.
    padding_before = pad((~is_real_session).cumsum(1), (1, 0))
    shifts = padding_before * (click_count - nodes_before[:, -1:]) // padding_before[:, -1:]
    node_offsets = nodes_before.gather(1, click_offsets) + shifts
    click_node = nodes_before.gather(1, first_click) + shifts.gather(1, click_session)
    real_node_count = node_offsets.gather(1, is_real_session.sum(1, keepdim=True))
    zeros = torch.zeros_like(indices)
    node_item = zeros.scatter(1, click_node, click_item)
    fields = {
        "click_offsets": click_offsets,
        "click_session": click_session,
        "click_node": click_node,
        "click_age": click_age,
        "node_offsets": node_offsets,
        "node_session": _find_segments(node_offsets, indices),
        # Padding cycles through the real nodes' items, so it adds no candidate and its atomic additions spread out.
        "node_item": node_item.gather(1, indices % real_node_count.clamp_min(1)),
        "node_count": zeros.scatter_add(1, click_node, torch.ones_like(zeros)).clamp_min_(1),
        "node_age": zeros.scatter_reduce(1, click_node, click_age, "amin", include_self=False),
        "last_node": click_node.gather(1, click_offsets[:, 1:] - 1),
    }
    if times is not None:
        gaps = (times[positions] - times[positions - 1]).where(is_real & (click_index > 0), 0)
        fields["gaps"] = gaps.clamp_min_(0).log1p_().float()
    return fields | _assemble_edges(click_node, is_real & (click_age > 0), real_node_count)


def _assemble_edges(click_node: Tensor, has_successor: Tensor, real_node_count: Tensor) -> dict[str, Tensor]:
    """The adjacency [2T, T] and its transpose in CSR form, with 2T entries each."""
    node_count = click_node.shape[1]
    row_count, successor = 2 * node_count, click_node.roll(-1, 1)
    indices = torch.arange(row_count + 1, device=click_node.device).repeat(len(click_node), 1)
    no_edge = row_count * node_count  # sorts after every row·T + column
    keys = torch.cat([2 * successor * node_count + click_node, (2 * click_node + 1) * node_count + successor], 1)
    keys = keys.where(has_successor.repeat(1, 2), no_edge).sort().values
    keys = keys.masked_fill(_mark_duplicates(keys), no_edge).sort().values
    # The unused entries become loops on the padding nodes, a few to each row.
    edge_count, first_row = (keys != no_edge).sum(1, keepdim=True), 2 * real_node_count
    loop_rows = first_row + (indices[:, :-1] - edge_count) * (row_count - first_row) // (row_count - edge_count)
    rows = (keys // node_count).where(keys != no_edge, loop_rows)
    nodes = (keys % node_count).where(keys != no_edge, loop_rows // 2)
    offsets = torch.searchsorted(rows, indices)
    weights = 1 / offsets.diff().gather(1, rows).float()
    edge_rows = 2 * nodes + rows % 2
    by_column, order = edge_rows.sort(stable=True)
    transposed_offsets = torch.searchsorted(by_column, indices)
    return {
        "edge_offsets": offsets,
        "edge_nodes": nodes,
        "edge_rows": edge_rows,
        "edge_weights": weights,
        "transposed_row_offsets": transposed_offsets,
        "transposed_node_offsets": transposed_offsets[:, ::2],
        "transposed_columns": rows.gather(1, order),
        "transposed_weights": weights.gather(1, order),
    }


def assemble_candidates(
    node_item: Tensor, targets: Tensor, negatives: Tensor | None, log_weights: Tensor | None, session_negatives: bool
) -> dict[str, Tensor]:
    """`TrainingBatch`'s fields. `items` is sorted and keeps its duplicates: only the first of each is used."""
    if negatives is None or log_weights is None:
        items = node_item.sort().values
        return {"items": items, "node_row": torch.searchsorted(items, node_item), "targets": targets}
    is_real = targets != IGNORE_INDEX
    sampled = torch.cat([targets.where(is_real, negatives[:, :1]), negatives], 1)
    items = torch.cat([node_item, sampled], 1).sort().values
    weights = log_weights[items]
    if not session_negatives:
        is_sampled = torch.zeros_like(items).scatter_(1, torch.searchsorted(items, sampled), 1)
        weights.masked_fill_(is_sampled == 0, UNSAMPLED_LOG_WEIGHT)
    return {
        "items": items,
        "node_row": torch.searchsorted(items, node_item),
        "targets": torch.searchsorted(items, targets).where(is_real, IGNORE_INDEX),
        "log_weights": weights.masked_fill_(_mark_duplicates(items), -torch.inf),
    }


def _find_segments(offsets: Tensor, indices: Tensor) -> Tensor:
    return torch.searchsorted(offsets, indices, right=True) - 1


def _mark_duplicates(sorted_values: Tensor) -> Tensor:
    return pad(sorted_values[:, 1:] == sorted_values[:, :-1], (1, 0))


def _round_up(size: float) -> int:
    """To a multiple of 16, on which Triton specializes its kernels."""
    return 16 * math.ceil(size / 16)
