"""Seeded sessions of item indices, for the tests of the counts."""

import numpy as np

from fastsess.data.packing import lengths_to_offsets


def generate_sessions(seed, item_count=12, session_count=30, max_length=14):
    rng = np.random.default_rng(seed)
    return [rng.integers(item_count, size=rng.integers(1, max_length + 1)).tolist() for _ in range(session_count)]


def pack_sessions(sessions):
    """(clicks, offsets)"""
    clicks = np.array([item for session in sessions for item in session], np.int64)
    return clicks, lengths_to_offsets(np.array([len(session) for session in sessions], np.int64))
