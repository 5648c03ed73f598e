"""Everything that varies between fixed-shape steps, in one device buffer whose address never changes."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsess.batching.batch import Batch, TrainingBatch, to_device
from fastsess.batching.device import Capacity, assemble_candidates, assemble_graphs
from fastsess.data.ids import Indices
from fastsess.ops.cross_entropy import IGNORE_INDEX
from fastsess.ops.graph import Csr, SparseGraph
from fastsess.ops.repeat_rows import get_repeat_rows
from fastsess.training.loader import BatchLoader
from fastsess.training.optimizer import Optimizer, StepScalars
from fastsess.training.schedule import Schedule

CHUNK_SIZE = 1 << 20  # clicks and negatives that are assembled at once, at about 300 bytes each
ALIGNMENT = 16  # bytes, for vector loads


class StepInputs:
    """The clicks stay on the device. The host sends the example indices and random numbers of a chunk of steps."""

    def __init__(self, loader: BatchLoader, optimizer: Optimizer, seed: int) -> None:
        self.loader, self.optimizer, self.seed = loader, optimizer, seed
        examples, settings, sampler, device = loader.examples, loader.settings, loader.sampler, loader.device
        self.starts = examples.get_truncated_starts(settings.max_clicks)
        self.lengths = examples.ends - self.starts
        self.batch_size = min(settings.batch_size, len(examples))
        self.capacity = Capacity.estimate(self.lengths, self.batch_size, settings.max_clicks)
        self.clicks = to_device(examples.clicks, device)
        self.times = None if examples.times is None else to_device(examples.times, device)
        self.boundaries = None if sampler is None else to_device(sampler.boundaries, device)
        self.log_weights = None if sampler is None else to_device(sampler.log_weights, device)
        self.buffer = self.clicks.new_empty(0, dtype=torch.uint8)
        self.views: dict[str, Tensor] = {}

    def load_steps(self, order: Indices, schedule: Schedule) -> Iterator[tuple[int, bool]]:
        """Copies each remaining step of the epoch into the buffer. Yields its batch size, and whether it fits."""
        negative_count = 0 if self.loader.sampler is None else self.loader.sampler.negative_count
        chunk_steps = max(1, CHUNK_SIZE // (self.capacity.click_count + negative_count))
        for first in range(schedule.step, self.loader.step_count, chunk_steps):
            steps = range(first, min(first + chunk_steps, self.loader.step_count))
            tensors, sizes, fits = self._assemble_batches(order, schedule.epoch, steps)
            rows = self._pack(tensors | self._assemble_scalars(schedule, steps))
            for row, size, row_fits in zip(rows, sizes, fits, strict=True):
                self.buffer.copy_(row)
                yield size, row_fits

    def get_batch(self, size: int) -> TrainingBatch:
        views, node_count = self.views, self.capacity.click_count
        transposed = views["transposed_columns"], views["transposed_weights"]
        tensors: dict[str, Any] = {field.name: views[field.name] for field in fields(Batch) if field.name in views}
        tensors.setdefault("gaps", None)
        batch = Batch(
            **tensors,
            graph=SparseGraph(
                Csr(views["edge_offsets"], views["edge_nodes"], views["edge_weights"]),
                (2 * node_count, node_count),
                Csr(views["transposed_node_offsets"], *transposed),
            ),
            length_bounds=self.capacity.get_length_bounds(),
            directed_transpose=Csr(views["transposed_row_offsets"], *transposed),
        )
        candidates = views["items"], views["node_row"], views["targets"], views.get("log_weights")
        return TrainingBatch(batch, *candidates, views["progress"], len(batch) - size)

    def get_scalars(self) -> StepScalars:
        return StepScalars(*(self.views[name] for name in StepScalars._fields))

    def _assemble_batches(
        self, order: Indices, epoch: int, steps: range
    ) -> tuple[dict[str, Tensor], list[int], list[bool]]:
        loader, slots = self.loader, np.arange(self.capacity.session_count)
        positions = np.array(steps)[:, None] * self.batch_size + slots  # [K, S] in `order`
        is_real = (slots < self.batch_size) & (positions < len(order))
        examples = order[positions * is_real]
        lengths, fits = self.capacity.pad_lengths(self.lengths[examples] * is_real)
        targets = np.where(is_real & fits[:, None], loader.examples.targets[examples], IGNORE_INDEX)
        prefixes = to_device(np.stack([self.starts[examples], lengths, targets]), loader.device)
        tensors = assemble_graphs(self.clicks, self.times, prefixes, self.capacity.click_count)
        tensors["repeat_rows"] = get_repeat_rows(tensors)
        negatives = None
        if loader.sampler is not None and self.boundaries is not None:
            quantiles = np.stack([loader.sampler.draw_quantiles([self.seed, epoch, step, 0]) for step in steps])
            negatives = torch.searchsorted(self.boundaries, to_device(quantiles, loader.device))
        tensors |= assemble_candidates(
            tensors["node_item"], prefixes[2], negatives, self.log_weights, loader.settings.session_negatives
        )
        return tensors, is_real.sum(1).tolist(), fits.tolist()

    def _assemble_scalars(self, schedule: Schedule, steps: range) -> dict[str, Tensor]:
        step_count, first_number = self.loader.step_count, schedule.steps - schedule.step
        states = [replace(schedule, step=step, steps=first_number + step) for step in steps]
        get_scalars = self.optimizer.get_scalars
        rows = [(*get_scalars(s.steps + 1, s.get_lr_scale(step_count)), s.get_progress(step_count)) for s in states]
        columns = to_device(np.array(rows), self.loader.device).T
        dtypes = torch.int64, torch.float32, torch.float32, torch.float64
        names = *StepScalars._fields, "progress"
        return {name: column.to(dtype) for name, column, dtype in zip(names, columns, dtypes, strict=True)}

    def _pack(self, tensors: dict[str, Tensor]) -> Tensor:
        """[K, bytes]: one row for each step. The first call allocates the buffer."""
        byte_counts = (ALIGNMENT * math.ceil(tensor[0].nbytes / ALIGNMENT) for tensor in tensors.values())
        offsets = np.cumsum([0, *byte_counts]).tolist()
        rows = self.clicks.new_empty(len(tensors["items"]), offsets[-1], dtype=torch.uint8)
        if not self.views:
            self.buffer = torch.empty_like(rows[0])
        for (name, tensor), offset in zip(tensors.items(), offsets, strict=False):
            span = slice(offset, offset + tensor[0].nbytes)
            rows[:, span].view(tensor.dtype).copy_(tensor.reshape(len(rows), -1))
            if name not in self.views:
                self.views[name] = self.buffer[span].view(tensor.dtype).view(tensor.shape[1:])
        return rows
