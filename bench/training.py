"""Measures training throughput against padded PyTorch, and the latency of the other user-facing operations.

It rewrites its tables in docs/benchmarks.md. Without DATA it generates sessions of Diginetica's shape.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import fastsess
from bench import tables, timing
from bench.benchmark_run import DEFAULT_DEVICE
from bench.report import DOCS
from bench.steps import BATCH_SIZES, MODELS, StepBenchmark, generate_dataset
from fastsess.data.writing import write_table
from fastsess.training.allocator import retain_freed_memory


def write_generated_split(directory):
    sessions, attributes = generate_dataset()
    train, test = (part.to_lists() for part in sessions.split(0.078))
    pairs = [(clicks[:end], clicks[end]) for clicks in test for end in range(1, len(clicks))]
    (directory / "all_train_seq.txt").write_bytes(pickle.dumps(train))
    (directory / "test.txt").write_bytes(pickle.dumps(tuple(map(list, zip(*pairs, strict=True)))))
    write_table(
        {"item": attributes.item_ids[attributes.triples[:, 0]], "category": attributes.triples[:, 2]},
        directory / "items.csv",
    )
    return directory


def time_command(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def measure_throughput(sessions, attributes, seconds):
    """Both implementations retain freed memory, as the training loop does."""
    for model in MODELS:
        paper, fast = (StepBenchmark(model, recipe, sessions, attributes) for recipe in ("paper", "fast"))
        paper.check_losses_match()
        with retain_freed_memory():
            calls = {"paper": paper.create_step(), "padded": paper.create_padded_step(), "fast": fast.create_step()}
            for call in calls.values():
                call()
            step = timing.time_interleaved(calls, DEFAULT_DEVICE, seconds)
        rates = {name: BATCH_SIZES.get(name, BATCH_SIZES["paper"]) / step[name] for name in step}
        yield [
            model.label,
            f"{rates['paper']:,.0f}",
            f"{rates['padded']:,.0f}",
            f"{step['padded'] / step['paper']:.1f}×",
            f"{rates['fast']:,.0f}",
        ]


def measure_latencies(data, temporary_directory):
    """Each call is warm and each command starts a new process. Speed does not depend on how long a model trained."""

    def time_call(call):
        return timing.time_interleaved({"call": call}, DEFAULT_DEVICE, 0.5)["call"]

    def time_cli(*arguments):
        return min(time_command("-m", "fastsess", *arguments) for _ in range(2))

    sessions, directory = fastsess.read_sessions(data), temporary_directory / "model"
    prefixes = [clicks[:-1] for clicks in sessions.test.to_lists()]
    model, tagnn = (
        fastsess.Recommender(*name).fit(sessions, max_steps=200, progress=False) for name in ([], ["tagnn"])
    )
    model.save(directory)
    session_label = f"{len(prefixes):,} sessions"
    bulk_arguments = ["--sessions", data, "--out", temporary_directory / "next.parquet"]
    rows = {
        "import, `--help`": (time_command("-c", "import fastsess; fastsess.Recommender"), time_cli("--help")),
        "read the split, `inspect`": (time_call(lambda: fastsess.read_sessions(data)), time_cli("inspect", data)),
        "set up and take the first step": (
            time_call(lambda: fastsess.Recommender().fit(sessions, max_steps=1, progress=False)),
            None,
        ),
        "`train --max-steps 1`, with saving and evaluation": (
            None,
            min(
                time_command("-m", "fastsess", "train", data, "--out", temporary_directory / name, "--max-steps", 1)
                for name in ("first", "second")
            ),
        ),
        "save": (time_call(lambda: model.save(directory)), None),
        "load": (time_call(lambda: fastsess.load(directory)), None),
        f"evaluate {session_label}": (
            time_call(lambda: model.evaluate(sessions)),
            time_cli("evaluate", directory, data),
        ),
        "recommend for one session": (
            time_call(lambda: model.recommend(prefixes[:1]).items),
            time_cli("recommend", directory, *prefixes[0]),
        ),
        f"recommend for {session_label}": (
            time_call(lambda: model.recommend(prefixes).items),
            time_cli("recommend", directory, *bulk_arguments),
        ),
    }
    start = time.perf_counter()
    tagnn.recommend(prefixes)
    rows["the same with TAGNN"] = (time.perf_counter() - start, None)
    return [[name, *map(_format_duration, cells)] for name, cells in rows.items()]


def _format_duration(seconds):
    return tables.MISSING if seconds is None else f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def main():
    parser = argparse.ArgumentParser("python -m bench.training", description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, metavar="DATA", help="a split directory with test.txt and items.csv"
    )
    parser.add_argument("--seconds", type=float, default=4.0, help="time given to each implementation (default 4)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        data = options.data or write_generated_split(Path(temporary_directory))
        sessions, attributes = fastsess.read_sessions(data), fastsess.read_attributes(data / "items.csv")
        setting = tables.format_environment(
            DEFAULT_DEVICE, torch.float32, timing.measure_matmul_rate(DEFAULT_DEVICE, torch.float32)
        )
        header = ["examples per second", "`paper`", "padded PyTorch", "speed-up", "`fast`"]
        source = data.resolve().name if options.data else "generated"
        parts = [
            f"{setting} Data: {source}, {len(sessions.item_ids):,} items.",
            tables.format_table(header, measure_throughput(sessions, attributes, options.seconds), 1),
            tables.format_table(
                ["default model", "Python", "command line"], measure_latencies(data, Path(temporary_directory)), 1
            ),
        ]
    print(text := "\n\n".join(parts))
    tables.write_between_markers(DOCS / "benchmarks.md", text, "model benchmarks")


if __name__ == "__main__":
    main()
