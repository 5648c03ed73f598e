"""Stored training sessions that a warm start trains on again, so that the network does not drift to the newest day."""

from dataclasses import replace

import numpy as np

from fastsess.data.catalogue import Catalogue, IdMap
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.sessions import Sessions


def prepend_replayed_sessions(sessions: Sessions, base: Catalogue, max_count: int, recognized_count: int) -> Sessions:
    """Put a uniform sample of at most `max_count` sessions of the base model's history before `sessions`.

    The history's last `recognized_count` sessions are omitted: a cumulative or rolling export holds the newest ones.
    It has no times, so replayed clicks are the median time gap apart.
    """
    history = base.counts.history
    if history is None or (available_count := len(history.offsets) - 1 - recognized_count) <= 0 or max_count <= 0:
        return sessions
    # The seed changes with each warm start, so that successive ones draw different samples.
    rows = np.sort(np.random.default_rng(base.clicks.sum()).permutation(available_count)[:max_count])
    lengths = np.diff(history.offsets)[rows]
    indices = IdMap(sessions.item_ids).get_indices(base.ids)
    is_absent = indices < 0
    indices[is_absent] = len(sessions.item_ids) + np.arange(is_absent.sum())
    clicks = indices[history.clicks[concatenate_ranges(history.offsets[rows], lengths)]]
    times, first_target = sessions.times, sessions.first_target
    return replace(
        sessions,
        clicks=np.concatenate([clicks, sessions.clicks]),
        offsets=lengths_to_offsets(np.concatenate([lengths, sessions.lengths])),
        item_ids=np.concatenate([sessions.item_ids, base.ids[is_absent]]),
        times=None if times is None else np.concatenate([np.arange(len(clicks)) * (base.typical_gap or 0.0), times]),
        first_target=None if first_target is None else np.concatenate([np.ones_like(lengths), first_target]),
        session_ids=None,
    )
