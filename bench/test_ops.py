"""Every op under pytest-benchmark: `pytest bench/test_ops.py -k "topk and not compiled"`."""

import functools

import pytest
import torch

from bench import memory, timing
from bench.benchmark_run import BASELINES, DEFAULT_DEVICE, BenchmarkRun, is_supported, list_backend_names
from bench.cases import CASES, Size

BACKENDS = list_backend_names(DEFAULT_DEVICE, torch.float32)
BY_OP = {case.op: case for case in CASES}
# Implementations of one case run consecutively, and share its inputs and expected results.
get_run = functools.lru_cache(maxsize=1)(BenchmarkRun)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [(case, name) for case in CASES for name in (*BASELINES, *BACKENDS) if is_supported(case, name)],
    ids=lambda value: str(value).replace(":", "_"),
)
def test_speed(benchmark, case, implementation):
    run = get_run(case)
    if implementation not in BASELINES:
        run.check(implementation)
    call = run.create_step(implementation)
    benchmark.group = f"{case}: {case.describe()}"
    benchmark(lambda: (call(), timing.synchronize(DEFAULT_DEVICE)))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "cuda"])
def test_diffusion_attention_memory_overhead_is_at_most_10_percent(backend):
    if not memory.is_measurable(DEFAULT_DEVICE):
        pytest.skip("this system cannot reset a process's peak memory")
    run = get_run(BY_OP["diffusion_attention"], size=Size(item_count=1_000_000))
    table_bytes = run.inputs["q"].nbytes
    input_bytes, output_bytes = 3 * table_bytes, 4 * table_bytes  # q, k and v; the output and three gradients
    assert input_bytes + memory.measure_peak_bytes(run.create_step(backend), DEFAULT_DEVICE) <= 1.1 * (
        input_bytes + output_bytes
    )
