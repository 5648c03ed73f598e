"""Times the training step of every model and recipe, batch assembly and optimizer included, in a process for each.

Under `paper`, AttrGAU and EGDLTP-CCL are also timed as padded PyTorch that is itself compiled and captured.
"""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path

import torch

import fastsess
from bench import timing
from bench.benchmark_run import DEFAULT_DEVICE
from bench.steps import MODELS, StepBenchmark, generate_dataset
from bench.workers import run_jobs
from fastsess.data.synthetic import generate_shop

STEP_COUNT = 300 if DEFAULT_DEVICE == "cuda" else 2
WARM_UP_STEP_COUNT = 3


def _read_data(directory):
    if directory is not None:
        return fastsess.read_sessions(directory), fastsess.read_attributes(directory / "items.csv")
    return generate_dataset() if DEFAULT_DEVICE == "cuda" else generate_shop(400, 60)


def _measure_step_seconds(take_step):
    timing.synchronize(DEFAULT_DEVICE)
    start = time.perf_counter()
    for _ in range(STEP_COUNT):
        take_step()
    timing.synchronize(DEFAULT_DEVICE)
    return (time.perf_counter() - start) / STEP_COUNT


def _time_model(scheduler, model, recipe, variant, directory):
    if DEFAULT_DEVICE == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
    steps = StepBenchmark(model, recipe, *_read_data(directory))
    take_step = steps.compile_padded_step() if variant == "padded" else steps.create_step(variant)
    for _ in range(WARM_UP_STEP_COUNT):
        take_step()
    if variant == "padded" and DEFAULT_DEVICE == "cuda":
        take_step = timing.capture_graph(take_step, 1)
    label = f"{model.label}, {recipe}, {variant}"
    timing.synchronize(DEFAULT_DEVICE)
    with scheduler.acquire():
        seconds = _measure_step_seconds(take_step)
    print(
        f"{label}: {1e6 * seconds:,.0f} µs a step, {steps.fitted_model.settings.batch_size / seconds:,.0f} examples/s"
    )
    with scheduler.lock:
        print(
            f"{label}: {timing.format_kernel_times(timing.profile_kernels(take_step, DEFAULT_DEVICE), 40)}", flush=True
        )
    return True


def main():
    parser = argparse.ArgumentParser("python -m bench.gpu_steps", description=__doc__)
    parser.add_argument("--data", type=Path, help="a split directory with items.csv (default: generated data)")
    parser.add_argument("--compile-timeout", type=int, default=110, metavar="SECONDS")
    options = parser.parse_args()
    jobs = [(model, recipe, "float32") for model, recipe in itertools.product(MODELS, ("fast", "paper"))]
    jobs += [(MODELS[0], "fast", "bfloat16"), *((model, "paper", "padded") for model in MODELS[-2:])]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    jobs = [(*job, options.data) for job in (jobs if DEFAULT_DEVICE == "cuda" else [jobs[0], *jobs[-2:]])]
    return 0 if run_jobs(_time_model, jobs, options.compile_timeout) else 1


if __name__ == "__main__":
    sys.exit(main())
