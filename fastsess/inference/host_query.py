"""A `Query` as NumPy arrays, which the compiled loops exchange without a torch call."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastsess import ops
from fastsess.batching.batch import to_device
from fastsess.data.ids import Indices
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.nn.next_item import Query

Floats = NDArray[np.float32]


class HostQuery(NamedTuple):
    """B queries without target attention. Row b adds its `pair_values` to the scores of its `pair_items`."""

    x: Floats  # [B, D]
    pair_offsets: Indices  # [B + 1]
    pair_items: Indices  # distinct within a row
    pair_values: Floats

    @classmethod
    def from_vectors(cls, x: Floats) -> Self:
        return cls(x, np.zeros(len(x) + 1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


def to_host_query(query: Query | HostQuery) -> HostQuery:
    """`query` must be on the CPU, and have no target attention."""
    if isinstance(query, HostQuery):
        return query
    x, pairs = np.ascontiguousarray(query.x.numpy()), query.pairs
    if pairs is None:
        return HostQuery.from_vectors(x)
    return HostQuery(x, pairs.offsets.numpy(), pairs.items.numpy(), np.ascontiguousarray(pairs.values.numpy()))


def to_tensor_query(query: Query | HostQuery) -> Query:
    if isinstance(query, Query):
        return query
    x, *pairs = map(torch.from_numpy, query)
    return Query(x, ops.Pairs(*pairs) if len(query.pair_items) else None, None)


def select_rows(query: Query | HostQuery, rows: Indices) -> Query | HostQuery:
    if isinstance(query, HostQuery):
        host_offsets, host_entries = _select_segments(query.pair_offsets, rows)
        return HostQuery(query.x[rows], host_offsets, query.pair_items[host_entries], query.pair_values[host_entries])
    x, pairs, attention = query

    def select_segments(offsets: Tensor) -> list[Tensor]:
        return [to_device(array, x.device) for array in _select_segments(offsets.cpu().numpy(), rows)]

    if pairs is not None:
        offsets, entries = select_segments(pairs.offsets)
        pairs = ops.Pairs(offsets, pairs.items[entries], pairs.values[entries])
    if attention is not None:
        offsets, entries = select_segments(attention.offsets)
        counts = None if attention.counts is None else attention.counts[entries]
        attention = ops.TargetAttention(attention.keys[entries], attention.values[entries], offsets, counts)
    return Query(x[to_device(rows, x.device)], pairs, attention)


def _select_segments(offsets: Indices, rows: Indices) -> tuple[Indices, Indices]:
    """Return the offsets of the segments `rows`, and the indices of their entries."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    return lengths_to_offsets(lengths), concatenate_ranges(starts, lengths)
