"""Confidence intervals and a paired test. The sampling unit is the session, because its examples are correlated."""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.data.sessions import Sessions
from fastsess.data.splitting import join_prefixes

Z_95 = 1.959964
BOOTSTRAP_SAMPLES = 9_999
MIN_BOOTSTRAP_SESSIONS = 30  # with fewer, the bootstrap rejects far more often than its p-value says
_CHUNK_ELEMENTS = 2**20

Floats = NDArray[np.float64]


def find_session_indices(sessions: Sessions) -> Indices:
    """Return each example's session [examples], numbered from 0 without gaps.

    (prefix, target) pairs do not name their session. Adjacent pairs that extend each other are one session. If that
    leaves many sessions without their shortest prefix, the pairs are shuffled, and are grouped by their first clicks
    instead: this may merge sessions, which keeps the groups independent, and never divides one.
    """
    if sessions.labelled:
        joined, min_length = join_prefixes(sessions), sessions.lengths.min()
        if np.mean(joined.first_target == min_length - 1) < 0.9:
            first_clicks = sessions.clicks[sessions.offsets[:-1, None] + np.arange(min_length)]
            return np.unique(first_clicks, axis=0, return_inverse=True)[1].ravel()
        sessions = joined
    counts = sessions.example_counts[sessions.example_counts > 0]
    return np.repeat(np.arange(len(counts)), counts)


def compute_interval(values: Floats, session_indices: Indices) -> tuple[float, float]:
    """Return a 95% confidence interval for the mean of `values` [examples], which lie in [0, 1].

    It is Wilson's interval at the effective sample size: that of independent trials with the same mean and the same
    cluster-robust variance. Unlike mean ± 1.96 standard errors, it has a positive width when all values are equal.
    """
    mean, session_count = float(values.mean()), int(session_indices.max()) + 1
    residuals = np.bincount(session_indices, values - mean)
    variance = float((residuals**2).sum()) / len(values) ** 2 * session_count / max(1, session_count - 1)
    sample_size = mean * (1 - mean) / variance if variance > 1e-20 else session_count
    weight = Z_95**2 / sample_size
    center, radius = mean + weight / 2, (weight * mean * (1 - mean) + weight**2 / 4) ** 0.5
    return max(0.0, float((center - radius) / (1 + weight))), min(1.0, float((center + radius) / (1 + weight)))


def compute_p_values(differences: Floats, session_indices: Indices) -> list[float | None]:
    """Test each row of `differences` [tests, examples] for a mean of 0, by a two-sided bootstrap over sessions.

    A p-value is the fraction of resampled means that are as far from the observed mean as that is from 0. It is None
    with fewer than `MIN_BOOTSTRAP_SESSIONS` sessions.
    """
    sizes = np.bincount(session_indices)
    session_count = len(sizes)
    if session_count < MIN_BOOTSTRAP_SESSIONS or not len(differences):
        return [None] * len(differences)
    means = differences.mean(1)
    residuals = np.stack([np.bincount(session_indices, row) for row in differences - means[:, None]], 1)
    rng, extreme_counts = np.random.default_rng(0), np.zeros(len(differences))
    chunk_size = max(1, _CHUNK_ELEMENTS // session_count)
    for first in range(0, BOOTSTRAP_SAMPLES, chunk_size):
        draws = rng.integers(session_count, size=(min(chunk_size, BOOTSTRAP_SAMPLES - first), session_count))
        weights = np.array([np.bincount(row, minlength=session_count) for row in draws], np.float64)
        deviations = weights @ residuals / (weights @ sizes)[:, None]  # [samples, tests]
        extreme_counts += (np.abs(deviations) >= np.abs(means) - 1e-12).sum(0)
    return ((1 + extreme_counts) / (1 + BOOTSTRAP_SAMPLES)).tolist()
