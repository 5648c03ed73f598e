"""The training step on fixed-shape buffers, which reads no value back, and its capture as a CUDA graph."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from fastsess.ops.runtime.dispatch import Kernel
from fastsess.training.eager_step import EagerStepper
from fastsess.training.loader import BatchLoader
from fastsess.training.schedule import Schedule
from fastsess.training.step_inputs import StepInputs


@dataclass(eq=False)
class StaticStepper(EagerStepper):
    inputs: StepInputs | None = field(default=None, init=False)

    def run_epoch(self, loader: BatchLoader, schedule: Schedule) -> Iterator[int]:
        if self.inputs is None or self.inputs.loader is not loader:
            self.inputs = StepInputs(loader, self.optimizer, self.seed)
        order = loader.shuffle(self.seed, schedule.epoch)
        for size, fits in self.inputs.load_steps(order, schedule):
            if fits:
                self._seed_generator(schedule)
                self._take_static_step(self.inputs, size)
            else:
                training_batch = loader.get_batch(order, self.seed, schedule.epoch, schedule.step)
                self._take_eager_step(*training_batch, schedule, loader.step_count)
            yield size

    def _take_static_step(self, inputs: StepInputs, size: int) -> None:
        with self.table.record_lookups() as lookups:
            self._accumulate_gradients(inputs.get_batch(size), 1, size)
        self.optimizer.step(inputs.get_scalars(), lookups)


@dataclass(eq=False)
class GraphStepper(StaticStepper):
    """Captures once per epoch, since the start of an epoch may replace a model's item graphs.

    An epoch's first step is not captured: it compiles and checks the kernels, and moves lazy state to the device.
    Nor is a last, smaller batch, nor a step that needs a kernel's PyTorch fallback, which may read values back.
    """

    graph: torch.cuda.CUDAGraph | None = field(default=None, init=False)
    can_capture: bool = field(default=False, init=False)
    is_captured: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.stream = torch.cuda.Stream(self.loss_sum.device)  # the default stream cannot be captured

    def run_epoch(self, loader: BatchLoader, schedule: Schedule) -> Iterator[int]:
        self.can_capture = self.is_captured = False
        return super().run_epoch(loader, schedule)

    def _take_static_step(self, inputs: StepInputs, size: int) -> None:
        if not self.can_capture or size != inputs.batch_size:
            fallback_call_count = Kernel.fallback_call_count
            with self._use_side_stream():
                super()._take_static_step(inputs, size)
            self.can_capture = Kernel.fallback_call_count == fallback_call_count
            return
        if self.graph is None or not self.is_captured:
            graph = torch.cuda.CUDAGraph()
            with self._use_side_stream():
                # `torch.cuda.graph` would also synchronize and empty the allocator's cache.
                graph.capture_begin(
                    None if self.graph is None else self.graph.pool(), capture_error_mode="thread_local"
                )
                try:
                    super()._take_static_step(inputs, size)
                finally:
                    graph.capture_end()
            self.graph, self.is_captured = graph, True
        self.graph.replay()

    @contextlib.contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            yield
        current.wait_stream(self.stream)


STEPPERS = {"eager": EagerStepper, "static": StaticStepper, "graph": GraphStepper}
