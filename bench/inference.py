"""CPU time of recommending with every model through Python, HTTP and the command line, at two sizes. Linux only.

    python -m bench.inference                    # about 2 minutes of CPU time
    python -m bench.inference --models tagnn     # only these models
    python -m bench.inference --docs             # also rewrites the table in docs/benchmarks.md

Each model takes one training step on generated sessions, and gets random ranker weights, as in `bench.serving`.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import fastsess
from bench.load_generator import encode_request, generate_load
from bench.processes import SINGLE_THREAD, measure_process
from bench.serving import create_model, read_usage, start_server
from bench.tables import format_table, write_between_markers
from fastsess.data.synthetic import generate_shop
from fastsess.registry import DEFAULT_MODEL, list_models

DOCS_PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SAMPLE_SECONDS, HTTP_SECONDS = 0.15, 1.0
COLUMNS = ["one session", "batch", "HTTP", "command"]
PROCESS_MODELS = [DEFAULT_MODEL, "sknn", "srgnn", "tagnn"]  # one for each inference code path
PROCESS_HELP = "the models that are also timed through HTTP and the command line, at about 15 s of CPU time each"


class Size(NamedTuple):
    item_count: int
    click_count: int  # per queried session
    k: int
    batch_size: int


SIZES = {"small": Size(300, 2, 5, 256), "large": Size(150_000, 200, 500, 16)}


def measure_call_seconds(model, batches, k):
    """Return the mean CPU time per session of `recommend`, cycling through `batches` after a warm-up call."""
    _ = model.recommend(batches[-1], k).items
    start_time, session_count = time.process_time(), 0
    for batch in itertools.cycle(batches):
        session_count += len(model.recommend(batch, k).items)
        if (elapsed := time.process_time() - start_time) > SAMPLE_SECONDS:
            return elapsed / session_count


def measure_request_seconds(directory, queries, k):
    """Return the server's CPU time per request, over one connection."""
    requests = [encode_request(query, k) for query in queries]
    with start_server(directory, 1) as (pid, port):
        generate_load(port, requests, 1, 0)  # one warm-up request
        start_seconds = read_usage(pid)[0]
        latencies, _ = generate_load(port, requests, 1, HTTP_SECONDS)
        return (read_usage(pid)[0] - start_seconds) / len(latencies)


def measure_command_seconds(directory, query, k):
    command = [sys.executable, "-m", "fastsess", "recommend", directory, *query, "-k", str(k)]
    return measure_process(command)[1].cpu_seconds


def measure_model(name, sessions, size, uses_processes):
    """Return the cells of `COLUMNS`. The last two start a process each, and so need `uses_processes`."""
    queries = np.random.default_rng(0).choice(sessions.item_ids, (size.batch_size, size.click_count)).tolist()
    with tempfile.TemporaryDirectory() as directory:
        create_model(sessions, directory, name)
        model = fastsess.load(directory, device="cpu")
        seconds = [measure_call_seconds(model, batches, size.k) for batches in ([[row] for row in queries], [queries])]
        if uses_processes:
            seconds.append(measure_request_seconds(directory, queries, size.k))
            seconds.append(measure_command_seconds(directory, queries[0], size.k))
    cells = [f"{1e3 * value:,.0f}" if value >= 0.1 else f"{1e3 * value:.3g}" for value in seconds]
    return cells + ["–"] * (len(COLUMNS) - len(cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, names = parser.add_argument, list_models()
    add("--models", nargs="+", choices=names, default=names, metavar="MODEL", help="only these models")
    add("--process-models", nargs="*", choices=names, default=PROCESS_MODELS, metavar="MODEL", help=PROCESS_HELP)
    add("--docs", action="store_true", help="rewrite the table in docs/benchmarks.md")
    arguments = parser.parse_args()
    os.environ.update(SINGLE_THREAD)  # for the child processes
    torch.set_num_threads(1)
    rows = {name: [f"`{name}`"] for name in arguments.models}
    for label, size in SIZES.items():
        # Two clicks per session keep the set-up short; every item is clicked.
        sessions = generate_shop(max(size.item_count, 1000), size.item_count, mean_length=2)[0]
        for name, row in rows.items():
            row += (cells := measure_model(name, sessions, size, name in arguments.process_models))
            print(f"{time.process_time():4.0f} s: {label}", name, *cells, file=sys.stderr)
    header = ["CPU ms per session", *(f"{label}: {column}" for label in SIZES for column in COLUMNS)]
    print(table := format_table(header, rows.values(), 1))
    if arguments.docs:
        write_between_markers(DOCS_PAGE, table, "inference benchmarks")


if __name__ == "__main__":
    main()
