"""Chronological train, validation and test splits at session boundaries, and the filters applied after splitting."""

from dataclasses import replace
from datetime import timedelta
from numbers import Integral
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fastsess.data.outliers import compute_length_limit, find_log_end
from fastsess.data.packed_sessions import PackedSessions
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.split_spec import SplitSpec, format_duration, parse_split_spec
from fastsess.data.summaries import FilterStatistics
from fastsess.errors import InputError

MAX_VALIDATION_EXAMPLES = 10_000  # enough to select an epoch; more would cost time and the most recent training data


def filter_for_training[S: PackedSessions](sessions: S, min_item_count: int) -> S:
    return replace(_apply_filters(sort_by_end_time(sessions), min_item_count), test=sessions.test)


def split_train_test[S: PackedSessions](
    sessions: S, test: str | float | timedelta | None, min_item_count: int
) -> tuple[S, S]:
    if test is None and sessions.test is not None:
        return replace(filter_for_training(sessions, min_item_count), test=None), cast(S, sessions.test)
    spec = SplitSpec() if test is None else parse_split_spec(test)
    if spec.seconds is not None and sessions.times is None:
        raise InputError(f"a test set of the last {test} needs click times; without them, set test to a fraction")
    sessions = sort_by_end_time(sessions)
    _require_examples(sessions)
    boundary = _find_boundary(sessions, spec)
    counts = sessions.example_counts
    if not (counts[:boundary].any() and counts[boundary:].any()):
        if spec.seconds is None:
            raise InputError("a split needs at least two sessions of two clicks or more")
        assert sessions.times is not None
        side = "test" if counts[:boundary].any() else "train"
        raise InputError(
            f"a test set of the last {format_duration(spec.seconds)} leaves no session of two clicks to {side} on: "
            f"the log spans {format_duration(np.ptp(sessions.times))}; set test to another duration or to a fraction"
        )
    train = replace(sessions.take(slice(boundary)), split_spec=spec)
    test_sessions = replace(sessions.take(slice(boundary, None)), removals=())
    test_sessions = _truncate_sessions(_drop_short_sessions(test_sessions, "one-click test sessions"), "test session")
    return _apply_filters(train, min_item_count), test_sessions


def split_validation[S: PackedSessions](sessions: S, max_examples: int = MAX_VALIDATION_EXAMPLES) -> tuple[S, S]:
    sessions = sort_by_end_time(sessions)
    example_offsets = lengths_to_offsets(sessions.example_counts)  # [sessions + 1] examples before each boundary
    total = example_offsets[-1]
    boundary = len(sessions) if sessions.split_spec is None else _find_boundary(sessions, sessions.split_spec)
    if not total / 2 <= example_offsets[boundary] < total:
        capped_boundary = min(
            int(np.searchsorted(example_offsets, total - max_examples)), _find_last_trainable(sessions)
        )
        boundary = max(_find_boundary(sessions, SplitSpec()), capped_boundary)
    return sessions.take(slice(boundary), compact=False), sessions.take(slice(boundary, None), compact=False)


def join_prefixes[S: PackedSessions](pairs: S) -> S:
    """Merge adjacent (prefix, target) pairs of one session into that session. The set of examples is unchanged."""
    starts, lengths = pairs.offsets[:-1], pairs.lengths
    length_changes = np.diff(lengths)
    adjacent = np.flatnonzero(np.abs(length_changes) == 1)
    shared_lengths = np.minimum(lengths[adjacent], lengths[adjacent + 1])
    differs = (
        pairs.clicks[concatenate_ranges(starts[adjacent], shared_lengths)]
        != pairs.clicks[concatenate_ranges(starts[adjacent + 1], shared_lengths)]
    )
    continued = adjacent[np.diff(lengths_to_offsets(differs)[lengths_to_offsets(shared_lengths)]) == 0]
    # A file lists prefixes either longest first or shortest first; matches in the other direction are coincidental.
    direction = 1 if length_changes[continued].sum() > 0 else -1
    starts_session = np.ones(len(pairs) + 1, bool)
    starts_session[continued[length_changes[continued] == direction] + 1] = False
    bounds = np.flatnonzero(starts_session)
    longest, shortest = (bounds[1:] - 1, bounds[:-1])[::direction]
    return replace(pairs.take(longest, compact=False), first_target=lengths[shortest] - 1, labelled=False)


def _get_end_times(sessions: PackedSessions) -> NDArray[np.float64]:
    assert sessions.times is not None
    return np.where(sessions.lengths > 0, sessions.times[sessions.offsets[1:] - 1], -np.inf)


def sort_by_end_time[S: PackedSessions](sessions: S) -> S:
    """Sort sessions by their last click, so that the sessions before any split time form a leading slice."""
    if sessions.labelled:
        sessions = join_prefixes(sessions)
    if sessions.times is None or not len(sessions.times):
        return sessions
    ends = _get_end_times(sessions)
    return sessions if (ends[:-1] <= ends[1:]).all() else sessions.take(np.argsort(ends, kind="stable"), compact=False)


