"""Times the kernels of cross-entropy and top-k under several tile shapes, in a process for each.

With no GPU, small inputs run in Triton's interpreter.
"""

import importlib
import itertools
import os
import sys

from bench import timing
from bench.benchmark_run import DEFAULT_DEVICE
from bench.gpu_ops import PAPER_BATCH_SIZE, create_run, get_check_failure
from bench.workers import run_jobs

# Each is (rows, items, warps, stages, programs per processor); see `HOPPER_SHAPES` in kernels/scores.py.
_ROW_SWEEPS = [(128, 64, 8, 2, 1), (64, 64, 4, 2, 2), (64, 32, 4, 3, 2), (128, 128, 8, 2, 1)]
_ITEM_SWEEPS = [(64, 128, 8, 2, 1), (64, 64, 4, 2, 2), (32, 128, 8, 3, 1), (32, 64, 4, 2, 2)]
_TRAINING = [{"softmax": rows, "item_grad": items} for rows, items in zip(_ROW_SWEEPS, _ITEM_SWEEPS, strict=True)]
_RANKING = [{"ranking": shape} for shape in [(128, 64, 8, 2, 2), (64, 64, 4, 2, 2), (128, 128, 8, 2, 1)]]
# (op, dtype, sizes, tile shapes by sweep). Sizes share their compiled kernels.
VARIANTS = [
    *(("linear_cross_entropy", "float32", [None, PAPER_BATCH_SIZE], shapes) for shapes in _TRAINING),
    *(("linear_cross_entropy", "bfloat16", [None], shapes) for shapes in _TRAINING),
    *(("topk", dtype_name, [None], shapes) for dtype_name in ("float32", "bfloat16") for shapes in _RANKING),
]


def _time_variant(scheduler, op, dtype_name, sizes, shapes):
    scores = importlib.import_module("fastsess.kernels.scores")
    for (sweep, shape), plane_count in itertools.product(shapes.items(), (1, 2)):
        scores.HOPPER_SHAPES[sweep, plane_count] = scores.TileShape(*shape)
    runs = [create_run(op, dtype_name, size) for size in sizes]
    failures = [failure for run in runs if (failure := get_check_failure(run, "triton"))]
    calls, lines = [run.create_step("triton") for run in runs], [f"{op} {dtype_name} {shapes}"]
    timing.profile_kernels(calls[0], DEFAULT_DEVICE, call_count=1)  # starts the profiler, which is slow
    with scheduler.acquire():
        for run, call in zip(runs, calls, strict=True):
            times = timing.format_kernel_times(timing.profile_kernels(call, DEFAULT_DEVICE), max_kernels=4)
            lines.append(f"{run.case.describe(run.size)}: {times}")
        print("\n    ".join([*lines, *(f"FAILED ITS CHECK: {failure}" for failure in failures)]), flush=True)
    return not failures


def main():
    if DEFAULT_DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    return 0 if run_jobs(_time_variant, VARIANTS if DEFAULT_DEVICE == "cuda" else VARIANTS[:1], 35) else 1


if __name__ == "__main__":
    sys.exit(main())
