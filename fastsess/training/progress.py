"""Progress on standard error: a progress bar on a terminal, or periodic lines in a log."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fastsess.training.callbacks import EpochCallback
from fastsess.training.schedule import NEWEST

LOG_INTERVAL = 20  # seconds
WARM_UP_STEPS = 5


class ThroughputMeter:
    """Times steps, batch assembly and optimizer included. The first `WARM_UP_STEPS` compile, and are excluded."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.steps, self.examples, self.seconds = device, 0, 0, 0.0

    @property
    def examples_per_second(self) -> float:
        """0 until a step has been timed."""
        return self.examples / self.seconds if self.examples else 0.0

    def record_step(self, examples: int, start_time: float, synchronize: bool) -> None:
        """`start_time` is from `time.perf_counter()`. `synchronize` waits for a GPU's queued work first."""
        self.steps += 1
        if self.device.type == "cuda" and (synchronize or self.steps == WARM_UP_STEPS):
            torch.cuda.synchronize(self.device)
        if self.steps > WARM_UP_STEPS:
            self.examples += examples
            self.seconds += time.perf_counter() - start_time


class TrainingProgress:
    def __init__(self, show: bool, callbacks: Sequence[EpochCallback] = ()) -> None:
        self.callbacks = callbacks
        self.console = Console(stderr=True, quiet=not show, markup=False, highlight=False, soft_wrap=True)
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TextColumn("{task.fields[status]}"),
            console=self.console,
            transient=True,
            auto_refresh=False,  # a refreshing thread would compete with the kernels for cores
            disable=not (show and self.console.is_terminal),
        )
        self.task = self.bar.add_task("", total=1, status="")
        self.last_update_time, self.compiled_count = time.monotonic(), 0

    def __enter__(self) -> "TrainingProgress":
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def log_message(self, message: str) -> None:
        self.console.print(message)

    def report_compilation(self, kernel_name: str) -> None:
        if not self.compiled_count:
            self.log_message("compiling and checking GPU kernels; later runs reuse them")
        self.compiled_count += 1
        self.bar.update(
            self.task, description="compiling", status=f"{self.compiled_count}: {kernel_name}", refresh=True
        )

    def advance(self, epoch: int, step: int, total_steps: int, throughput: float, batch_size: int) -> None:
        """`throughput` is in examples per second, or 0 while unknown."""
        if not throughput or time.monotonic() - self.last_update_time < (LOG_INTERVAL if self.bar.disable else 0.2):
            return
        self.last_update_time = time.monotonic()
        remaining = timedelta(seconds=round((total_steps - step) * batch_size / throughput))
        status = f"{throughput:,.0f} examples/s, at most {remaining} left"
        if self.bar.disable:
            bar = "#" * (24 * step // total_steps)
            self.log_message(f"epoch {epoch} [{bar:.<24}] {step / total_steps:.0%} {status}")
        else:
            self.bar.update(
                self.task, description=f"epoch {epoch}", completed=step / total_steps, status=status, refresh=True
            )

    def run_callbacks(self, row: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback(dict(row))

    def log_epoch(self, row: dict[str, Any]) -> None:
        validation = "" if "hr@20" not in row else f", validation HR@20 {row['hr@20']:.2%} MRR@20 {row['mrr@20']:.2%}"
        summary = f"{row['examples']:,} examples in {row['seconds']:.1f} s"
        label = "fine-tuning on the newest sessions" if row["stage"] == NEWEST else f"epoch {row['epoch']}"
        self.log_message(f"{label}: {summary}, loss {row['loss']:.4f}{validation}")
        self.last_update_time = time.monotonic()
