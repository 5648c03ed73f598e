"""Times the seven main ops against eager PyTorch and torch.compile, in a process for each op and dtype.

Each is timed as called from Python, which includes the host's time, and as a CUDA graph, which does not. With no GPU,
small inputs run on the CPU.
"""

import argparse
import itertools
import os
import sys

import torch

from bench import timing
from bench.benchmark_run import DEFAULT_DEVICE, BenchmarkRun, is_supported
from bench.cases import CASES, Size
from bench.workers import run_jobs

CASES_BY_OP = {case.op: case for case in CASES}
MAIN_OPS = [
    "propagate",
    "diffusion_attention",
    "patch_transformer",
    "uniformity",
    "info_nce",
    "linear_cross_entropy",
    "topk",
]
PAPER_BATCH_SIZE = Size(batch=112)  # SR-GNN's batch of 100, padded
CPU_SIZE = Size(batch=23, item_count=50, width=10)
_CALLS_PER_GRAPH = 4


def create_run(op, dtype_name, size):
    if DEFAULT_DEVICE == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
    size = size if DEFAULT_DEVICE == "cuda" else CPU_SIZE
    return BenchmarkRun(CASES_BY_OP[op], DEFAULT_DEVICE, getattr(torch, dtype_name), size)


def get_check_failure(run, backend="auto"):
    """The message of a failed comparison with the reference, or None."""
    try:
        run.check(backend)
    except AssertionError as error:
        return str(error)
    return None


def _format_times(seconds, call_count=1):
    baseline = min(time for name, time in seconds.items() if name in ("eager", "compiled"))
    times = " ".join(f"{name} {1e6 * time / call_count:.0f}" for name, time in seconds.items())
    return f"{times} = {baseline / seconds['auto']:.2f}×"


def _time_op(scheduler, op, dtype_name, size):
    run = create_run(op, dtype_name, size)
    label = f"{op} {dtype_name}{f' batch {size.batch}' if size else ''}"
    if failure := get_check_failure(run):
        print(f"{label} FAILED ITS CHECK, so its times do not count: {failure}", flush=True)
    names = ["auto", "eager", "compiled", *(["triton"] if op == "propagate" and run.device == "cuda" else [])]
    calls = {name: run.create_step(name) for name in names if is_supported(run.case, name)}
    for call in calls.values():
        call()
    timing.synchronize(run.device)
    with scheduler.acquire():
        line = f"{label}: called {_format_times(timing.time_interleaved(calls, run.device, 0.05))}"
        try:
            if run.device == "cuda":
                replays = {name: timing.capture_graph(call, _CALLS_PER_GRAPH) for name, call in calls.items()}
                line += f"; graph {_format_times(timing.time_interleaved(replays, 'cuda', 0.03), _CALLS_PER_GRAPH)}"
        finally:
            print(line, flush=True)
    # The profiler slows every later launch of its process, so it comes last.
    print(f"{label}: {timing.format_kernel_times(timing.profile_kernels(calls['auto'], run.device))}", flush=True)
    return not failure


def main():
    parser = argparse.ArgumentParser("python -m bench.gpu_ops", description=__doc__)
    default_ops = MAIN_OPS if DEFAULT_DEVICE == "cuda" else MAIN_OPS[-1:]
    parser.add_argument("--ops", nargs="+", choices=CASES_BY_OP, default=default_ops, metavar="OP")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], metavar="DTYPE")
    options = parser.parse_args()
    jobs = list(itertools.product(options.ops, options.dtypes, [None]))
    if "linear_cross_entropy" in options.ops:
        jobs.append(("linear_cross_entropy", "float32", PAPER_BATCH_SIZE))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs fill the cores already
    print("Microseconds per call, and the speed-up over the faster of eager and compiled", flush=True)
    return 0 if run_jobs(_time_op, jobs, compile_timeout=45) else 1


if __name__ == "__main__":
    sys.exit(main())
