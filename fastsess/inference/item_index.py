"""Exact top-k search in a matrix of item vectors."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastsess import ops
from fastsess.batching.batch import to_device
from fastsess.data.ids import Indices
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.prefixes import Prefixes
from fastsess.inference.attention_bounds import find_candidates
from fastsess.inference.host_query import Floats, HostQuery, select_rows, to_host_query, to_tensor_query
from fastsess.inference.quantized_search import MAX_WIDTH, ROWS_PER_SCAN, Mask, QuantizedVectors
from fastsess.nn.next_item import Query
from fastsess.ops.runtime import backends

MIN_ITEMS_PER_RESULT = 1024  # with fewer, `ops.topk` ranks a large batch faster than the quantized search
MAX_GATHER_FRACTION = 1 / 16  # of the items; above it, masking is faster than gathering
# With fewer items, scoring all of them with target attention is faster than bounding their scores.
MIN_ATTENTION_ITEMS, MIN_ATTENTION_ITEMS_PER_RESULT = 16_384, 256
GROUP_ITEMS_PER_RESULT = 64  # keeps the candidates of a group of rows below MAX_GATHER_FRACTION


class ItemIndex:
    """The quantized search and `ops.topk` give the same result, so the choice between them affects only the time."""

    def __init__(self, vectors: Tensor, item_offset: Tensor) -> None:
        self.vectors, self.item_offset = vectors.detach(), item_offset
        self._supports_quantization = (
            vectors.is_cpu and vectors.dtype == torch.float32 and vectors.shape[1] <= MAX_WIDTH
        )

    @cached_property
    def quantized(self) -> QuantizedVectors:
        return QuantizedVectors(self.vectors.numpy(), self.item_offset.numpy())

    def search(
        self, query: Query | HostQuery, k: int, item_count: int, mask: Mask | None, seen: Prefixes | None = None
    ) -> tuple[Indices, Floats]:
        """Return indices and scores [rows, at most k] among the first `item_count` items, where `mask` is true.

        A row of `query.pairs` lists an item at most once. Each row omits all clicks of its prefix in `seen`. If fewer
        than k items remain, a row may end in entries with the score -inf.
        """
        if self.uses_quantization(query, len(query.x), k, item_count):
            return self.quantized.search(to_host_query(query), k, item_count, mask, seen)
        query = to_tensor_query(query)
        with backends.allow_backend_fallback(), torch.inference_mode():
            if self._uses_attention_bounds(query, k, item_count, mask):
                return self._search_with_attention_bounds(query, k, item_count, mask, seen)
            return self._search_with_topk(query, k, item_count, mask, seen)

    def uses_quantization(self, query: Query | HostQuery, row_count: int, k: int, item_count: int) -> bool:
        """Whether the quantized search supports `query`, and is the faster one for `row_count` rows."""
        return (
            self._supports_quantization
            and (isinstance(query, HostQuery) or (query.attention is None and query.x.dtype == torch.float32))
            and (row_count <= ROWS_PER_SCAN or item_count >= MIN_ITEMS_PER_RESULT * k)
            and backends.get_requested_backend().startswith("auto")
        )

    def _uses_attention_bounds(self, query: Query, k: int, item_count: int, mask: Mask | None) -> bool:
        if query.attention is None or not self.uses_quantization(query._replace(attention=None), 1, k, item_count):
            return False
        admitted_count, values = item_count if mask is None else int(np.count_nonzero(mask)), query.attention.values
        return (
            admitted_count >= max(MIN_ATTENTION_ITEMS, MIN_ATTENTION_ITEMS_PER_RESULT * k)
            and admitted_count * len(values) >= 2 * MIN_ITEMS_PER_RESULT * k * len(query.x)  # topk's time is per node
            and values.dtype == torch.float32
            and bool(query.attention.offsets.diff().all())
        )

    def _search_with_attention_bounds(
        self, query: Query, k: int, item_count: int, mask: Mask | None, seen: Prefixes | None
    ) -> tuple[Indices, Floats]:
        """Rank the result of `find_candidates`, then all items for the rows whose k-th score is below their cutoff."""
        row_count, group_size = len(query.x), min(ROWS_PER_SCAN, item_count // (GROUP_ITEMS_PER_RESULT * k))
        items, scores = np.full((row_count, k), -1), np.full((row_count, k), -np.inf, np.float32)
        cutoffs = np.empty(row_count, np.float32)

        def rank_rows(rows: Indices, uses_candidates: bool) -> None:
            part = query if len(rows) == row_count else to_tensor_query(select_rows(query, rows))
            part_seen, part_mask = seen and seen.take(rows), mask
            if uses_candidates:
                part_mask, cutoffs[rows] = find_candidates(self.quantized, part, k, item_count, mask, part_seen)
            top_items, top_scores = self._search_with_topk(part, k, item_count, part_mask, part_seen)
            items[rows, : top_items.shape[1]], scores[rows, : top_items.shape[1]] = top_items, top_scores

        for start in range(0, row_count, group_size):  # rows share their candidates, to amortize the calls
            rank_rows(np.arange(start, min(start + group_size, row_count)), uses_candidates=True)
        if len(rows := np.flatnonzero(~(scores[:, -1] > cutoffs))):
            rank_rows(rows, uses_candidates=False)
        return items, scores

    def _search_with_topk(
        self, query: Query, k: int, item_count: int, mask: Mask | None, seen: Prefixes | None
    ) -> tuple[Indices, Floats]:
        (x, pairs, attention), device = query, self.vectors.device
        if seen is not None:
            pairs = _add_seen_pairs(pairs, seen, device)
        vectors, item_offset, subset = self.vectors[:item_count], self.item_offset[:item_count], None
        if mask is not None and np.count_nonzero(mask) <= MAX_GATHER_FRACTION * item_count:
            subset = np.flatnonzero(mask)  # ascending, which preserves the order of ties
        elif mask is not None:
            item_offset = item_offset.masked_fill(to_device(~mask, device), -torch.inf)
        if subset is not None:
            if not len(subset):
                return np.zeros((len(x), 0), np.int64), np.zeros((len(x), 0), np.float32)
            indices = to_device(subset, device)
            vectors, item_offset = vectors.index_select(0, indices), item_offset.index_select(0, indices)
            if pairs is not None:
                positions = torch.searchsorted(indices, pairs.items).clamp_max_(len(subset) - 1)
                pairs = ops.Pairs(pairs.offsets, positions, pairs.values.where(indices[positions] == pairs.items, 0))
        elif pairs is not None and item_count < len(self.item_offset):
            is_inside = pairs.items < item_count
            pairs = ops.Pairs(pairs.offsets, pairs.items * is_inside, pairs.values.where(is_inside, 0))
        scores, items = ops.topk(x, vectors, k, item_offset=item_offset, pairs=pairs, attention=attention)
        host_items = items.cpu().numpy()
        return host_items if subset is None else subset[host_items], scores.float().cpu().numpy()


def _add_seen_pairs(pairs: ops.Pairs | None, prefixes: Prefixes, device: torch.device) -> ops.Pairs:
    """Add -inf to the score of every click of each prefix, including those before its last `max_clicks`."""
    lengths = prefixes.ends - prefixes.starts
    offsets = to_device(lengths_to_offsets(lengths), device)
    items = to_device(prefixes.clicks[concatenate_ranges(prefixes.starts, lengths)], device)
    values = torch.full_like(items, -torch.inf, dtype=torch.float32)
    if pairs is None:
        return ops.Pairs(offsets, items, values)
    entry_rows = [
        torch.repeat_interleave(bounds.diff(), output_size=len(entries))
        for bounds, entries in ((pairs.offsets, pairs.items), (offsets, items))
    ]
    order = torch.cat(entry_rows).argsort(stable=True)
    return ops.Pairs(
        pairs.offsets + offsets, torch.cat([pairs.items, items])[order], torch.cat([pairs.values, values])[order]
    )