def _find_last_trainable(sessions: PackedSessions) -> int:
    return int(np.flatnonzero(sessions.example_counts).max(initial=0))


def _find_boundary(sessions: PackedSessions, spec: SplitSpec) -> int:
    """Return the index of the first held-out session."""
    if not sessions.n_examples:
        return len(sessions)
    if spec.seconds is not None:
        assert sessions.times is not None
        ends = _get_end_times(sessions)
        log_end = find_log_end(sessions.times, ends, spec.seconds)
        return int(np.searchsorted(ends, log_end - spec.seconds, side="right"))
    boundary = len(sessions) - round(spec.fraction * len(sessions))
    # With two or more trainable sessions each side gets an example; with one, the earlier side does.
    first_trainable = int(np.argmax(sessions.example_counts > 0))
    return max(min(boundary, _find_last_trainable(sessions)), first_trainable + 1)


def _require_examples(sessions: PackedSessions) -> None:
    if not sessions.n_examples:
        raise InputError(f"none of the {len(sessions):,} sessions has two clicks, so there is no next click to learn")


def _apply_filters[S: PackedSessions](sessions: S, min_item_count: int) -> S:
    if not isinstance(min_item_count, Integral) or min_item_count < 1:
        raise InputError(f"min_item_count must be an integer of at least 1, not {min_item_count!r}")
    _require_examples(sessions)
    sessions = _truncate_sessions(_drop_short_sessions(sessions, "one-click sessions"), "session")
    if min_item_count == 1:
        return sessions
    counts = np.bincount(sessions.clicks)
    filtered = keep_clicks(sessions, (counts >= min_item_count)[sessions.clicks])
    if not filtered.n_examples:
        raise InputError(
            f"min_item_count={min_item_count} leaves nothing to train on: no item has over {counts.max()} clicks"
        )
    return record_removal(
        sessions, filtered.take(filtered.example_counts > 0), f"items with under {min_item_count} clicks"
    )


def _drop_short_sessions[S: PackedSessions](sessions: S, step: str) -> S:
    return record_removal(sessions, sessions.take(sessions.example_counts > 0), step)


def _truncate_sessions[S: PackedSessions](sessions: S, session_label: str) -> S:
    """Keep only the latest clicks of a session with an outlying length, such as a robot's."""
    lengths = sessions.lengths
    if sessions.is_standard_split or lengths.max() <= (limit := compute_length_limit(lengths)):
        return sessions
    excess = np.maximum(lengths - limit, 0)
    keep = np.ones(len(sessions.clicks), bool)
    keep[concatenate_ranges(sessions.offsets[:-1], excess)] = False
    return record_removal(
        sessions, keep_clicks(sessions, keep).compact_items(), f"clicks before a {session_label}'s last {limit}"
    )


def find_repeats(sessions: PackedSessions) -> NDArray[np.bool_]:
    """[clicks] whether a click is on the same item as the previous click of its session."""
    is_repeat = np.zeros(len(sessions.clicks) + 1, bool)
    is_repeat[1:-1] = sessions.clicks[1:] == sessions.clicks[:-1]
    is_repeat[sessions.offsets] = False
    return is_repeat[:-1]


def collapse_repeats[S: PackedSessions](sessions: S) -> S:
    """Keeps the first of consecutive clicks on one item. A labelled example whose target is a repeat is dropped."""
    collapsed = keep_clicks(sessions, ~find_repeats(sessions))
    if sessions.labelled:
        collapsed = collapsed.take(collapsed.example_counts > 0)
    test = None if sessions.test is None else collapse_repeats(sessions.test)
    return replace(record_removal(sessions, collapsed, "consecutive repeats"), test=test)


def keep_clicks[S: PackedSessions](sessions: S, keep: NDArray[np.bool_]) -> S:
    """Keep the clicks in the mask `keep`. Sessions may become empty, and item indices are unchanged."""
    kept_counts = lengths_to_offsets(keep)
    offsets = kept_counts[sessions.offsets]
    first_target = sessions.first_target
    if first_target is not None:
        first_target = np.maximum(kept_counts[sessions.offsets[:-1] + first_target] - offsets[:-1], 1)
    times = None if sessions.times is None else sessions.times[keep]
    return replace(sessions, clicks=sessions.clicks[keep], offsets=offsets, times=times, first_target=first_target)


def record_removal[S: PackedSessions](before: S, after: S, step: str) -> S:
    """Return `after`, with the counts that `step` removed appended to `removals` unless all are zero."""
    removed_counts = (
        len(before.clicks) - len(after.clicks),
        len(before) - len(after),
        len(before.item_ids) - len(after.item_ids),
    )
    return (
        replace(after, removals=(*before.removals, FilterStatistics(step, *removed_counts)))
        if any(removed_counts)
        else after
    )
