"""Timers for comparing calls."""

import collections
import re
import statistics
import time

import torch

# Shorter calls are repeated until a sample takes this long.
MIN_SAMPLE_SECONDS = 0.01
MIN_ROUNDS = 3


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def _time_call(call, repeats, device):
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def time_interleaved(calls, device, seconds_each):
    """The median seconds of each named call. They are interleaved, so that machine drift affects all equally."""
    first_seconds = {name: _time_call(call, 1, device) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    # Each call has its own time budget, so that the slowest does not limit the others' sample counts.
    rounds = {name: max(MIN_ROUNDS, int(seconds_each / max(MIN_SAMPLE_SECONDS, first_seconds[name]))) for name in calls}
    max_rounds = max(rounds.values())
    for round_index in range(max_rounds):
        for name, call in calls.items():
            if len(samples[name]) * max_rounds <= round_index * rounds[name]:
                samples[name].append(_time_call(call, max(1, int(MIN_SAMPLE_SECONDS / first_seconds[name])), device))
    return {name: statistics.median(values) for name, values in samples.items()}


def measure_matmul_rate(device, dtype, size=2048):
    """Floating-point operations per second of a square `torch.mm`."""
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    torch.mm(a, b, out=out)
    return 2 * size**3 / time_interleaved({"mm": lambda: torch.mm(a, b, out=out)}, device, 0.5)["mm"]


def capture_graph(call, call_count):
    """A function that replays `call_count` calls as one CUDA graph, and so takes no host time per call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(call_count):
            call()
    return graph.replay


def profile_kernels(call, device, call_count=5):
    """{kernel name: (launches per call, seconds per call)}, the most expensive first. On a CPU, operators instead."""
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
        for _ in range(call_count):
            call()
        synchronize(device)
    durations = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type.name == activity.name:
            durations[event.name].append(1e-6 * event.time_range.elapsed_us())
    totals = {
        name: (len(seconds) / call_count, statistics.median(seconds) * len(seconds) / call_count)
        for name, seconds in durations.items()
    }
    return dict(sorted(totals.items(), key=lambda entry: -entry[1][1]))


def format_kernel_times(kernel_times, max_kernels=8):
    """A line of microseconds per kernel. PyTorch's kernel names are truncated to their first identifier."""
    parts = [
        f"{re.sub(r'void |at::native::|\(anonymous namespace\)::|[<(].*', '', name)[:28]}"
        f"{f' ×{count:g}' if count != 1 else ''} {1e6 * seconds:.1f}"
        for name, (count, seconds) in list(kernel_times.items())[:max_kernels]
    ]
    launch_count, total = (sum(column) for column in zip((0, 0), *kernel_times.values(), strict=True))
    return f"{launch_count:g} launches, {1e6 * total:.0f} µs: {', '.join(parts)}"
