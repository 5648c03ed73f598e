"""Index arithmetic on packed rows."""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices


def lengths_to_offsets(lengths: NDArray[np.integer] | NDArray[np.bool_]) -> Indices:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Concatenate `arange(start, start + length)` over all rows."""
    positions = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    positions += np.arange(len(positions))
    return positions
