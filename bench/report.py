"""Times every op against naive, eager and compiled PyTorch.

A full run rewrites the tables in docs/benchmarks.md and its plot. A partial run only prints, unless it is
given --out. The exit status is 1 if a backend fails its check, or if the sweep finds `auto` slow.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from bench import tables, timing
from bench.benchmark_run import BASELINES, DEFAULT_DEVICE, BenchmarkRun, list_backend_names
from bench.cases import CASES
from bench.measure import measure
from bench.sweep import sweep

DOCS = Path(__file__).parent.parent / "docs"


def _create_parser():
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    add = parser.add_argument
    add("--ops", nargs="+", choices=[case.op for case in CASES], metavar="OP", help="only these ops")
    add("--backends", nargs="+", metavar="NAME", help="only these backends, such as auto, torch or cpp:avx2")
    add("--skip", nargs="+", choices=["naive", "compiled", "memory"], default=[], help="leave these out")
    add("--quick", action="store_true", help="only auto against eager, with no memory measurements")
    add("--sweep", action="store_true", help="list the sizes where auto is over 10%% slower than the fallback")
    add("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--seconds", type=float, default=1.0, help="measurement time per implementation (default 1)")
    add("--out", type=Path, help="the directory for benchmarks.md and benchmarks.png")
    return parser


def _write_report(output_directory, text, measurements, device):
    output_directory.mkdir(parents=True, exist_ok=True)
    if importlib.util.find_spec("matplotlib"):
        importlib.import_module("bench.plot").save_plot(
            measurements, tables.format_hardware(device), output_directory / "benchmarks.png"
        )
        text += "\n\n![Speed-up of each op](benchmarks.png)"
    tables.write_between_markers(output_directory / "benchmarks.md", text)


def _run_report(options, cases, dtype):
    skipped = ["naive", "compiled", "memory"] if options.quick else options.skip
    backend_names = options.backends or (["auto"] if options.quick else list_backend_names(options.device, dtype))
    implementations = [name for name in BASELINES if name not in skipped] + backend_names
    rate = timing.measure_matmul_rate(options.device, dtype)
    measurements = []
    for case in cases:
        measurement = measure(
            BenchmarkRun(case, options.device, dtype), implementations, rate, options.seconds, "memory" not in skipped
        )
        measurements.append(measurement)
        times = ", ".join(f"{name} {tables.format_milliseconds(measurement, name)}" for name in implementations)
        failures = map(": ".join, measurement.failures.items())
        print(f"{case}, ms: {times}", *failures, sep="\n  ", file=sys.stderr, flush=True)

    text = tables.format_markdown(measurements, implementations, tables.format_environment(options.device, dtype, rate))
    partial = options.ops or options.backends or skipped
    if output_directory := options.out or (None if partial else DOCS):
        _write_report(output_directory, text, measurements, options.device)
    print(text)
    return not any(measurement.failures for measurement in measurements)


def main(arguments=None):
    options = _create_parser().parse_args(arguments)
    cases = [case for case in CASES if not options.ops or case.op in options.ops]
    dtype = getattr(torch, options.dtype)
    if not options.sweep:
        return 0 if _run_report(options, cases, dtype) else 1
    slow = sweep(cases, options.device, dtype)
    print(f"\nSizes where auto is more than 10% slower than the fallback: {len(slow)}", *slow, sep="\n")
    return 1 if slow else 0


if __name__ == "__main__":
    sys.exit(main())
