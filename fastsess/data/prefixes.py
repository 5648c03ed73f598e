"""Session prefixes and their targets, in a model's item indices."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.sessions import Sessions


@dataclass(frozen=True)
class Prefixes:
    """Prefix `e` is `clicks[starts[e]:ends[e]]`. Clicks on unknown items are removed, so a prefix may be empty."""

    clicks: Indices
    times: NDArray[np.float64] | None
    starts: Indices
    ends: Indices
    targets: Indices  # the next click of each, or -1 where it is unknown
    skipped_clicks: int

    @classmethod
    def from_sessions(cls, sessions: Sessions, item_indices: Indices, starts: Indices, ends: Indices) -> "Prefixes":
        """`item_indices` holds the model's index for each of `sessions.item_ids`, or -1 for an unknown item."""
        return cls._drop_unknown_clicks(item_indices[sessions.clicks], sessions.times, starts, ends)

    def restrict_to_items(self, is_known: NDArray[np.bool_]) -> "Prefixes":
        """Treat the items outside the mask `is_known` [items] as unknown. Each target must be in the mask."""
        first = self.starts.min(initial=len(self.clicks))  # validation prefixes span only the newest clicks
        clicks, times = self.clicks[first:], None if self.times is None else self.times[first:]
        return self._drop_unknown_clicks(
            np.where(is_known[clicks], clicks, -1), times, self.starts - first, self.ends - first
        )

    @classmethod
    def _drop_unknown_clicks(
        cls, clicks: Indices, times: NDArray[np.float64] | None, starts: Indices, ends: Indices
    ) -> "Prefixes":
        targets, is_known = np.append(clicks, -1)[ends], clicks >= 0
        if is_known.all():
            return cls(clicks, times, starts, ends, targets, 0)
        known_counts = lengths_to_offsets(is_known)
        times = None if times is None else times[is_known]
        return cls(clicks[is_known], times, known_counts[starts], known_counts[ends], targets, int((~is_known).sum()))

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, indices: Indices | NDArray[np.bool_] | slice) -> "Prefixes":
        return replace(self, starts=self.starts[indices], ends=self.ends[indices], targets=self.targets[indices])

    def find_previous_clicks(self) -> Indices:
        """[clicks]: the position of the same item's latest earlier click, in any session, or -1."""
        count = max(1, len(self.clicks))
        # Sorting (item, position) keys is four times as fast as a stable argsort.
        items, by_item = np.divmod(np.sort(self.clicks * count + np.arange(len(self.clicks))), count)
        previous = np.full(len(by_item), -1)
        previous[by_item[1:]] = np.where(np.diff(items) == 0, by_item[:-1], -1)
        return previous

    def get_truncated_starts(self, max_clicks: int) -> Indices:
        return np.maximum(self.starts, self.ends - max_clicks)
