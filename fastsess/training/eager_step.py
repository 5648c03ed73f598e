"""The training step on a variable-shape batch that is built on the host."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastsess.batching.batch import TrainingBatch
from fastsess.nn.item_table import ItemTable
from fastsess.training.loader import BatchLoader
from fastsess.training.optimizer import Optimizer
from fastsess.training.schedule import Schedule


@dataclass(eq=False)
class EagerStepper:
    compute_loss: Callable[[TrainingBatch], Tensor]
    table: ItemTable
    optimizer: Optimizer
    loss_sum: Tensor  # accumulates each batch's loss times its size
    check_finite: Callable[[], None]  # called before the update on a CPU, where reading the loss costs nothing
    seed: int
    rank: int
    precision: str

    def run_epoch(self, loader: BatchLoader, schedule: Schedule) -> Iterator[int]:
        """Takes the epoch's remaining steps. Yields each batch's size, for the caller to advance `schedule`."""
        for training_batch, weight, size in loader.iter_epoch(self.seed, schedule.epoch, schedule.step):
            self._take_eager_step(training_batch, weight, size, schedule, loader.step_count)
            yield size

    def _take_eager_step(
        self, training_batch: TrainingBatch, weight: float, size: int, schedule: Schedule, step_count: int
    ) -> None:
        self._seed_generator(schedule)
        training_batch = training_batch._replace(progress=schedule.get_progress(step_count))
        # DistributedDataParallel expects a dense gradient, and a GPU's row update takes its scalars from the device.
        is_row_wise = self.loss_sum.is_cpu and not isinstance(self.compute_loss, DistributedDataParallel)
        with contextlib.ExitStack() as stack:
            lookups = stack.enter_context(self.table.record_lookups()) if is_row_wise else []
            self._accumulate_gradients(training_batch, weight, size)
        if self.loss_sum.is_cpu:
            self.check_finite()
        self.optimizer.step(self.optimizer.get_scalars(schedule.steps + 1, schedule.get_lr_scale(step_count)), lookups)

    def _seed_generator(self, schedule: Schedule) -> None:
        """A step's dropout depends on its number alone, so a resumed run needs no generator's state."""
        device = self.loss_sum.device
        generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        generator.manual_seed(hash((self.seed, schedule.steps, self.rank)) % 2**63)

    def _accumulate_gradients(self, training_batch: TrainingBatch, weight: float, size: int) -> None:
        enabled = self.precision == "bfloat16"
        with torch.autocast(self.loss_sum.device.type, torch.bfloat16, enabled, cache_enabled=False):
            loss = self.compute_loss(training_batch)
        (loss if weight == 1 else loss * weight).backward()
        self.loss_sum.add_(loss.detach(), alpha=weight * size)
