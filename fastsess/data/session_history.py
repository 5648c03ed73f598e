"""The newest training sessions, in which the ranker looks up the sessions that resemble a prefix."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets

MAX_CLICKS = 8_000_000
MAX_SESSION_LENGTH = 40  # bounds the cost of reading one session


class SessionHistory(NamedTuple):
    """Item indices only, oldest session first. It has no session ids and no times."""

    clicks: NDArray[np.int32]
    offsets: Indices  # [sessions + 1]

    @classmethod
    def from_sessions(cls, clicks: Indices, offsets: Indices, previous: "SessionHistory | None" = None) -> Self:
        """Append the latest clicks of each session to `previous`, and drop the oldest sessions beyond `MAX_CLICKS`."""
        lengths = np.minimum(np.diff(offsets), MAX_SESSION_LENGTH)
        first = _count_dropped_sessions(lengths)  # before the gather, to bound its memory
        ends, lengths = offsets[first + 1 :], lengths[first:]
        kept_clicks = clicks[concatenate_ranges(ends - lengths, lengths)].astype(np.int32)
        if previous is not None and first == 0:
            kept_clicks = np.concatenate([previous.clicks, kept_clicks])
            lengths = np.concatenate([np.diff(previous.offsets), lengths])
        lengths = lengths[_count_dropped_sessions(lengths) :]
        return cls(kept_clicks[len(kept_clicks) - lengths.sum() :].copy(), lengths_to_offsets(lengths[lengths > 0]))

    def build_inverted_index(self, item_count: int) -> tuple[Indices, NDArray[np.int32]]:
        """Return offsets [items + 1] into the sessions that contain each item, which are distinct and ascending."""
        keys = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        keys |= self.clicks.astype(np.int64) << 32
        keys.sort()
        keys = keys[np.diff(keys, prepend=-1) > 0]
        return np.searchsorted(keys, np.arange(item_count + 1) << 32), keys.astype(np.int32)


def _count_dropped_sessions(lengths: Indices) -> int:
    offsets = lengths_to_offsets(lengths)
    return int(np.searchsorted(offsets, offsets[-1] - MAX_CLICKS))
