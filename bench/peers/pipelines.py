"""Time, peak memory and accuracy from a raw log to a saved model, for fastsess, RecBole and RecTools.

Each measured row is stored in the results file, whose other rows are kept if their data and timeout are the same.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench.peers.environments import REPOSITORY_ROOT, add_environments_option, build_adapter_call, get_versions
from bench.peers.scoring import CUTOFF, build_examples, find_popular_items, score_rankings
from bench.processes import measure_process
from fastsess.data import read_sessions
from fastsess.registry import DEFAULT_MODEL

RESULTS_PATH = Path(__file__).with_name("results.json")
MAX_SEQUENCE_LENGTH = 20  # the peers pad every sequence to their limit, by default 50 (RecBole) or 100 (RecTools)
RECTOOLS_README_SETTINGS = {"n_factors": 64, "epochs": 100, "loss": "sampled_softmax"}


class Pipeline(NamedTuple):
    label: str
    library: str
    model: str
    settings: dict  # every departure from the library's defaults


PIPELINES = {
    "fastsess": Pipeline("fastsess, defaults", "fastsess", DEFAULT_MODEL, {}),
    "recbole-narm": Pipeline(
        "RecBole, NARM", "recbole", "NARM", {"MAX_ITEM_LIST_LENGTH": MAX_SEQUENCE_LENGTH, "train_batch_size": 512}
    ),
    "rectools-sasrec": Pipeline(
        "RecTools, SASRec",
        "rectools",
        "SASRec",
        RECTOOLS_README_SETTINGS | {"session_max_len": MAX_SEQUENCE_LENGTH, "n_negatives": 32},
    ),
    "rectools-knn": Pipeline("RecTools, item kNN", "rectools", "ItemKNN", {}),
}


def measure_pipeline(pipeline, options, training_sessions, test_sessions):
    """Train in one process, which is measured, and recommend from the saved model in another."""
    prefixes, targets = build_examples(test_sessions)
    with tempfile.TemporaryDirectory() as directory:

        def call_adapter(function, **arguments):
            command, keywords = build_adapter_call(
                pipeline.library, function, arguments, options.environments, directory
            )
            output, usage = measure_process(command, **keywords)
            return json.loads(output), usage

        protocol = {"log": options.log.absolute(), "test_days": options.test_days, "timeout": options.timeout}
        result, usage = call_adapter("train", model=pipeline.model, settings=pipeline.settings, **protocol)
        if result["session_count"] != len(training_sessions):
            raise SystemExit(
                f"{pipeline.label} trained on {result['session_count']:,} sessions; expected {len(training_sessions):,}"
            )
        prefixes_path = Path(directory, "prefixes.json")
        prefixes_path.write_text(json.dumps(prefixes))
        rankings, _ = call_adapter("recommend", prefixes_path=prefixes_path, k=CUTOFF)
    return {
        "versions": get_versions(pipeline.library, options.environments),
        "cpu_seconds": usage.cpu_seconds,
        "peak_bytes": usage.peak_bytes,
        **result,
        **score_rankings(rankings, targets, find_popular_items(training_sessions)),
    }


def read_stored_rows(results_path, protocol):
    """The rows in `results_path`, or none if they were measured under another `protocol`."""
    stored = json.loads(results_path.read_text()) if results_path.exists() else {}
    return stored["rows"] if stored.get("protocol") == protocol else {}


def format_row(label, row):
    epochs = "–" if row["epochs"] is None else f"{row['epochs']:.1f}{', timeout' * row['timed_out']}"
    usage = [f"{row['cpu_seconds']:,.0f}", f"{row['peak_bytes'] / 1e9:.2f}"]
    return [label, row["versions"], epochs, *usage, f"{100 * row['hr']:.2f}", f"{100 * row['mrr']:.2f}"]


def report_rows(rows, should_write_docs):
    from bench import tables  # imports torch, which would raise the peak memory of later child processes

    header = ["model", "versions", "epochs", "CPU seconds", "peak GB", f"HR@{CUTOFF}", f"MRR@{CUTOFF}"]
    cells = [format_row(pipeline.label, rows[name]) for name, pipeline in PIPELINES.items() if name in rows]
    table = tables.format_table(header, cells, 2)
    print(table)
    if should_write_docs:
        tables.write_between_markers(REPOSITORY_ROOT / "docs" / "benchmarks.md", table, "peer benchmarks")


def main():
    parser = argparse.ArgumentParser("python -m bench.peers.pipelines", description=__doc__)
    parser.add_argument("log", type=Path, help="a CSV file with the columns session_id, item_id and date")
    parser.add_argument("--rows", nargs="*", choices=PIPELINES, default=list(PIPELINES), help="default: all")
    parser.add_argument("--test-days", type=int, default=3, help="the final days that are the test set (default 3)")
    parser.add_argument("--timeout", type=int, default=300, help="CPU seconds of a peer's training (default 300)")
    parser.add_argument("--results", type=Path, help="default: bench/peers/results.json, and update docs/benchmarks.md")
    add_environments_option(parser)
    options = parser.parse_args()
    if not options.log.is_file():
        parser.error(f"log must be a file; got {options.log}")
    if min(options.test_days, options.timeout) < 1:
        parser.error(f"--test-days and --timeout must be at least 1; got {options.test_days} and {options.timeout}")
    with options.log.open("rb") as file:
        log_digest = hashlib.file_digest(file, "sha256").hexdigest()
    protocol = {"log_sha256": log_digest, "test_days": options.test_days, "timeout": options.timeout}
    results_path = options.results or RESULTS_PATH
    rows = read_stored_rows(results_path, protocol)
    parts = [part.to_lists() for part in read_sessions(options.log).split(f"{options.test_days}d")]
    for name in options.rows:
        rows[name] = measure_pipeline(PIPELINES[name], options, *parts)
        results_path.write_text(json.dumps({"protocol": protocol, "rows": rows}, indent=2) + "\n")
    report_rows(rows, options.results is None)


if __name__ == "__main__":
    main()
