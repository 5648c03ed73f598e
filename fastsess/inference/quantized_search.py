"""Exact top-k inner-product search on a CPU, through an 8-bit copy of the item vectors.

The first pass computes an upper bound on every score from the codes, and keeps the largest of each block of items. The
second pass revisits only the blocks that can reach the top k, and scores in float32 only the items that can. It uses
the arithmetic and the tie order of `ops.topk`.

With x = s(q + d) and v = t(c + e), for integer codes q and c, Cauchy-Schwarz gives

    x·v <= st (q·c + |q||e| + |d||c + e|).

The scales keep |q||c| below 2**15. So q·c is exact in wrapping int16 arithmetic, whatever the partial sums are.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.inference.heaps import sift_down
from fastsess.inference.host_query import Floats, HostQuery
from fastsess.inference.intrinsics import BLOCK_SIZE, bound_block, count_trailing_zeros, multiply_add
from fastsess.utils.jit import compile_inner_loop, compile_loop

Mask = NDArray[np.bool_]
Bits = NDArray[np.uint64]  # [..., blocks], with a bit per item
Tables = tuple[NDArray[np.uint8], Floats, Floats]  # the items' codes, scales and offsets
Queries = tuple[NDArray[np.int32], Floats]  # from `_quantize_queries`
# The item vectors and offsets, one query, the candidates that await their score with their pair values, and the heap.
Scorer = tuple[Floats, Floats, Floats, Indices, Floats, Indices]

MAX_WIDTH = 1024  # the bounds loosen with the square root of the width
ROWS_PER_SCAN = 32
MIN_PRODUCTS_PER_THREAD = 2**26  # about 0.6 ms, which amortizes starting a thread
_MEMORY_COST_ROWS = 6  # reading the codes takes as long as multiplying them by this many queries
_ITEM_CODE_NORM = 176.0  # about the square root of 2**15, which balances the two error terms
_CODE_BIAS = 128  # item codes are stored unsigned
_CACHE_LINE_BYTES = 64
_PREFETCH_BLOCKS = 2
_RESCORE_COUNT = 16  # candidates are collected until there are this many
_ALL_EXCLUDED = np.uint64(2**64 - 1)
_MIN_FLOAT = np.finfo(np.float32).min
_EMPTY_KEY = np.iinfo(np.int64).min


class QuantizedVectors:
    """The codes of `vectors` [V, D], whose scores are `x @ vectors.T + item_offset`."""

    def __init__(self, vectors: Floats, item_offset: Floats) -> None:
        self.vectors = np.ascontiguousarray(vectors)
        # [blocks, pairs of dimensions, items of the block × 2], the operand layout of a pairwise multiply-add.
        shape = -(-len(vectors) // BLOCK_SIZE), -(-vectors.shape[1] // 2), 2 * BLOCK_SIZE
        buffer = np.full(np.prod(shape) + _CACHE_LINE_BYTES, _CODE_BIAS, np.uint8)
        codes = buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][: np.prod(shape)].reshape(shape)
        scales, offsets = np.zeros((2, len(codes) * BLOCK_SIZE), np.float32)
        offsets[: len(vectors)] = item_offset
        self.max_code_error = _quantize_items(self.vectors, codes, scales)
        self.tables = codes, scales, offsets
        self.max_norm, self.max_offset = scales.max(initial=0) * _ITEM_CODE_NORM, np.abs(offsets).max(initial=0)
        self._range_masks: dict[int, Bits] = {}

    def search(
        self, query: HostQuery, k: int, item_count: int, mask: Mask | None, seen: Prefixes | None
    ) -> tuple[Indices, Floats]:
        """`ItemIndex.search`, with exactly k columns. NaN ranks first."""
        return self._search(query, k, self._pack_excluded(item_count, mask), np.zeros(len(query.x), np.int64), seen)

    def search_with_masks(
        self, query: HostQuery, k: int, masks: Iterable[tuple[int, Mask | None]], row_masks: Indices, seen: Prefixes
    ) -> tuple[Indices, Floats]:
        """`search` in one scan, where row b has the item count and mask `masks[row_masks[b]]`."""
        return self._search(query, k, np.concatenate([self._pack_excluded(*mask) for mask in masks]), row_masks, seen)

    def _search(
        self, query: HostQuery, k: int, excluded: Bits, row_masks: Indices, seen: Prefixes | None
    ) -> tuple[Indices, Floats]:
        row_count, block_count = len(query.x), excluded.shape[1]
        # Equal starts and ends are empty ranges.
        seen_ranges = (query.pair_offsets,) * 3 if seen is None else (seen.starts, seen.ends, seen.clicks)
        arrays = self.vectors, self.tables, self.max_code_error, excluded, row_masks, *query, *seen_ranges

        def search_range(rows: tuple[int, int], blocks: tuple[int, int]) -> tuple[Indices, Floats]:
            return _search(*arrays, *rows, *blocks, k)

        thread_count = (row_count + _MEMORY_COST_ROWS) * self.vectors.size // MIN_PRODUCTS_PER_THREAD
        if thread_count <= 1 or (thread_count := min(thread_count, torch.get_num_threads())) == 1:
            return search_range((0, row_count), (0, block_count))
        splits_rows = row_count >= ROWS_PER_SCAN * thread_count  # otherwise each thread reads a part of the codes
        size = row_count if splits_rows else block_count
        ranges = pairwise(size * index // thread_count for index in range(thread_count + 1))
        first, *others = ((part, (0, block_count)) if splits_rows else ((0, row_count), part) for part in ranges)
        with ThreadPoolExecutor(len(others)) as pool:  # per call, so that no thread is alive at a fork
            futures = [pool.submit(search_range, *task) for task in others]
            parts = [search_range(*first), *(future.result() for future in futures)]
        items, scores = (np.concatenate(arrays, 0 if splits_rows else 1) for arrays in zip(*parts, strict=True))
        if splits_rows:
            return items, scores
        top = np.arange(row_count)[:, None], np.fmax(-scores, -np.inf).argsort(1, kind="stable")[:, :k]  # NaN first
        return items[top], scores[top]

    def _pack_excluded(self, item_count: int, mask: Mask | None) -> Bits:
        """[1, blocks]: a bit for each item that is false in `mask`, or not among the first `item_count`."""
        if mask is None:
            if item_count not in self._range_masks:
                self._range_masks[item_count] = self._pack_excluded(item_count, np.ones(item_count, bool))
            return self._range_masks[item_count]
        words, bits = np.zeros((1, len(self.tables[0])), np.uint64), np.packbits(mask, bitorder="little")
        words.view(np.uint8)[0, : len(bits)] = bits
        return ~words


@compile_loop
def _quantize_items(vectors: Floats, codes: NDArray[np.uint8], scales: Floats) -> float:
    """Fill `codes` and `scales`, and return the largest |e|. A vector that is not finite gets the scale NaN."""
    max_squared_error = 0.0
    for item in range(len(vectors)):
        magnitude, squared_norm, squared_error = 0.0, 0.0, 0.0
        for column in range(vectors.shape[1]):
            value = np.float64(vectors[item, column])
            magnitude, squared_norm = max(magnitude, abs(value)), squared_norm + value * value
        if not squared_norm < np.inf:
            scales[item] = np.nan
            continue
        scales[item] = max(np.sqrt(squared_norm) / _ITEM_CODE_NORM, magnitude / 127, 1e-30)
        inverse_scale = 1 / np.float64(scales[item])
        for column in range(vectors.shape[1]):
            value = vectors[item, column] * inverse_scale
            codes[item // BLOCK_SIZE, column // 2, item % BLOCK_SIZE * 2 + column % 2] = np.rint(value) + _CODE_BIAS
            squared_error += (value - np.rint(value)) ** 2
        max_squared_error = max(max_squared_error, squared_error)
    return np.sqrt(max_squared_error)


@compile_loop
def _quantize_queries(x: Floats, max_code_error: float) -> Queries:
    """Return codes [rows, pairs + 1] and terms [rows, 2].

    A column of the codes holds two int8 codes twice, and the last one the initial sum that cancels `_CODE_BIAS`. The
    terms are s and s(|q||e| + |d||c + e|), which is NaN for a query that is not finite.
    """
    width = x.shape[1]
    codes, terms = np.zeros((len(x), (width + 1) // 2 + 1), np.int32), np.empty((len(x), 2), np.float32)
    code_norm = (2**15 - 2) / (_ITEM_CODE_NORM + max_code_error) - np.sqrt(width) / 2  # before rounding
    for row in range(len(x)):
        pair_magnitude, squared_norm = 0.0, 0.0
        for column in range(width):
            value = np.float64(x[row, column])
            pair_magnitude = max(pair_magnitude, abs(value) + abs(x[row, column - 1]) * (column % 2))
            squared_norm += value * value
        terms[row, 0] = terms[row, 1] = np.nan
        if not squared_norm < np.inf:
            continue
        # A pair's codes sum to at most 128 in magnitude, so its product with unsigned bytes fits in int16.
        terms[row, 0] = max(np.sqrt(squared_norm) / code_norm, pair_magnitude / 127, 1e-30)
        inverse_scale, squared_code_norm, squared_error = 1 / np.float64(terms[row, 0]), 0.0, 0.0
        for column in range(width):
            value = x[row, column] * inverse_scale
            code = int(np.rint(value))
            codes[row, column // 2] |= (code & 0xFF) * 0x10001 << column % 2 * 8
            codes[row, -1] -= code * _CODE_BIAS
            squared_code_norm, squared_error = squared_code_norm + code * code, squared_error + (value - code) ** 2
        margin = np.sqrt(squared_code_norm) * max_code_error + np.sqrt(squared_error) * _ITEM_CODE_NORM
        terms[row, 1] = terms[row, 0] * (margin + (width + 16) * 2.0**-8)  # float32 rounding of bound and score
    return codes, terms


@compile_loop
def _search(
    vectors: Floats,
    tables: Tables,
    max_code_error: float,
    excluded: Bits,
    row_masks: Indices,
    x: Floats,
    pair_offsets: Indices,
    pair_items: Indices,
    pair_values: Floats,
    seen_starts: Indices,
    seen_ends: Indices,
    seen_items: Indices,
    first_row: int,
    last_row: int,
    first_block: int,
    last_block: int,
    k: int,
) -> tuple[Indices, Floats]:
    """`QuantizedVectors.search` for the rows [first_row, last_row) in the blocks [first_block, last_block)."""
    row_count = last_row - first_row
    top_items, top_scores = np.empty((row_count, k), np.int64), np.empty((row_count, k), np.float32)
    queries = _quantize_queries(x[first_row:last_row], max_code_error)
    maxima = np.empty((min(ROWS_PER_SCAN, row_count), last_block), np.float32)
    skipped, heap = np.empty(last_block, np.uint64), np.empty(k, np.int64)
    candidates = np.empty(_RESCORE_COUNT + BLOCK_SIZE, np.int64)
    addends = np.empty(len(candidates), np.float32)
    block_heap, bounds = np.empty(k, np.int64), np.empty(BLOCK_SIZE, np.float32)
    for row in range(row_count):
        if row % ROWS_PER_SCAN == 0:
            masks = row_masks[first_row + row :]
            _compute_block_maxima(tables, excluded, masks, queries, row, first_block, maxima[: row_count - row])
        block_maxima, source_row = maxima[row % ROWS_PER_SCAN], first_row + row
        for block in range(last_block):
            skipped[block] = excluded[row_masks[source_row], block]
        for entry in range(seen_starts[source_row], seen_ends[source_row]):
            _mark_item(skipped, seen_items[entry])
        for position in range(k):
            heap[position] = block_heap[position] = _EMPTY_KEY
        scorer = vectors, tables[2], x[source_row], candidates, addends, heap
        entries = slice(pair_offsets[source_row], pair_offsets[source_row + 1])
        _score_pairs(scorer, pair_items[entries], pair_values[entries], block_maxima, first_block, skipped)
        _score_blocks(scorer, tables, queries, row, block_maxima, first_block, skipped, block_heap, bounds)
        for size in range(k - 1, -1, -1):
            top_scores[row, size], top_items[row, size] = _decode_key(heap[0])
            sift_down(heap, size, np.int64(0), heap[size])
    return top_items, top_scores


@compile_inner_loop
def _compute_block_maxima(
    tables: Tables, excluded: Bits, masks: Indices, queries: Queries, first_row: int, first_block: int, maxima: Floats
) -> None:
    """Fill `maxima` [rows, blocks] from `first_block` on. Each pair of rows prefetches a part of a later block."""
    pair_count, step = tables[0].shape[1], -(-2 * BLOCK_SIZE // ((len(maxima) + 1) // 2))
    for block in range(first_block, maxima.shape[1]):
        for row in range(0, len(maxima), 2):
            other = min(row + 1, len(maxima) - 1)
            rows, bits = (
                (first_row + row, first_row + other),
                (excluded[masks[row], block], excluded[masks[other], block]),
            )
            prefetch = pair_count * (_PREFETCH_BLOCKS * 2 * BLOCK_SIZE + row // 2 * step), step
            if bits[0] & bits[1] == _ALL_EXCLUDED:
                maxima[row, block] = maxima[other, block] = -np.inf
            elif other == row:
                (maxima[row, block],) = bound_block(tables, block, bits[:1], queries, rows[:1], prefetch, None)
            else:
                maxima[row, block], maxima[other, block] = bound_block(
                    tables, block, bits, queries, rows, prefetch, None
                )


@compile_inner_loop
def _score_pairs(
    scorer: Scorer, items: Indices, values: Floats, block_maxima: Floats, first_block: int, skipped: Bits
) -> None:
    """Push the pair `items` that are not `skipped` and can reach the top k, and mark all of them."""
    _, _, _, candidates, addends, _ = scorer
    threshold, count = _MIN_FLOAT, np.int64(0)  # the threshold is the k-th best score so far
    for entry in range(len(items)):
        item, value = items[entry], values[entry]
        is_new = item >= first_block * BLOCK_SIZE and _mark_item(skipped, item)
        if is_new and not block_maxima[item // BLOCK_SIZE] + value < threshold:
            candidates[count], addends[count], count = item, value, count + 1
            if count == _RESCORE_COUNT:
                threshold, count = _rescore(scorer, count)
    _rescore(scorer, count)


@compile_inner_loop
def _score_blocks(
    scorer: Scorer,
    tables: Tables,
    queries: Queries,
    row: int,
    block_maxima: Floats,
    first_block: int,
    skipped: Bits,
    block_heap: Indices,
    bounds: Floats,
) -> None:
    """Push every item that is not `skipped` and whose bound reaches the threshold.

    The first round visits only the items above the k-th largest block maximum, which nearly settles the threshold.
    Items are indexed in ascending popularity, so a backward pass raises either value early.
    """
    _, _, _, candidates, addends, heap = scorer
    threshold, count = _get_threshold(heap[0]), np.int64(0)
    minimum = threshold  # the smallest bound that is visited
    for block in range(len(block_maxima) - 1, first_block - 1, -1):
        if block_maxima[np.uint64(block)] > minimum:  # an unsigned index needs no wraparound check
            _push(block_heap, block_maxima[block], block)
            minimum = max(minimum, _get_threshold(block_heap[0]))
    for _round in range(2 if minimum > threshold else 1):
        for block in range(len(block_maxima) - 1, first_block - 1, -1):
            if block_maxima[np.uint64(block)] < minimum:
                continue
            bound_block(tables, block, (skipped[block],), queries, (row,), (0, 0), bounds)
            matches = np.uint64(0)
            for lane in range(np.uint64(BLOCK_SIZE)):
                matches |= np.uint64(bounds[lane] >= minimum) << lane
            skipped[block] |= matches
            while matches:
                candidates[count], addends[count] = block * BLOCK_SIZE + count_trailing_zeros(matches), 0
                matches, count = matches & (matches - np.uint64(1)), count + 1
            if count >= _RESCORE_COUNT:
                threshold, count = _rescore(scorer, count)
                minimum = max(minimum, threshold)
        minimum, count = _rescore(scorer, count)


@compile_inner_loop
def _mark_item(bits: Bits, item: int) -> bool:
    """Set the item's bit. Return false if it was set, or is past the end of `bits`."""
    block, bit = item // BLOCK_SIZE, np.uint64(1) << np.uint64(item % BLOCK_SIZE)
    if block >= len(bits) or bits[block] & bit:
        return False
    bits[block] |= bit
    return True


