"""The data under a study's conditions: subsampled training sessions, noisy test prefixes, and subsets of examples."""

import numpy as np

from fastsess.data.catalogue import IdMap
from fastsess.data.ids import Ids, Indices
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.sessions import Sessions
from fastsess.data.splitting import keep_clicks
from fastsess.experiments.plans import LONG_TAIL_GROUPS, TrainingCondition

_MAX_REDRAWS = 8


def subsample_sessions(train: Sessions, training: TrainingCondition, seed: int) -> Sessions:
    """For one seed, a smaller fraction is a subset of a larger one."""
    if training.session_fraction == 1 and not training.withheld_fraction:
        return train
    if training.withheld_fraction:
        train = keep_clicks(train, ~_draw_withheld_items(train, training, seed)[train.clicks])
    order = np.random.default_rng([seed, 0]).permutation(len(train))
    return train.take(np.sort(order[: max(1, round(training.session_fraction * len(train)))]))


def insert_noise(test: Sessions, train_items: Ids, ratio: float, seed: int) -> Sessions:
    """Return one session per example, with `ratio` noise clicks per real one at random indices before its target.

    Noise clicks are training items that are not in the example, and have the timestamp of the preceding real click.
    """
    rng = np.random.default_rng([seed, 1])
    indices = IdMap(test.item_ids).get_indices(train_items)
    item_ids = np.concatenate([test.item_ids, train_items[indices < 0]])
    indices[indices < 0] = np.arange(len(test.item_ids), len(item_ids))
    starts, ends = test.get_example_ranges()
    lengths = ends - starts
    noise_counts = (lengths * ratio + rng.random(len(lengths))).astype(np.int64)  # stochastic rounding
    real, real_example = concatenate_ranges(starts, lengths + 1), np.repeat(np.arange(len(starts)), lengths + 1)
    example = np.repeat(np.arange(len(starts)), noise_counts)
    real_keys, noise = real_example * len(item_ids) + test.clicks[real], rng.choice(indices, len(example))
    for _ in range(_MAX_REDRAWS):  # a tiny catalogue may have no other item
        is_duplicate = np.isin(example * len(item_ids) + noise, real_keys)
        noise[is_duplicate] = rng.choice(indices, is_duplicate.sum())
    position = rng.integers(lengths[example] + 1)
    insert_indices = lengths_to_offsets(lengths + 1)[example] + position
    times = None
    if test.times is not None:
        times = np.insert(test.times[real], insert_indices, test.times[starts[example] + np.maximum(position - 1, 0)])
    clicks = np.insert(test.clicks[real], insert_indices, noise)
    return Sessions(
        clicks, lengths_to_offsets(lengths + noise_counts + 1), item_ids, times, first_target=lengths + noise_counts
    ).compact_items()


def select_examples(name: str, train: Sessions, test: Sessions, training: TrainingCondition, seed: int) -> Indices:
    """Return indices of test examples. `train` is not subsampled, so every variant gets the same ones."""
    ends = test.get_example_ranges()[1]
    if name == "all":
        return np.arange(len(ends))
    train_indices = IdMap(train.item_ids).get_indices(test.item_ids)[test.clicks]
    if name.startswith("popularity"):
        clicks = np.append(np.bincount(train.clicks), 0)[train_indices[ends]]
        return np.array_split(np.argsort(clicks, kind="stable"), LONG_TAIL_GROUPS)[int(name.split()[1]) - 1]
    is_withheld = np.append(_draw_withheld_items(train, training, seed), False)[train_indices]
    return np.flatnonzero(is_withheld[ends if name == "withheld target" else ends - 1])


def _draw_withheld_items(train: Sessions, training: TrainingCondition, seed: int) -> np.ndarray:
    """Return a mask [items]."""
    count = len(train.item_ids)
    return np.random.default_rng([seed, 2]).permutation(count) < max(1, round(training.withheld_fraction * count))
