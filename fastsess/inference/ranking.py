"""The top k items of each prefix. Recommending, serving and evaluating all use this module, so they agree."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from fastsess.batching.batch import Batch, to_device
from fastsess.batching.host import build_session_graphs, compute_log_gaps
from fastsess.batching.scoring import iter_click_ranges
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.errors import DivergenceError
from fastsess.inference.calibration import CalibrationFeatures, split_query
from fastsess.inference.caps import search_with_caps
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.host_query import Floats, HostQuery, select_rows, to_host_query
from fastsess.inference.item_filter import ItemFilter
from fastsess.inference.item_index import ItemIndex
from fastsess.inference.quantized_search import ROWS_PER_SCAN, Mask
from fastsess.inference.threads import use_single_thread
from fastsess.nn.next_item import Query
from fastsess.ops.runtime import backends
from fastsess.utils.jit import compile_loop

Group = tuple[ItemFilter, Sequence[int]]  # a filter, and the positions in a batch of the rows that it applies to
MAX_SINGLE_THREAD_CLICKS = 128
POPULAR_SEARCH_FACTOR = 64


def iter_queries(
    model: FittedModel, prefixes: Prefixes
) -> Iterator[tuple[Indices, Query | HostQuery, CalibrationFeatures | None]]:
    """Yield the rows, query and calibration features of each batch of the nonempty prefixes."""
    rows, vectors = (prefixes.ends - prefixes.starts).nonzero()[0], model.vectors  # computed once, with all threads
    nonempty = prefixes if len(rows) == len(prefixes) else prefixes.take(rows)
    encoder = model.compiled_encoder if backends.get_requested_backend().startswith("auto") else None
    for part, starts, ends in iter_click_ranges(nonempty, model.settings.max_clicks, model.device):
        graphs, features = build_session_graphs(prefixes.clicks, starts, ends), None
        if encoder is not None:
            host_query = encoder.build_query(graphs)
            if model.settings.calibrate:
                features, values = model.calibrator.compute_pairs(graphs, *split_query(host_query, graphs))
                host_query = HostQuery(features.x, features.offsets, features.items, values)
            yield rows[part], host_query, features
            continue
        gaps = None if prefixes.times is None else compute_log_gaps(prefixes.times, ends, graphs)
        batch = Batch.from_graphs(graphs, gaps, model.device)
        is_small = len(graphs.click_node) <= MAX_SINGLE_THREAD_CLICKS
        threads = use_single_thread() if is_small else contextlib.nullcontext()
        with backends.allow_backend_fallback(), torch.inference_mode(), threads:
            query = model.network.build_query(batch, vectors)
            if model.settings.calibrate:
                features, values = model.calibrator.compute_pairs(graphs, *split_query(query, graphs))
                query = features.replace_pairs(query, values)
        yield rows[part], query, features


def find_top_items(
    model: FittedModel,
    prefixes: Prefixes,
    k: int,
    filters: ItemFilter | Sequence[ItemFilter],
    by_similarity: bool = False,
) -> tuple[Indices, Floats]:
    """Return item indices and scores [prefixes, at most k], under one filter for all prefixes or one for each.

    If fewer items remain, a row ends in -1 and -inf. An empty prefix gets the most clicked items, scored by the log of
    their click frequency. With `by_similarity`, the score is the cosine similarity to the prefix's last item.
    """
    if isinstance(filters, ItemFilter):
        k = min(k, filters.candidate_count if filters.allowed is None else int(filters.allowed.sum()))
    k = min(k, len(model.item_id_map))
    shape = len(prefixes), k
    parts: list[tuple[Indices, Indices, Floats]] = []  # rows, items and scores
    for rows, query in _iter_search_batches(model, prefixes, by_similarity) if k else ():
        groups = _group_by_filter(filters, rows)
        if len(groups) > 1 and query is not None:
            index = model.similarity_index if by_similarity else model.item_index
            if index.uses_quantization(query, len(rows) // len(groups), k, len(model.catalogue)):
                uncapped = [group for group in groups if not group[0].caps]
                for start in range(0, len(uncapped), ROWS_PER_SCAN):  # bounds the memory of the masks
                    parts.append(_search_groups(index, prefixes, rows, query, uncapped[start:][:ROWS_PER_SCAN], k))
                groups = [group for group in groups if group[0].caps]
        for item_filter, positions in groups:
            search = functools.partial(_search, model, prefixes, rows, query, item_filter, by_similarity)
            if item_filter.caps:
                result = search_with_caps(model.attribute_index, search, positions, k, item_filter)
            else:
                result = search(positions, k, item_filter.build_mask())
            parts.append((rows if len(positions) == len(rows) else rows[positions], *result))
    if parts and parts[0][1].shape == shape and isinstance(filters, ItemFilter):  # one search of all rows, in order
        _, items, scores = parts[0]
    else:
        items, scores = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
        for rows, top_items, top_scores in parts:
            items[rows, : top_items.shape[1]], scores[rows, : top_items.shape[1]] = top_items, top_scores
    if not _mark_padding(items, scores):
        raise DivergenceError("a score is NaN, so the model's weights are unusable")
    return items, scores


@compile_loop
def _mark_padding(items: Indices, scores: Floats) -> bool:
    """Set `items` to -1 where the score is -inf. Return false if a score is NaN."""
    for row in range(len(items)):
        for column in range(items.shape[1]):
            if np.isnan(scores[row, column]):
                return False
            if scores[row, column] == -np.inf:
                items[row, column] = -1
    return True


def _iter_search_batches(
    model: FittedModel, prefixes: Prefixes, by_similarity: bool
) -> Iterator[tuple[Indices, Query | HostQuery | None]]:
    """Yield rows with their query, which is None for the empty prefixes."""
    if model.session_index is not None:  # it needs no query
        yield np.arange(len(prefixes)), None
        return
    row_count = 0
    if not by_similarity:
        for rows, query, _ in iter_queries(model, prefixes):
            row_count += len(rows)
            yield rows, query
    elif row_count := len(rows := np.flatnonzero(prefixes.ends > prefixes.starts)):
        last_items = to_device(prefixes.clicks[prefixes.ends[rows] - 1], model.device)
        yield rows, Query(model.similarity_index.vectors[last_items], None, None)
    if row_count < len(prefixes):
        yield np.flatnonzero(prefixes.ends == prefixes.starts), None


def _group_by_filter(filters: ItemFilter | Sequence[ItemFilter], rows: Indices) -> list[Group]:
    """Return each distinct filter of `rows` with its positions in `rows`."""
    if isinstance(filters, ItemFilter):
        return [(filters, range(len(rows)))]
    groups: dict[tuple[int, ...], tuple[ItemFilter, list[int]]] = {}
    for position, row in enumerate(rows.tolist()):
        groups.setdefault(filters[row].key, (filters[row], []))[1].append(position)
    return list(groups.values())


def _search(
    model: FittedModel,
    prefixes: Prefixes,
    rows: Indices,
    query: Query | HostQuery | None,
    item_filter: ItemFilter,
    by_similarity: bool,
    positions: Sequence[int],
    k: int,
    mask: Mask | None,
) -> tuple[Indices, Floats]:
    """A `Search` in the batch `rows` of `prefixes`."""
    if model.session_index is not None:
        prefixes, exclude_seen = prefixes.take(rows[positions]), item_filter.exclude_seen
        depth = k + exclude_seen * int((prefixes.ends - prefixes.starts).max(initial=0))
        fallback = _find_popular_items(model, depth, item_filter.candidate_count, mask)
        return model.session_index.search(prefixes, k, mask, exclude_seen, fallback)
    if query is None:
        items, scores = _find_popular_items(model, k, item_filter.candidate_count, mask)
        return np.tile(items, (len(positions), 1)), np.tile(scores, (len(positions), 1))
    if len(positions) < len(rows):
        query, rows = select_rows(query, np.array(positions)), rows[positions]
    seen = None
    if item_filter.exclude_seen:
        seen = prefixes if len(rows) == len(prefixes) else prefixes.take(rows)
    index = model.similarity_index if by_similarity else model.item_index
    return index.search(query, k, item_filter.candidate_count, mask, seen)


def _search_groups(
    index: ItemIndex, prefixes: Prefixes, rows: Indices, query: Query | HostQuery, groups: Sequence[Group], k: int
) -> tuple[Indices, Indices, Floats]:
    """Search the rows of several filters without caps in one scan. Return these rows, their items and scores."""
    positions = np.array([position for _, group_positions in groups for position in group_positions])
    row_groups = np.arange(len(groups)).repeat([len(group_positions) for _, group_positions in groups])
    seen = prefixes.take(rows[positions])
    excludes_seen = np.array([item_filter.exclude_seen for item_filter, _ in groups])[row_groups]
    seen = replace(seen, ends=np.where(excludes_seen, seen.ends, seen.starts))
    masks = ((item_filter.candidate_count, item_filter.build_mask()) for item_filter, _ in groups)
    query = to_host_query(select_rows(query, positions))
    return rows[positions], *index.quantized.search_with_masks(query, k, masks, row_groups, seen)


def _find_popular_items(model: FittedModel, k: int, candidate_count: int, mask: Mask | None) -> tuple[Indices, Floats]:
    """Cold items come last, and count as half a click."""
    clicks, popular = model.catalogue.clicks, model.catalogue.by_popularity
    if mask is not None:  # the first few usually suffice
        head = popular[: POPULAR_SEARCH_FACTOR * k]
        popular = head[is_admitted] if (is_admitted := mask[head]).sum() >= k else popular[mask[popular]]
    if len(popular) < k and candidate_count > len(clicks):
        cold_items = np.arange(len(clicks), candidate_count)
        popular = np.append(popular, cold_items if mask is None else cold_items[mask[cold_items]])
    popular = popular[:k]
    counts = np.where(popular < len(clicks), clicks.take(popular, mode="clip"), 0.5)
    return popular, np.log(counts / model.click_count).astype(np.float32)
