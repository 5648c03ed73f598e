"""Times the default `fastsess train SPLIT` of this interpreter against that of another, such as an earlier release's.

The two alternate, each in a new process, so the times include start-up, saving and evaluation. Use an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench import tables

HEADER = ["split", "interpreter", "seconds", "ratio", "peak memory, MB", "HR@20", "MRR@20"]
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class CommandResult(NamedTuple):
    seconds: float
    peak_bytes: int
    hit_rate: float
    reciprocal_rank: float


def run_training(python, split, arguments, empty_cache=False):
    """The working directory is temporary, so that `-m fastsess` imports the interpreter's own installation."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        command = [python, "-m", "fastsess", "train", split, "--out", "model", "--json", *map(str, arguments)]
        environment = os.environ | ({"NUMBA_CACHE_DIR": f"{directory}/cache"} if empty_cache else {})
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=log) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{python} exited with status {process.returncode} on {split}:\n{log.read()}")
    if (metrics := json.loads(output).get("test")) is None:
        sys.exit(f"{split} has no test set; give a split directory with test.txt")
    return CommandResult(seconds, usage.ru_maxrss * RSS_UNIT_BYTES, metrics["hr@20"], metrics["mrr@20"])


def format_rows(split_name, results):
    """`results` maps "other" and "this" to one result for each seed. Memory is their maximum, the rest their mean."""

    def format_percent(values):
        deviation = f" ± {100 * statistics.stdev(values):.2f}" if len(values) > 1 else ""
        return f"{100 * statistics.mean(values):.2f}{deviation}"

    other_seconds = statistics.mean(result.seconds for result in results["other"])
    for label, runs in results.items():
        seconds, peaks, *metrics = zip(*runs, strict=True)
        cells = f"{statistics.mean(seconds):.1f}", f"{statistics.mean(seconds) / other_seconds:.2f}"
        yield [split_name, label, *cells, f"{max(peaks) / 1e6:,.0f}", *map(format_percent, metrics)]


def main():
    parser = argparse.ArgumentParser("python -m bench.release_comparison", description=__doc__)
    parser.add_argument("python", type=os.path.abspath, help="the other interpreter, which has fastsess installed")
    parser.add_argument("splits", nargs="+", type=os.path.abspath, metavar="SPLIT", help="a directory with test.txt")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="default: 0")
    parser.add_argument("--other-seeds", type=int, nargs="+", help="of the other interpreter (default: --seeds)")
    parser.add_argument("--first-run", action="store_true", help="include numba's compilation in every run")
    options = parser.parse_args()
    interpreters = {"other": options.python, "this": sys.executable}
    seeds, rows = {"other": options.other_seeds or options.seeds, "this": options.seeds}, []
    if not options.first_run:
        for python in interpreters.values():  # fills numba's cache and the file system's
            run_training(python, options.splits[0], ["--max-steps", 1])
    for split in options.splits:
        results = {label: [] for label in interpreters}
        for seed in sorted({*seeds["other"], *seeds["this"]}):
            for label in (label for label in interpreters if seed in seeds[label]):
                results[label].append(run_training(interpreters[label], split, ["--seed", seed], options.first_run))
                print(Path(split).name, label, f"seed {seed}", results[label][-1], file=sys.stderr)
        rows += format_rows(Path(split).name, results)
    print(f"{tables.format_hardware('cpu')}\n\n{tables.format_table(HEADER, rows, 2)}")


if __name__ == "__main__":
    main()
