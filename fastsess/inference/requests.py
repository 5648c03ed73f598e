"""A validated call of `recommend` or `similar`, and the execution of several as one batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import to_id_array, to_python_id
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.prefixes import Prefixes
from fastsess.inference.explanation import explain_scores
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.item_filter import ItemFilter, build_filters, validate_list
from fastsess.inference.ranking import find_top_items
from fastsess.inference.recommendations import Recommendations
from fastsess.utils.arguments import validate_integer


@dataclass(frozen=True)
class RankingRequest:
    prefixes: Prefixes
    session_ids: NDArray[np.generic]
    k: int
    filters: ItemFilter | list[ItemFilter]  # one for all prefixes, or one for each
    explain: bool
    by_similarity: bool

    def iter_chunks(self, session_count: int) -> Iterator["RankingRequest"]:
        """Yield consecutive requests of at most `session_count` sessions; at least one."""
        for start in range(0, max(len(self.prefixes), 1), session_count):
            rows = slice(start, start + session_count)
            filters = self.filters if isinstance(self.filters, ItemFilter) else self.filters[rows]
            yield replace(self, prefixes=self.prefixes.take(rows), session_ids=self.session_ids[rows], filters=filters)


def build_recommend_request(
    model: FittedModel, sessions: Any, k: Any, times: Any = None, explain: bool = False, **filters: Any
) -> RankingRequest:
    """Validate the arguments of `Recommender.recommend`."""
    prefixes, session_ids = model.read_prefixes(sessions, times)
    item_filters = build_filters(model, len(prefixes), **filters)
    return RankingRequest(prefixes, session_ids, validate_integer("k", k, 1), item_filters, explain, False)


def build_similar_request(model: FittedModel, items: Iterable[Any], k: Any, **filters: Any) -> RankingRequest:
    """Validate the arguments of `Recommender.similar`. Each item becomes a session, which excludes itself."""
    items = [to_python_id(item) for item in validate_list("items", items, "a list of item ids")]
    request = build_recommend_request(model, [[item] for item in items], k, exclude_seen=True, **filters)
    return replace(request, session_ids=to_id_array(items), by_similarity=True)


def run_requests(model: FittedModel, requests: Sequence[RankingRequest]) -> list[Recommendations]:
    """Rank the sessions of all `requests`, which must agree in `by_similarity`, as one batch."""
    prefixes, filters = (requests[0].prefixes, requests[0].filters) if len(requests) == 1 else _merge(requests)
    k = max(request.k for request in requests)
    all_items, all_scores = find_top_items(model, prefixes, k, filters, requests[0].by_similarity)
    is_fallback, results, start = prefixes.ends == prefixes.starts, [], 0
    for request in requests:
        rows = slice(start, start := start + len(request.prefixes))
        items, scores = all_items[rows, : request.k], all_scores[rows, : request.k]
        terms = explain_scores(model, request.prefixes, items, scores) if request.explain else None
        results.append(
            Recommendations(model.item_id_map.ids, items, scores, request.session_ids, is_fallback[rows], terms)
        )
    return results


def _merge(requests: Sequence[RankingRequest]) -> tuple[Prefixes, ItemFilter | list[ItemFilter]]:
    parts = [request.prefixes for request in requests]

    def concatenate(name: str) -> NDArray[Any]:
        return np.concatenate([getattr(part, name) for part in parts])

    click_offsets = lengths_to_offsets(np.array([len(part.clicks) for part in parts]))
    shifts = click_offsets[:-1].repeat([len(part) for part in parts])
    prefixes = replace(
        parts[0],
        clicks=concatenate("clicks"),
        times=None if parts[0].times is None else concatenate("times"),  # `adapt_times` gives all or none of them times
        starts=concatenate("starts") + shifts,
        ends=concatenate("ends") + shifts,
        targets=concatenate("targets"),
    )
    filters: list[ItemFilter] = []
    for request in requests:
        filters += (
            [request.filters] * len(request.prefixes) if isinstance(request.filters, ItemFilter) else request.filters
        )
    is_shared = len({item_filter.key for item_filter in filters}) == 1
    return prefixes, filters[0] if is_shared else filters
