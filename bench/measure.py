"""Checks and times every implementation of a case."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

from bench import memory, timing
from bench.benchmark_run import BASELINES, BenchmarkRun, is_supported
from bench.cases import CASES, Case
from fastsess.ops.runtime import backends


class Measurement(NamedTuple):
    case: Case
    backend: str  # the backend that `auto` selects, or else the first one timed
    seconds: dict[str, float]
    peak_bytes: dict[str, int]
    failures: dict[str, str]  # backends that failed their check, and so have no time
    compute_bound_seconds: float | None

    def get_speedup(self, baseline):
        """None unless both were timed."""
        if baseline in self.seconds and self.backend in self.seconds:
            return self.seconds[baseline] / self.seconds[self.backend]
        return None


def measure(run, implementations, matmul_rate, seconds_each, with_memory):
    case, failures = run.case, {}
    implementations = [name for name in implementations if is_supported(case, name)]
    backend_names = [name for name in implementations if name not in BASELINES]
    for name in backend_names:
        try:
            run.check(name)
        except AssertionError as error:
            failures[name] = str(error)
    calls = {name: run.create_step(name) for name in implementations if name not in failures}
    seconds = timing.time_interleaved(calls, run.device, seconds_each)
    peaks = _measure_peaks(run, calls) if with_memory and memory.is_measurable(run.device) else {}
    auto = backends.resolve_backend("auto", run.device, run.dtype, is_supported(case, "cuda"))
    compute_bound = case.flops and case.flops(**run.inputs) / matmul_rate
    backend = auto if auto in backend_names or not backend_names else backend_names[0]
    return Measurement(case, backend, seconds, peaks, failures, compute_bound)


def _measure_peaks(run, calls):
    if run.device == "cuda":
        return {name: memory.measure_peak_bytes(call, "cuda") for name, call in calls.items()}
    # malloc reuses freed pages without changing the RSS, so measure in a new process that unmaps every freed block.
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="16384", MALLOC_TRIM_THRESHOLD_="0"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_measure_cpu_peaks, CASES.index(run.case), run.dtype, run.size, list(calls)).result()


def _measure_cpu_peaks(case_index, dtype, size, implementations):
    run = BenchmarkRun(CASES[case_index], "cpu", dtype, size)
    return {name: memory.measure_peak_bytes(run.create_step(name), "cpu") for name in implementations}
