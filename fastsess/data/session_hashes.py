"""64-bit hashes of training sessions, and the recognition of those sessions in other data.

A session is recognized by its id together with its last click or its items. Ids may be absent, or reused by another
file, so equal items alone also count, but only if the data has many more such matches than chance explains.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.sessions import Sessions

Hashes = NDArray[np.uint64]

# Columns of a hash table [sessions, 3]. ID and LAST_CLICK are 0 without session ids, and LAST_CLICK without times too.
ID, ITEMS, LAST_CLICK = range(3)
MAX_LENGTH_CLASS = 15  # the low four bits of an ITEMS hash hold min(length, 15)
MIN_MATCHED_CLICKS = 24  # fewer clicks in sessions with equal items are never overlap
TEXT_CHUNK_SIZE = 65_536


def hash_sessions(sessions: Sessions) -> Hashes:
    """Return the hash table of non-empty `sessions`. It is stored, so the hash functions must never change."""
    table = np.zeros((len(sessions), 3), np.uint64)
    item_hashes, last_clicks = _hash_ids(sessions.item_ids)[sessions.clicks], sessions.offsets[1:] - 1
    table[:, ITEMS] = _hash_sequences(item_hashes, sessions.offsets)
    if sessions.session_ids is not None:
        table[:, ID] = _hash_ids(sessions.session_ids)
        if sessions.times is not None:
            table[:, LAST_CLICK] = _hash_clicks(item_hashes[last_clicks], sessions.times[last_clicks])
    return table


def find_trained_lengths(table: Hashes, sessions: Sessions) -> Indices:
    """Return [sessions]: how many leading clicks of each are a session of `table`. It is 0 for a new session."""
    item_hashes = _hash_ids(sessions.item_ids)[sessions.clicks]
    lengths, is_row_matched = _match_by_id(table, sessions, item_hashes)
    rows = np.flatnonzero((lengths == 0) & (sessions.lengths > 1))
    training_hashes, hashes = table[~is_row_matched, ITEMS], _hash_sequences(item_hashes, sessions.offsets)[rows]
    if len(training_hashes) and _exceeds_chance(training_hashes, hashes, sessions.lengths[rows]):
        rows = rows[_match_multiset(training_hashes, hashes)]
        lengths[rows] = sessions.lengths[rows]
    return lengths


def _match_by_id(table: Hashes, sessions: Sessions, item_hashes: Hashes) -> tuple[Indices, NDArray[np.bool_]]:
    """Return (trained lengths, matched rows of `table`). A session that grew after training matches by a prefix."""
    lengths = np.zeros(len(sessions), np.int64)
    if sessions.session_ids is None:
        return lengths, np.zeros(len(table), bool)
    id_hashes = _hash_ids(sessions.session_ids)
    rows = np.flatnonzero(np.isin(id_hashes, table[:, ID]))
    click_counts = sessions.lengths[rows]
    clicks, click_rows = concatenate_ranges(sessions.offsets[rows], click_counts), np.repeat(rows, click_counts)
    prefix_lengths = clicks - sessions.offsets[click_rows] + 1
    sums = _sum_prefixes(item_hashes[clicks], lengths_to_offsets(click_counts))
    prefix_hashes = _add_length_class(sums[1:] - sums[np.arange(len(clicks)) + 1 - prefix_lengths], prefix_lengths)
    # Where both sides have times, the last click decides: equal items at another time are another session.
    is_timed = (table[:, LAST_CLICK] != 0) & (sessions.times is not None)
    row_keys = table[:, ID] + np.where(is_timed, table[:, LAST_CLICK], table[:, ITEMS])
    keys = id_hashes[click_rows] + prefix_hashes
    is_match, is_certain = np.isin(keys, row_keys[~is_timed]), np.zeros(len(clicks), bool)
    if sessions.times is not None:
        timed_keys = id_hashes[click_rows] + _hash_clicks(item_hashes[clicks], sessions.times[clicks])
        is_timed_match = np.isin(timed_keys, row_keys[is_timed])
        keys, is_match = np.where(is_timed_match, timed_keys, keys), is_match | is_timed_match
        is_certain = is_timed_match & (sessions.times[clicks] % 3600 != 0)  # dates and full hours coincide often
    if 2 * len(np.unique(click_rows[is_match])) < len(rows):  # the ids are reused, so matches may be coincidences
        is_match = is_certain
    np.maximum.at(lengths, click_rows[is_match], prefix_lengths[is_match])
    return lengths, np.isin(row_keys, keys[is_match])


def _exceeds_chance(training_hashes: Hashes, hashes: Hashes, lengths: Indices) -> bool:
    """Test whether `hashes` hold far more of the sessions that occur once in training than a fresh sample would.

    By the Good-Turing estimate, a fresh session equals such a singleton with probability 2·N₂/N, where N₂ of the N
    training sessions' distinct values occur twice. It is estimated for each length, and tested for each minimum length.
    """
    values, counts = np.unique(training_hashes, return_counts=True)
    matches, first_rows, _ = np.intersect1d(hashes, values[counts == 1], return_indices=True)

    def count_by_length(subset: Hashes, weights: Indices | None = None) -> NDArray[Any]:
        """Longest first, so that a cumulative sum runs over minimum lengths."""
        return np.bincount((subset & MAX_LENGTH_CLASS).astype(np.int64), weights, MAX_LENGTH_CLASS + 1)[::-1]

    training_count, test_count = count_by_length(training_hashes), count_by_length(hashes)
    expected = (test_count * 2 * count_by_length(values[counts == 2]) / np.maximum(training_count, 1)).cumsum()
    expected += test_count.cumsum() / (training_count.cumsum() + 1)  # additive smoothing
    # The factor 3 and the 2% allow for drift between the samples, and the last term for sampling noise.
    threshold = 3 * expected + 0.02 * test_count.cumsum() + 4 * np.sqrt(expected)
    matched_clicks = count_by_length(matches, lengths[first_rows]).cumsum()
    return bool(((count_by_length(matches).cumsum() > threshold) & (matched_clicks >= MIN_MATCHED_CLICKS)).any())


def _match_multiset(training_hashes: Hashes, hashes: Hashes) -> Indices:
    """Return indices into `hashes`: of a value that occurs n times in training, its first n occurrences."""
    order, training_hashes = np.argsort(hashes, kind="stable"), np.sort(training_hashes)
    hashes = hashes[order]
    occurrence = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    counts = np.searchsorted(training_hashes, hashes, side="right") - np.searchsorted(training_hashes, hashes)
    return order[occurrence < counts]


def _hash_ids(ids: NDArray[Any]) -> Hashes:
    """Hash each id's text, so that 7 equals "7"."""
    hashes = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), TEXT_CHUNK_SIZE):
        texts = list(map(str, ids[start : start + TEXT_CHUNK_SIZE].tolist()))
        code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
        offsets = lengths_to_offsets(np.fromiter(map(len, texts), np.int64, len(texts)))
        hashes[start : start + len(texts)] = _hash_sequences(code_points, offsets)
    return hashes


