"""Throughput, latency and memory of `fastsess serve`, and the time of one `recommend` call. Linux only.

    python -m bench.serving                                  # 40,000 and 1,000,000 items
    python -m bench.serving --items 40000 --seconds 600      # memory under sustained load
    python -m bench.serving --model DIR --data clicks.csv    # a trained model

Without --model it serves the default architecture after one training step on generated sessions, with random ranker
weights. That runs the same code as a trained model, but the number of items that are rescored depends on the weights,
and the ranker's time on how many training sessions share an item with the request.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fastsess
from bench.load_generator import encode_request, generate_load
from fastsess.cli.output import print_table
from fastsess.data.synthetic import generate_shop
from fastsess.registry import get_model_spec

CONNECTION_COUNT, K, SESSION_COUNT = 16, 20, 20_000
COLUMNS = ["items", "workers", "requests/s", "p50 ms", "p90 ms", "p99 ms", "server CPU ms/request"]
COLUMNS += ["MB after warm-up", "MB at end", "Python call ms"]


def create_model(sessions, directory, name=None):
    """Save the model `name` in `directory`, after one training step on `sessions`."""
    settings = {"validate": False} if name is None or get_model_spec(name).is_trainable else {}
    model = fastsess.Recommender(name, device="cpu", **settings).fit(sessions, max_steps=1, progress=False)
    if (ranker := model.fitted_model.network.ranker) is not None:
        ranker.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))  # inference skips an unfitted ranker
    model.save(directory)


def sample_prefixes(sessions):
    starts, ends = sessions.get_example_ranges()
    rows = np.random.default_rng(0).integers(len(starts), size=SESSION_COUNT)
    return [sessions.item_ids[sessions.clicks[starts[row] : ends[row]]].tolist() for row in rows]


def measure_call_seconds(model, prefixes, seconds):
    """Return the median time of a one-session `recommend`."""
    durations, deadline = [], None
    for prefix in prefixes:
        start_time = time.perf_counter()
        _ = model.recommend([prefix], K).items
        durations.append(time.perf_counter() - start_time)
        if time.perf_counter() > (deadline := deadline or time.perf_counter() + seconds):
            break
    return np.median(durations)


@contextlib.contextmanager
def start_server(directory, worker_count):
    """Yield the supervisor's pid and its loopback port."""
    command = [sys.executable, "-m", "fastsess", "serve", directory, "--port", "0", "--workers", str(worker_count)]
    environment = {name: value for name, value in os.environ.items() if name != "FASTSESS_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                if match := re.search(r" at http://127\.0\.0\.1:(\d+)$", line):
                    yield process.pid, int(match[1])
                    return
                print(line, end="", file=sys.stderr)
            raise RuntimeError("the server did not start")
        finally:
            process.terminate()


def read_usage(pid):
    """Return the CPU seconds and the anonymous memory in MB of the supervisor and its workers.

    Shared libraries are left out, since a process's share of them changes as unrelated processes start and exit.
    """
    cpu_seconds = megabytes = 0
    for process in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]:
        fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        cpu_seconds += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        rollup = Path(f"/proc/{process}/smaps_rollup").read_text()
        megabytes += int(re.search(r"Pss_Anon: +(\d+)", rollup)[1]) * 1024 / 1e6
    return cpu_seconds, megabytes


def measure_server(directory, worker_count, prefixes, seconds):
    requests = [encode_request(prefix, K) for prefix in prefixes]
    with start_server(directory, worker_count) as (pid, port):
        generate_load(port, requests[::-1], CONNECTION_COUNT, max(1, seconds / 10))  # warm-up
        start_cpu_seconds, start_megabytes = read_usage(pid)
        latencies, elapsed = generate_load(port, requests, CONNECTION_COUNT, seconds)
        cpu_seconds, megabytes = read_usage(pid)
    percentiles = [f"{value:.1f}" for value in np.percentile(latencies, [50, 90, 99]) * 1e3]
    cpu_milliseconds = (cpu_seconds - start_cpu_seconds) / len(latencies) * 1e3
    throughput = f"{len(latencies) / elapsed:,.0f}"
    return [throughput, *percentiles, f"{cpu_milliseconds:.2f}", f"{start_megabytes:,.0f}", f"{megabytes:,.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, nargs="+", default=[40_000, 1_000_000], help="catalog sizes")
    parser.add_argument("--workers", type=int, nargs="+", default=[1], help="worker counts")
    parser.add_argument("--seconds", type=float, default=4, help="duration of each measurement")
    parser.add_argument("--model", help="a saved model, in place of generated ones")
    parser.add_argument("--data", help="the sessions to query --model with")
    arguments = parser.parse_args()
    if (arguments.model is None) != (arguments.data is None):
        parser.error("--model and --data must be given together")
    rows = []
    for item_count in [None] if arguments.model else arguments.items:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = arguments.model or temporary_directory
            if arguments.model:
                sessions = fastsess.read_sessions(arguments.data)
            else:
                create_model(sessions := generate_shop(item_count, item_count)[0], directory)
            prefixes, model = sample_prefixes(sessions), fastsess.load(directory, device="cpu")
            label, call_seconds = f"{len(model.item_ids):,}", measure_call_seconds(model, prefixes, 1)
            del sessions, model
            for worker_count in arguments.workers:
                measurements = measure_server(directory, worker_count, prefixes, arguments.seconds)
                rows.append([label, worker_count, *measurements, f"{call_seconds * 1e3:.2f}"])
    print(f"{CONNECTION_COUNT} connections, one session per request, k = {K}, {os.cpu_count()} cores")
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
