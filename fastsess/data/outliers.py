"""Robust statistics that keep one wrong timestamp or one robot from deciding a split."""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices

MAX_OUTLIER_FRACTION = 0.05  # of the clicks
# Bounds of the session length limit, as (clicks, multiple of the 90th percentile of lengths); the larger one applies.
MIN_LENGTH_LIMIT = (50, 5)
MAX_LENGTH_LIMIT = (200, 20)


def find_log_end(times: NDArray[np.float64], end_times: NDArray[np.float64], window: float) -> float:
    """The latest click time that is not an outlier. `end_times` holds each session's last time, in ascending order.

    Outliers are the few clicks after a time gap that is over a quarter of `window` seconds and over three times any
    recent gap. The `window` before the gap must hold over four times as many clicks, or else the gap must be over
    ten times the span of the log before it.
    """
    recent_ends = end_times[np.isfinite(end_times)][len(end_times) // 2 :]
    if np.diff(recent_ends).max(initial=0) <= window / 4:
        return float(end_times[-1])
    times = np.sort(times)
    gaps = np.diff(times)
    first_index = len(gaps) - int(MAX_OUTLIER_FRACTION * len(times))
    min_gap = max(window / 4, 3 * gaps[len(gaps) // 2 : first_index].max(initial=0))
    for index in first_index + np.flatnonzero(gaps[first_index:] > min_gap):
        window_count = index + 1 - np.searchsorted(times, times[index] - window, side="right")
        if window_count > 4 * (len(gaps) - index) or gaps[index] > 10 * (times[index] - times[len(times) // 20]):
            return float(times[index])
    return float(times[-1])


def compute_length_limit(lengths: Indices) -> int:
    """The maximum clicks per session: 1% of all clicks, within `MIN_LENGTH_LIMIT` and `MAX_LENGTH_LIMIT`.

    Validation is about a tenth of the clicks, so one session is then about a tenth of it at most. Truncating `lengths`
    to the limit does not change the limit.
    """
    percentile = int(np.quantile(lengths, 0.9, method="lower"))
    lower, upper = (max(clicks, factor * percentile) for clicks, factor in (MIN_LENGTH_LIMIT, MAX_LENGTH_LIMIT))
    return int(np.clip(np.minimum(lengths, lower).sum() // 100, lower, upper))
