"""Prometheus counters in shared memory, so that any worker reports the totals of all."""

import bisect
import itertools
import mmap

PATHS = ("/recommend", "/similar")
STATUSES = (200, 400, 401, 408, 413, 422, 500, 503)
DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, float("inf"))  # seconds
COUNTERS = {
    "batches": "Batches scored",
    "sessions": "Sessions and query items scored",
    "fallback_sessions": "Sessions and query items with no known id",
    "model_loads": "Models loaded",
    "model_load_failures": "Models that failed to load",
    "worker_restarts": "Workers that exited unexpectedly",
}
_KEYS = (*COUNTERS, *itertools.product(PATHS, STATUSES), *DURATION_BUCKETS, "duration_sum")
_COLUMNS = {key: column for column, key in enumerate(_KEYS)}


class Metrics:
    """One row of counters per process slot. A row has one writer at a time, so no lock is needed."""

    def __init__(self, slot_count: int) -> None:
        self._values = memoryview(mmap.mmap(-1, 8 * slot_count * len(_KEYS))).cast("d")  # shared across a fork
        self.slot = 0

    def add(self, key: object, amount: float = 1) -> None:
        self._values[self.slot * len(_KEYS) + _COLUMNS[key]] += amount

    def record_request(self, path: str, status: int, seconds: float) -> None:
        self.add((path, status))
        self.add(DURATION_BUCKETS[bisect.bisect_left(DURATION_BUCKETS, seconds)])
        self.add("duration_sum", seconds)

    def render(self) -> str:
        totals = {key: sum(self._values[column :: len(_KEYS)]) for key, column in _COLUMNS.items()}
        lines: list[str] = []

        def add_family(name: str, kind: str, description: str, samples: dict[str, float]) -> None:
            lines.extend([f"# HELP fastsess_{name} {description}", f"# TYPE fastsess_{name} {kind}"])
            lines.extend(f"fastsess_{name}{suffix} {value}" for suffix, value in samples.items())

        for name, description in COUNTERS.items():
            add_family(f"{name}_total", "counter", description, {"": totals[name]})
        samples = {f'{{path="{path}",status="{code}"}}': totals[path, code] for path in PATHS for code in STATUSES}
        add_family("requests_total", "counter", "Requests answered", samples)
        counts = list(itertools.accumulate(totals[bound] for bound in DURATION_BUCKETS))
        labels = [*map(str, DURATION_BUCKETS[:-1]), "+Inf"]
        samples = {f'_bucket{{le="{label}"}}': count for label, count in zip(labels, counts, strict=True)}
        samples |= {"_sum": totals["duration_sum"], "_count": counts[-1]}
        add_family("request_duration_seconds", "histogram", "Time from request headers to response", samples)
        return "\n".join(lines) + "\n"
