"""The training loop. It depends only on a network's loss and scores."""

import functools
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from fastsess.data.click_counts import ClickCounts
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.errors import DivergenceError
from fastsess.nn.next_item import NextItemModel
from fastsess.settings import Settings
from fastsess.settings.step_options import StepOptions
from fastsess.training.allocator import retain_freed_memory
from fastsess.training.checkpoint import CheckpointStore
from fastsess.training.distributed import init_process_group, wrap_data_parallel
from fastsess.training.loader import BatchLoader
from fastsess.training.optimizer import Optimizer
from fastsess.training.progress import ThroughputMeter, TrainingProgress
from fastsess.training.ranker_fit import fit_ranker
from fastsess.training.schedule import NEWEST, Schedule
from fastsess.training.static_step import STEPPERS
from fastsess.training.validation import validate

CHECKPOINT_INTERVAL = 120  # seconds, within an epoch
FINITE_CHECK_INTERVAL = 256  # steps; reading a GPU's loss synchronizes


@dataclass(frozen=True)
class TrainingData:
    examples: Prefixes  # oldest first
    held_out_from: int  # the index of the first validation example
    get_cooccurrence: Callable[[bool, int], Indices]  # (without the validation sessions, k) -> [items, k]
    get_counts: Callable[[bool], ClickCounts]  # (without the validation sessions) -> counts


