"""A synthetic e-commerce dataset for the demo, tests and benchmarks."""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.attributes import Attributes
from fastsess.data.ids import Indices, to_id_array
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError

START_TIMESTAMP = 1_700_000_000
COLORS = ("black", "blue", "green", "grey", "red", "white")
# Transition probabilities, unless the last click followed a long gap. The remainder samples the same category.
SUCCESSOR_PROBABILITY, REPEAT_PROBABILITY, RANDOM_JUMP_PROBABILITY = 0.25, 0.15, 0.05


def generate_shop(
    n_sessions: int = 5_000,
    n_items: int = 500,
    seed: int = 0,
    *,
    n_categories: int | None = None,
    mean_length: float = 4.85,
    pause_share: float = 0.3,
    days: float = 60,
) -> tuple[Sessions, Attributes]:
    """Generate sessions with timestamps, and each item's category, brand and colour.

    The next click is usually a popular item of the same category, the last item's fixed successor, or a repeat. After
    a click that follows a long time gap, it is in a fixed other category, which only a time-aware model can predict.
    `generate_shop(186_670, 43_097, n_categories=995)` has Diginetica's shape.

    Args:
        n_sessions: The number of sessions. Every item is clicked if `n_sessions >= n_items`.
        n_items: The number of items.
        seed: The random seed.
        n_categories: The number of categories; by default about one per 25 items.
        mean_length: The mean number of clicks per session, at least 2.
        pause_share: The fraction of time gaps that last 10 to 25 minutes. The others last under a minute.
        days: The time span of the log.

    Raises:
        InputError: If `n_sessions`, `n_categories` or `mean_length` is out of range.

    Example:
        >>> sessions, attributes = generate_shop(100, 20)
        >>> len(sessions), attributes.parents
        (100, ['brand', 'category', 'colour'])
    """
    n_categories = max(n_items // 25, min(n_items, 2)) if n_categories is None else n_categories
    if n_sessions < 1 or not 1 <= n_categories <= n_items or mean_length < 2:
        raise InputError("generate_shop requires n_sessions >= 1, 1 <= n_categories <= n_items and mean_length >= 2")
    rng = np.random.default_rng(seed)
    model = _TransitionModel(n_items, n_categories, rng)
    lengths = 1 + rng.geometric(1 / (mean_length - 1), n_sessions)
    offsets = lengths_to_offsets(lengths)
    starts = offsets[:-1]
    follows_gap = rng.random(offsets[-1]) < pause_share
    follows_gap[starts] = False

    clicks = np.empty(offsets[-1], np.int64)
    clicks[starts] = model.sample_items(rng.integers(n_categories, size=n_sessions))
    covered_count = min(n_items, n_sessions)
    clicks[rng.permutation(starts)[:covered_count]] = rng.permutation(n_items)[:covered_count]
    active = np.arange(n_sessions)
    for step in range(1, lengths.max()):
        active = active[lengths[active] > step]
        latest = starts[active] + step - 1
        repeated_items = clicks[starts[active] + rng.integers(step, size=len(active))]
        clicks[latest + 1] = model.sample_next_items(clicks[latest], repeated_items, follows_gap[latest])

    elapsed = np.cumsum(np.where(follows_gap, rng.integers(600, 1500, len(clicks)), rng.integers(5, 60, len(clicks))))
    ends = START_TIMESTAMP + np.sort(rng.integers(max(int(days * 86400), 1), size=n_sessions))
    times = (elapsed + np.repeat(ends - elapsed[offsets[1:] - 1], lengths)).astype(np.float64)
    item_ids = to_id_array([f"item-{item}" for item in range(n_items)])
    session_ids = to_id_array([f"visit-{session}" for session in range(n_sessions)])
    sessions = Sessions(clicks, offsets, item_ids, times, session_ids).compact_items()
    return sessions, model.sample_attributes(item_ids).for_items(sessions.item_ids)


class _TransitionModel:
    """Samples clicks. Each category is a contiguous range of items, in descending popularity."""

    def __init__(self, n_items: int, n_categories: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.category = np.arange(n_items) * n_categories // n_items
        self.sizes = np.bincount(self.category)
        self.first_item = lengths_to_offsets(self.sizes)
        self.successor = self.first_item[self.category] + rng.integers(self.sizes[self.category])

    def sample_items(self, categories: Indices) -> Indices:
        """Sample one item from each of `categories`, with probability roughly proportional to 1 / rank."""
        ranks = (self.sizes[categories] + 1) ** self.rng.random(len(categories))
        return self.first_item[categories] + np.minimum(ranks.astype(np.int64), self.sizes[categories]) - 1

    def sample_next_items(self, latest: Indices, repeated_items: Indices, follows_gap: NDArray[np.bool_]) -> Indices:
        category, n_categories = self.category[latest], len(self.sizes)
        uniform = self.rng.random(len(latest))
        return np.select(
            [
                follows_gap,
                uniform < SUCCESSOR_PROBABILITY,
                uniform < SUCCESSOR_PROBABILITY + REPEAT_PROBABILITY,
                uniform < SUCCESSOR_PROBABILITY + REPEAT_PROBABILITY + RANDOM_JUMP_PROBABILITY,
            ],
            [
                self.sample_items((category + 1) % n_categories),
                self.successor[latest],
                repeated_items,
                self.sample_items(self.rng.integers(n_categories, size=len(latest))),
            ],
            self.sample_items(category),
        )

    def sample_attributes(self, item_ids: NDArray[np.object_]) -> Attributes:
        n_items, n_categories = len(item_ids), len(self.sizes)
        leaves = [("category", f"category-{n}") for n in range(n_categories)]
        leaves += [("brand", f"brand-{n}") for n in range(n_categories)]
        leaves += [("colour", color) for color in COLORS]
        brand = (self.category + self.rng.integers(2, size=n_items)) % n_categories
        color = self.rng.integers(len(COLORS), size=n_items)
        item_leaves = np.concatenate([self.category, n_categories + brand, 2 * n_categories + color])
        return Attributes.from_pairs(item_ids, leaves, np.tile(np.arange(n_items), 3), item_leaves)