def _hash_clicks(item_hashes: Hashes, times: NDArray[np.float64]) -> Hashes:
    """Times count in full seconds, which exports of different precision agree on."""
    return _mix_bits(item_hashes + _mix_bits(np.floor(times).astype(np.int64).view(np.uint64)))


def _hash_sequences(values: Hashes, offsets: Indices) -> Hashes:
    return _add_length_class(np.diff(_sum_prefixes(values, offsets)[offsets]), np.diff(offsets))


def _sum_prefixes(values: Hashes, offsets: Indices) -> Hashes:
    """Return [values + 1] cumulative sums, modulo 2⁶⁴, of the hashes of (value, index within its sequence)."""
    terms = concatenate_ranges(np.ones(len(offsets) - 1, np.int64), np.diff(offsets)).view(np.uint64)
    terms *= 0x9E3779B97F4A7C15
    terms += values
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(_mix_bits(terms), out=sums[1:])
    return sums


def _add_length_class(sums: Hashes, lengths: Indices) -> Hashes:
    return sums << 4 | np.minimum(lengths, MAX_LENGTH_CLASS).astype(np.uint64)


def _mix_bits(values: Hashes) -> Hashes:
    """Apply the SplitMix64 finalizer in place."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> shift
        values *= multiplier
    values ^= values >> 31
    return values