class Trainer:
    def __init__(
        self,
        network: NextItemModel,
        settings: Settings,
        data: TrainingData,
        seed: int,
        progress: TrainingProgress,
        options: StepOptions,
        store: CheckpointStore | None = None,
    ) -> None:
        self.network, self.settings, self.data, self.seed = network, settings, data, seed
        self.progress, self.store = progress, store
        self.table = network.encoder.table.weight
        self.device = self.table.device
        self.rank, self.world_size = init_process_group(self.device)
        self.optimizer = Optimizer(network, self.table, settings)
        self.schedule = Schedule.start(settings, data.held_out_from < len(data.examples))
        self._get_counts = functools.cache(functools.partial(data.get_counts, True))
        self._get_cooccurrence = functools.lru_cache(maxsize=2)(data.get_cooccurrence)
        self.history: list[dict[str, Any]] = []
        self.best_state: dict[str, Tensor] = {}
        self.loss_sum = self.table.new_zeros((), dtype=torch.float64)  # over the epoch so far
        self.throughput = ThroughputMeter(self.device)
        self.stepper = STEPPERS[options.step_mode](
            network if self.world_size == 1 else wrap_data_parallel(network),
            network.encoder.table,
            self.optimizer,
            self.loss_sum,
            self._check_finite,
            seed,
            self.rank,
            options.precision,
        )

    def resume(self) -> bool:
        checkpoint = self.store and self.store.load()
        if not checkpoint:
            return False
        state, groups = checkpoint
        self.schedule, self.history = Schedule(**state["schedule"]), state["history"]
        self.loss_sum.fill_(state["loss_sum"])
        self.network.load_state_dict(groups["network"])
        self.optimizer.state = {name: tensor.to(self.device) for name, tensor in groups["optimiser"].items()}
        self.best_state = groups.get("best", {})
        return True

    def run(self, max_steps: int | None = None) -> None:
        """Train to the end of the schedule, or until the global step reaches `max_steps`."""
        with retain_freed_memory():
            self._run_epochs(max_steps)
            self._get_counts.cache_clear()  # still cached if `max_steps` ends the run in a stage that validates

    def _run_epochs(self, max_steps: int | None) -> None:
        schedule, get_loader = self.schedule, functools.lru_cache(maxsize=1)(self._create_loader)
        while not schedule.finished and (max_steps is None or schedule.steps < max_steps):
            start_time, loader = time.perf_counter(), get_loader(schedule.stage)
            if schedule.step == 0:
                self._start_epoch()
            self._take_steps(loader, max_steps)
            self._check_finite(*self.network.parameters())
            if is_epoch_complete := schedule.step == loader.step_count:
                examples, seconds = len(loader.examples), time.perf_counter() - start_time
                loss = float(self._all_reduce_mean(self.loss_sum)) / examples
                self._end_epoch({"examples": examples, "seconds": seconds, "loss": loss})
            if not schedule.finished:
                self._save_checkpoint()
            if is_epoch_complete:  # after the checkpoint, so that a callback's exception loses no epoch
                self.progress.run_callbacks(self.history[-1])

    def _select_examples(self, stage: str) -> Prefixes:
        boundary = self.data.held_out_from
        if stage == NEWEST:
            return self.data.examples.take(slice(boundary, None))
        return self.data.examples.take(slice(boundary if self.schedule.stage_holds_out(stage) else None))

    def _create_loader(self, stage: str) -> BatchLoader:
        return BatchLoader(
            self._select_examples(stage), len(self.table), self.settings, self.device, self.rank, self.world_size
        )

    def _start_epoch(self) -> None:
        self.loss_sum.zero_()
        boundary = self.data.held_out_from if self.schedule.holds_out else None
        self.network.encoder.backbone.set_training_prefixes(self.data.examples.take(slice(boundary)))
        get_cooccurrence = functools.partial(self._get_cooccurrence, self.schedule.holds_out)
        self.network.encoder.start_epoch(lambda k: torch.from_numpy(get_cooccurrence(k)))

    def _take_steps(self, loader: BatchLoader, max_steps: int | None) -> None:
        schedule = self.schedule
        example_counts = (len(self._select_examples(stage)) for stage in schedule.plan[schedule.epoch :])
        remaining_steps = sum(math.ceil(count / self.settings.batch_size) for count in example_counts)
        total_steps = min(schedule.steps - schedule.step + remaining_steps, max_steps or sys.maxsize)
        self.network.train()
        checkpoint_time = step_start_time = time.perf_counter()
        for size in self.stepper.run_epoch(loader, schedule):
            if (schedule.step + 1) % FINITE_CHECK_INTERVAL == 0:
                self._check_finite()
            schedule.step, schedule.steps = schedule.step + 1, schedule.steps + 1
            is_last_step = schedule.step == loader.step_count or schedule.steps == max_steps
            self.throughput.record_step(size, step_start_time, synchronize=is_last_step)
            if is_last_step:
                return
            self.progress.advance(
                schedule.epoch + 1, schedule.steps, total_steps, self.throughput.examples_per_second, size
            )
            if step_start_time - checkpoint_time > CHECKPOINT_INTERVAL:
                self._save_checkpoint()
                checkpoint_time = time.perf_counter()
            step_start_time = time.perf_counter()

    @torch.no_grad()
    def _end_epoch(self, metrics: dict[str, Any]) -> None:
        schedule, network, score = self.schedule, self.network.eval(), None
        row = {"epoch": schedule.epoch + 1, "stage": schedule.stage, "steps": schedule.steps} | metrics
        if schedule.holds_out:
            counts = self._get_counts() if self.settings.calibrate else None
            validation = validate(network, self._select_examples(NEWEST), self.settings.max_clicks, counts)
            row |= validation.metrics
            score = float(self._all_reduce_mean(validation.score))
        self.history.append(row | network.encoder.backbone.get_epoch_metrics(self.table))
        self.progress.log_epoch(self.history[-1])
        schedule.end_epoch(score)
        if score is None:
            return
        if schedule.holds_out and not schedule.stale:
            self.best_state = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        if not schedule.holds_out:
            self._get_cooccurrence.cache_clear()
            # Use the last epoch's network for both: it has trained about as long as the final one will.
            calibration = self._all_reduce_mean(validation.calibration).float()
            ranker = self._fit_ranker(calibration)
            self._get_counts.cache_clear()
            if schedule.stale:
                self.progress.log_message(f"early stopping: restoring epoch {schedule.epoch - schedule.stale}")
                network.load_state_dict(self.best_state)
            self.best_state = {}
            network.calibration.copy_(calibration)
            network.ranker = ranker

    def _fit_ranker(self, calibration: Tensor) -> Tensor | None:
        """The first process fits the ranker for all."""
        if (ranker := self.network.ranker) is None:
            return None
        if self.rank == 0:
            examples, max_clicks = self._select_examples(NEWEST), self.settings.max_clicks
            ranker = fit_ranker(self.network, examples, max_clicks, self._get_counts(), calibration, self.seed)
        if self.world_size > 1:
            distributed.broadcast(ranker, 0)
        return ranker

    def _all_reduce_mean(self, value: Tensor | float) -> Tensor:
        """Average over the processes, so that all of them stop at the same epoch."""
        total = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        if self.world_size > 1:
            distributed.all_reduce(total)
        return total / self.world_size

    def _check_finite(self, *tensors: Tensor) -> None:
        if math.isfinite(self.loss_sum) and all(math.isfinite(tensor.detach().sum()) for tensor in tensors):
            return
        magnitudes = {
            name: weights.detach().abs().max().nan_to_num(torch.inf)
            for name, weights in self.network.named_parameters()
        }
        name = max(magnitudes, key=lambda name: float(magnitudes[name]))
        raise DivergenceError(
            f"the loss or the weights became NaN or infinite by step {self.schedule.steps + 1}. The largest weights "
            f"are {name}, at {float(magnitudes[name]):.3g}; "
            f"try a lower learning_rate than {self.settings.learning_rate:g}"
        )

    def _save_checkpoint(self) -> None:
        if self.store is None or self.rank:
            return
        self._check_finite(*self.network.parameters())
        state = {"schedule": asdict(self.schedule), "history": self.history, "loss_sum": float(self.loss_sum)}
        self.store.save(
            state, {"network": self.network.state_dict(), "optimiser": self.optimizer.state, "best": self.best_state}
        )
        self.store.write_history(self.history)
