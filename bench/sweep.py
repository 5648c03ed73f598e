"""Looks for sizes at which `auto` is slower than the fallback."""

from bench import timing
from bench.benchmark_run import BenchmarkRun
from bench.cases import Size

ALLOWED_RATIO = 1.1
_BASE_SIZE = Size(64, 5000, 100)
# One size varies at a time, and then the corners. The most expensive are kept narrow or short.
SIZES = [
    *(_BASE_SIZE._replace(batch=batch) for batch in (1, 2, 7, 64, 513)),
    *(_BASE_SIZE._replace(item_count=item_count) for item_count in (200, 43_097)),
    *(_BASE_SIZE._replace(width=width) for width in (32, 33, 64, 127, 256)),
    Size(1, 200, 32),
    Size(1, 43_097, 100),
    Size(8192, 200, 33),
    Size(2048, 2000, 256),
    Size(1, 1_000_000, 32),
    Size(16, 1_000_000, 32),
]


def _measure_ratio(calls, device, seconds_each):
    times = timing.time_interleaved(calls, device, seconds_each)
    return times["auto"] / times["torch"], times


def sweep(cases, device, dtype):
    """Prints every size as it is timed, and returns the lines of those where `auto` is too slow."""
    slow = []
    for case in cases:
        for label, size in {case.describe(size): size for size in SIZES}.items():
            run = BenchmarkRun(case, device, dtype, size)
            calls = {name: run.create_step(name) for name in ("auto", "torch")}
            ratio, times = _measure_ratio(calls, device, 0.05)
            if ratio > ALLOWED_RATIO:  # confirm with a longer measurement
                ratio, times = _measure_ratio(calls, device, 0.5)
            line = f"{case}, {label}: auto {1e3 * times['auto']:.3f} ms, {ratio:.2f} of the fallback's time"
            print(line, flush=True)
            if ratio > ALLOWED_RATIO:
                slow.append(line)
    return slow
