"""Measurements as Markdown."""

import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from bench.benchmark_run import BASELINES

MISSING = "–"


def format_hardware(device):
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, float32 matmul precision {torch.get_float32_matmul_precision()!r}"
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return f"{name}, {torch.get_num_threads()} threads"


def format_environment(device, dtype, matmul_rate):
    packages = ["fastsess", "torch", "triton"] if device == "cuda" else ["fastsess", "torch"]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{format_hardware(device)}; {str(dtype).removeprefix('torch.')}; a 2048² `torch.mm` runs at "
        f"{matmul_rate / 1e9:,.0f} GFLOP/s. {versions}, Python {platform.python_version()}."
    )


def format_table(header, rows, text_columns):
    rule = ["---" if column < text_columns else "---:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def _format_number(value):
    """About three digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else "0"


def format_milliseconds(measurement, implementation):
    if implementation in measurement.failures:
        return "failed its check"
    seconds = measurement.seconds.get(implementation)
    return MISSING if seconds is None else _format_number(1e3 * seconds)


def _format_megabytes(measurement, implementation):
    peak_bytes = measurement.peak_bytes.get(implementation)
    return MISSING if peak_bytes is None else f"{peak_bytes / 1e6:,.1f}"


def _format_summary_row(measurement):
    backend, compute_bound = measurement.backend, measurement.compute_bound_seconds
    seconds = measurement.seconds.get(backend)
    speedups = [measurement.get_speedup(baseline) for baseline in BASELINES]
    return [
        f"`{measurement.case}`",
        measurement.case.describe(),
        backend,
        format_milliseconds(measurement, backend),
        *(f"{ratio:,.1f}×" if ratio else MISSING for ratio in speedups),
        _format_megabytes(measurement, backend),
        f"{compute_bound / seconds:.0%}" if compute_bound and seconds else MISSING,
    ]


def format_markdown(measurements, implementations, environment):
    def format_by_implementation(format_cell):
        rows = [
            [f"`{measurement.case}`", *(format_cell(measurement, name) for name in implementations)]
            for measurement in measurements
        ]
        return format_table(["op", *implementations], rows, 1)

    speedup_columns = [f"against {name}" for name in BASELINES]
    header = ["op", "size", "backend", "ms", *speedup_columns, "peak MB", "compute-bound time / time"]
    parts = [
        environment,
        format_table(header, map(_format_summary_row, measurements), 3),
        "Times are medians of forward plus backward, or of forward alone for `topk`, `rank` and `nearest_neighbours`.\n"
        "Compute-bound time is the op's FLOP count at the rate of `torch.mm`. A dash marks what was not run: a naive\n"
        "version too large for memory, an eager one that `torch.compile` does not support, or a memory-bound op.",
        "Milliseconds of every implementation:",
        format_by_implementation(format_milliseconds),
    ]
    if any(measurement.peak_bytes for measurement in measurements):
        parts += ["Peak MB beyond the inputs, with results and workspace:", format_by_implementation(_format_megabytes)]
    return "\n\n".join(parts)


def write_between_markers(path, text, section="op benchmarks"):
    """Replaces the marked part of a page, or appends one."""
    begin, end = f"<!-- {section}: begin -->", f"<!-- {section}: end -->"
    page = path.read_text(encoding="utf-8") if path.exists() else "# Benchmarks\n"
    if begin not in page:
        page += f"\n{begin}\n{end}\n"
    before, rest = page.split(begin)
    path.write_text(f"{before}{begin}\n{text}\n{end}{rest.split(end)[1]}", encoding="utf-8")
