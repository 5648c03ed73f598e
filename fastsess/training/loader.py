"""The batches of an epoch, with their sampled negatives. They depend on the seed alone, never on the model."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from fastsess.batching.batch import Batch, TrainingBatch, to_device
from fastsess.batching.host import build_session_graphs, compute_log_gaps
from fastsess.data.ids import Indices
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.prefixes import Prefixes
from fastsess.ops.sampled_softmax import UNSAMPLED_LOG_WEIGHT
from fastsess.settings import Settings


def _count_spanning_examples(examples: Prefixes, item_count: int, max_clicks: int) -> NDArray[np.floating]:
    """[items]: the number of examples that have the item as a click or as the target."""
    # A click adds its item to the examples that span it but not the item's previous click. Starts and ends are
    # both sorted, so those examples are one contiguous range.
    starts, clicks = examples.get_truncated_starts(max_clicks), examples.clicks
    # [c]: the number of examples that start, or end, before click c
    started_counts = lengths_to_offsets(np.bincount(starts, minlength=len(clicks)))
    ended_counts = lengths_to_offsets(np.bincount(examples.ends, minlength=len(clicks)))
    first_examples = np.maximum(started_counts[examples.find_previous_clicks() + 1], ended_counts[:-1])
    example_counts = started_counts[1:] - first_examples
    return np.bincount(clicks, np.maximum(example_counts, 0), item_count)


class NegativeSampler:
    """A step's candidates: its targets, negatives drawn in proportion to √popularity, and its sessions' items.

    Without `session_negatives`, a session's items are candidates for that session alone.
    """

    def __init__(self, examples: Prefixes, item_count: int, settings: Settings, batch_size: float) -> None:
        target_counts = np.bincount(examples.targets, minlength=item_count)
        example_counts = (
            _count_spanning_examples(examples, item_count, settings.max_clicks)
            if settings.session_negatives
            else target_counts
        )
        frequency = example_counts / len(examples)
        weight = np.sqrt(np.maximum(target_counts, 1))
        self.negative_count, self.boundaries = settings.negatives, np.cumsum(weight / weight.sum())[:-1]
        draw_probability = np.minimum(1, self.negative_count * weight / weight.sum())
        exclusion_probability = (1 - frequency) ** batch_size * (1 - draw_probability)
        self.log_weights = -np.log1p(-exclusion_probability).astype(np.float32)

    def draw_quantiles(self, seed: list[int]) -> NDArray[np.float64]:
        """Stratified sampling: one draw per equal-probability stratum, which gives fewer duplicates."""
        count = self.negative_count
        return (np.arange(count) + np.random.default_rng(seed).random(count)) / count

    def draw_negatives(self, seed: list[int]) -> Indices:
        return np.searchsorted(self.boundaries, self.draw_quantiles(seed))


class BatchLoader:
    """Process `rank` of `world_size` gets one shard of each batch."""

    def __init__(
        self,
        examples: Prefixes,
        item_count: int,
        settings: Settings,
        device: torch.device,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.examples, self.settings, self.device = examples, settings, device
        self.rank, self.world_size = rank, world_size
        self.step_count = math.ceil(len(examples) / settings.batch_size)
        is_sampled = 0 < settings.negatives < item_count
        self.sampler = (
            NegativeSampler(examples, item_count, settings, settings.batch_size / world_size) if is_sampled else None
        )
        self._item_rows = np.zeros(item_count, np.int64)

    def shuffle(self, seed: int, epoch: int) -> Indices:
        return np.random.default_rng([seed, epoch]).permutation(len(self.examples))

    def get_batch(self, order: Indices, seed: int, epoch: int, step: int) -> tuple[TrainingBatch, float, int]:
        """Return this process's shard of a step, the weight of its loss, and the global batch size."""
        indices = order[step * self.settings.batch_size :][: self.settings.batch_size]
        shard = indices[self.rank :: self.world_size]
        # A process with no example still joins the gradient all-reduce, with weight 0.
        training_batch = self._build_batch(
            self.examples.take(shard if len(shard) else indices[:1]), [seed, epoch, step, self.rank]
        )
        return training_batch, len(shard) * self.world_size / len(indices), len(indices)

    def iter_epoch(self, seed: int, epoch: int, first_step: int = 0) -> Iterator[tuple[TrainingBatch, float, int]]:
        order = self.shuffle(seed, epoch)
        return (self.get_batch(order, seed, epoch, step) for step in range(first_step, self.step_count))

    def _build_batch(self, examples: Prefixes, seed: list[int]) -> TrainingBatch:
        graphs = build_session_graphs(
            examples.clicks, examples.get_truncated_starts(self.settings.max_clicks), examples.ends
        )
        gaps = None if examples.times is None else compute_log_gaps(examples.times, examples.ends, graphs)
        batch, targets = Batch.from_graphs(graphs, gaps, self.device), examples.targets
        item_groups = [graphs.node_item]
        if self.sampler is not None:
            item_groups += [targets, self.sampler.draw_negatives(seed)]
        items = np.sort(np.concatenate(item_groups))
        items = items[np.append(True, items[1:] != items[:-1])]
        self._item_rows[items] = np.arange(len(items))
        arrays = [items, self._item_rows[graphs.node_item], targets]
        if self.sampler is not None:
            log_weights = self.sampler.log_weights[items]
            if not self.settings.session_negatives:
                is_sampled = np.zeros(len(items), bool)
                is_sampled[self._item_rows[np.concatenate(item_groups[1:])]] = True
                log_weights[~is_sampled] = UNSAMPLED_LOG_WEIGHT
            arrays[2:] = self._item_rows[targets], log_weights
        device_items, node_row, device_targets, *rest = (to_device(array, self.device) for array in arrays)
        return TrainingBatch(batch, device_items, node_row, device_targets, rest[0] if rest else None)