@compile_inner_loop
def _rescore(scorer: Scorer, count: int) -> tuple[np.float32, np.int64]:
    """Push the exact scores of the first `count` candidates. Return the threshold, and 0 as the new count."""
    vectors, item_offset, query, items, addends, heap = scorer
    for first in range(0, count, 4):  # each sum is sequential, so four are interleaved to hide the latency
        a, b = np.uint64(items[first]), np.uint64(items[min(first + 1, count - 1)])
        c, d = np.uint64(items[min(first + 2, count - 1)]), np.uint64(items[min(first + 3, count - 1)])
        sum_a = sum_b = sum_c = sum_d = np.float32(0)
        for column in range(np.uint64(len(query))):
            sum_a = multiply_add(query[column], vectors[a, column], sum_a)
            sum_b = multiply_add(query[column], vectors[b, column], sum_b)
            sum_c = multiply_add(query[column], vectors[c, column], sum_c)
            sum_d = multiply_add(query[column], vectors[d, column], sum_d)
        for index in range(first, min(first + 4, count)):
            product = (sum_a, sum_b, sum_c, sum_d)[index - first]
            _push(heap, product + item_offset[items[index]] + addends[index], items[index])
    return _get_threshold(heap[0]), np.int64(0)


@compile_inner_loop
def _push(heap: Indices, score: np.float32, item: int) -> None:
    """Keep the largest keys in the min-heap. Keys order by score, then by lower index."""
    bits = np.int64(np.float32(score + np.float32(0)).view(np.int32))  # -0 ties with 0
    order = 2**31 - 1 if np.isnan(score) else bits if bits >= 0 else bits ^ (2**31 - 1)
    key = order << 32 | (2**32 - 1 - item)
    if key > heap[0]:
        sift_down(heap, len(heap), np.int64(0), key)


@compile_inner_loop
def _get_threshold(key: int) -> np.float32:
    """The score of `key`, raised to a finite value, so that an excluded item never reaches it."""
    score = _decode_key(key)[0]
    return np.float32(np.inf) if np.isnan(score) else max(score, _MIN_FLOAT)


@compile_inner_loop
def _decode_key(key: int) -> tuple[np.float32, int]:
    if key == _EMPTY_KEY:
        return np.float32(-np.inf), -1
    order = key >> 32
    return np.int32(order if order >= 0 else order ^ (2**31 - 1)).view(np.float32), ~key & (2**32 - 1)
