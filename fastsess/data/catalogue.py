"""The mapping from item ids to a model's item indices, with each item's click statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastsess.data.click_counts import ClickCounts
from fastsess.data.cooccurrence import PairCounter, count_pairs_on_host
from fastsess.data.ids import Ids, Indices, format_id, to_id_array
from fastsess.data.sessions import Sessions


@dataclass(frozen=True, eq=False)
class IdMap:
    """Maps external ids, compared as text, to indices into `ids`."""

    ids: Ids  # [items] original int or str values

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {str(item): index for index, item in enumerate(self.ids)}

    def get_indices(self, ids: Any) -> Indices:
        """Return the index of each id, or -1 for an unknown id."""
        get_index = self._index_by_id.get
        return np.array([get_index(item if type(item) is str else format_id(item), -1) for item in ids], np.int64)


@dataclass(frozen=True, eq=False)
class Catalogue(IdMap):
    """The items clicked in training.

    Indices ascend with the click count. Equal scores rank the lower index first, so ties do not inflate a metric.
    """

    counts: ClickCounts
    typical_gap: float | None  # median seconds between training clicks; None without timestamps

    @classmethod
    def from_sessions(
        cls,
        sessions: Sessions,
        previous: "Catalogue | None" = None,
        count_pairs: PairCounter = count_pairs_on_host,
        keep_history: bool = False,
        totals_only: bool = False,
    ) -> "Catalogue":
        """Index the items of `sessions`. Items of `previous` keep their indices, and new items are appended.

        With `totals_only`, `counts` is `ClickCounts.from_totals`, which suffices for training but not for inference.
        """
        if previous is not None and not len(sessions.clicks):
            return previous
        known = IdMap(to_id_array([])) if previous is None else previous
        indices = known.get_indices(sessions.item_ids)
        new_items = np.flatnonzero(indices < 0)
        new_items = new_items[
            np.argsort(np.bincount(sessions.clicks, minlength=len(indices))[new_items], kind="stable")
        ]
        indices[new_items] = len(known) + np.arange(len(new_items))
        ids = np.concatenate([known.ids, sessions.item_ids[new_items]])
        previous_counts, median_gap = (
            (None, _compute_median_gap(sessions)) if previous is None else (previous.counts, previous.typical_gap)
        )
        clicks = indices[sessions.clicks]
        if totals_only:
            return cls(ids, ClickCounts.from_totals(clicks, len(ids), previous_counts), median_gap)
        counts = ClickCounts.from_sessions(
            clicks, sessions.offsets, len(ids), previous_counts, count_pairs, keep_history
        )
        return cls(ids, counts, median_gap)

    @property
    def clicks(self) -> Indices:
        return self.counts.clicks

    @cached_property
    def by_popularity(self) -> Indices:
        return np.argsort(-self.clicks, kind="stable")


def _compute_median_gap(sessions: Sessions) -> float | None:
    if sessions.times is None:
        return None
    return float(np.median(np.delete(np.diff(sessions.times), sessions.offsets[1:-1] - 1)))
