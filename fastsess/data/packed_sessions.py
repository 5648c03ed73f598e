"""Storage of sessions as one array of clicks plus offsets. `Sessions` adds the splitting operations."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastsess.data.ids import Id, Indices, factorize_codes
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.split_spec import SplitSpec
from fastsess.data.summaries import FilterStatistics, ReadSummary


@dataclass(frozen=True, eq=False, repr=False)
class PackedSessions:
    """Sessions, oldest first. Session `s` is `clicks[offsets[s]:offsets[s + 1]]`."""

    clicks: Indices  # [clicks] indices into item_ids
    offsets: Indices  # [sessions + 1]
    item_ids: NDArray[np.object_]  # [items] original ids, distinct as text; each occurs in clicks
    times: NDArray[np.float64] | None = None  # [clicks] epoch seconds; None without times
    session_ids: NDArray[np.generic] | None = None  # [sessions] original ids
    first_target: Indices | None = None  # [sessions] first position that is an example's target; None: 1
    labelled: bool = False  # read from (prefix, target) pairs: a session's last click is its label
    test: Any = None  # the test set of a split directory, of the same class; mypy does not bind `Self` in this field
    split_spec: SplitSpec | None = None  # how a test set was split from these sessions
    reading: ReadSummary | None = None  # the source's size and detected schema
    removals: tuple[FilterStatistics, ...] = ()  # what each filter removed
    is_standard_split: bool = False  # preprocessed by its publisher, so long sessions are not truncated

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"Sessions({len(self):,} sessions, {len(self.clicks):,} clicks, {len(self.item_ids):,} items)"

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def example_counts(self) -> Indices:
        """[sessions]: the number of (prefix, target) examples in each session."""
        return np.maximum(self.lengths - (1 if self.first_target is None else self.first_target), 0)

    @property
    def n_examples(self) -> int:
        return int(self.example_counts.sum())

    def get_example_ranges(self) -> tuple[Indices, Indices]:
        """Return (starts, ends), each [examples]. `clicks[starts[e]:ends[e]]` is the prefix of `clicks[ends[e]]`."""
        counts = self.example_counts
        return np.repeat(self.offsets[:-1], counts), concatenate_ranges(self.offsets[1:] - counts, counts)

    def to_lists(self) -> list[list[Id]]:
        """Return each session as a list of its original item ids."""
        ids, offsets = self.item_ids[self.clicks].tolist(), self.offsets.tolist()
        return [ids[offsets[s] : offsets[s + 1]] for s in range(len(self))]

    def take(self, indices: ArrayLike | slice, *, compact: bool = True) -> Self:
        """Select sessions by indices, a mask or a slice. With `compact=False`, item indices are unchanged."""
        rows = np.arange(len(self))
        rows = rows[indices if isinstance(indices, slice) else np.asarray(indices) if np.size(indices) else slice(0)]
        lengths = self.lengths[rows]
        is_contiguous = len(rows) and (np.diff(rows) == 1).all()  # as in every split: no need to copy the clicks
        positions = (
            slice(*self.offsets[[rows[0], rows[-1] + 1]])
            if is_contiguous
            else concatenate_ranges(self.offsets[rows], lengths)
        )
        subset = replace(
            self,
            clicks=self.clicks[positions],
            offsets=lengths_to_offsets(lengths),
            times=None if self.times is None else self.times[positions],
            session_ids=None if self.session_ids is None else self.session_ids[rows],
            first_target=None if self.first_target is None else self.first_target[rows],
            test=None,
        )
        return subset.compact_items() if compact else subset

    def compact_items(self) -> Self:
        """Reindex items by first click and drop unclicked items, so that indices depend on these sessions only."""
        clicks, old_indices = factorize_codes(self.clicks, len(self.item_ids))
        if np.array_equal(old_indices, np.arange(len(self.item_ids))):
            return self  # already compact: a caller that holds both objects then holds one array of clicks
        return replace(self, clicks=clicks, item_ids=self.item_ids[old_indices])
