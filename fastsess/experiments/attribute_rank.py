"""AttrGAU's Table I: the distance from a target to the latest click that shares an attribute with the target."""

import numpy as np

from fastsess.data.attributes import Attributes
from fastsess.data.ids import Indices
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.sessions import Sessions

MAX_DISTANCE = 200  # clicks; a larger distance would add less than 0.005
_CHUNK_SIZE = 100_000


def compute_attribute_ranks(sessions: Sessions, attributes: Attributes) -> dict[str, float]:
    """For "parent" and "leaf": 1 / that distance, or 0, averaged over a target's attributes and then over the examples.

    Where items have dozens of attributes, any two share one, so each attribute is searched for separately.
    """
    triples = attributes.for_items(sessions.item_ids).triples
    return {
        level: _sum_reciprocal_distances(sessions, triples[:, 0], triples[:, column]) / sessions.n_examples
        for column, level in ((1, "parent"), (2, "leaf"))
    }


def _sum_reciprocal_distances(sessions: Sessions, items: Indices, values: Indices) -> float:
    value_count = values.max() + 1
    keys = np.unique(items * value_count + values)
    counts = np.bincount(keys // value_count, minlength=len(sessions.item_ids))
    offsets, total = lengths_to_offsets(counts), 0.0
    all_starts, all_ends = sessions.get_example_ranges()
    for first in range(0, len(all_ends), _CHUNK_SIZE):
        starts, ends = all_starts[first : first + _CHUNK_SIZE], all_ends[first : first + _CHUNK_SIZE]
        targets = sessions.clicks[ends]
        # One search for each attribute of each target; a target's searches share one unit of weight.
        target_values = keys[concatenate_ranges(offsets[targets], counts[targets])] % value_count
        starts, ends, divisors = (np.repeat(array, counts[targets]) for array in (starts, ends, counts[targets]))
        for distance in range(1, MAX_DISTANCE + 1):
            key = sessions.clicks[ends - distance] * value_count + target_values
            is_match = keys[np.minimum(np.searchsorted(keys, key), len(keys) - 1)] == key
            total += (1 / divisors[is_match]).sum() / distance
            is_pending = ~is_match & (ends - distance > starts)
            starts, ends, target_values, divisors = (a[is_pending] for a in (starts, ends, target_values, divisors))
    return float(total)
