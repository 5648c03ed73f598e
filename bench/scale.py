"""Time and peak memory of `fastsess train` with its defaults, on generated logs of the given sizes.

Unrecognized options, such as --max-steps, are passed to `fastsess train`.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.processes import measure_process, run_in_subprocess

CLICKS_PER_ITEM = 20
CATEGORY_SIZE = 200
MAX_SESSION_LENGTH = 200
JUMP_PROBABILITY, REPEAT_PROBABILITY = 0.15, 0.15
START_TIMESTAMP, LOG_SECONDS, MEAN_GAP_SECONDS = 1_700_000_000, 60 * 86_400, 60


def generate_clicks(click_count, item_count, seed=0):
    """Return the columns of a log in chronological order, so that concurrent sessions are interleaved.

    Session lengths are log-normal with mean 5. The popularity of categories, and of the items within one, follows a
    power law. A click is in its session's category, unless it jumps to another or repeats an earlier click.
    """
    generator = np.random.default_rng(seed)

    def draw_ranks(rank_count, power, size):
        """The probability of rank r is proportional to r ** (1 / power - 1)."""
        return (rank_count * generator.random(size) ** power).astype(np.int64)

    lengths = np.ceil(generator.lognormal(1.1, 0.9, click_count)).astype(np.int64).clip(max=MAX_SESSION_LENGTH)
    starts = lengths.cumsum() - lengths
    starts = starts[starts < click_count]
    sessions = np.repeat(np.arange(len(starts)), np.diff(starts, append=click_count))
    positions = np.arange(click_count) - starts[sessions]

    category_size = min(CATEGORY_SIZE, item_count)
    categories = draw_ranks(item_count // category_size, 3, len(starts))[sessions]
    jumps = np.flatnonzero(generator.random(click_count) < JUMP_PROBABILITY)
    categories[jumps] = draw_ranks(item_count // category_size, 3, len(jumps))
    items = generator.permutation(item_count)[categories * category_size + draw_ranks(category_size, 2, click_count)]
    repeats = np.flatnonzero((generator.random(click_count) < REPEAT_PROBABILITY) & (positions > 0))
    items[repeats] = items[repeats - 1 - draw_ranks(positions[repeats], 2, len(repeats))]

    elapsed = generator.geometric(1 / MEAN_GAP_SECONDS, click_count).cumsum()
    session_times = START_TIMESTAMP + np.arange(len(starts)) * LOG_SECONDS // len(starts)
    times = (session_times - elapsed[starts])[sessions] + elapsed
    order = times.argsort(kind="stable")
    return {"session_id": sessions[order], "item_id": items[order], "timestamp": times[order]}


def write_log(path, click_count, item_count):
    """Write a Parquet file, and return the number of items that have a click."""
    import pyarrow.parquet  # only in the generating process: see `measure_process`

    columns = generate_clicks(click_count, item_count)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return np.count_nonzero(np.bincount(columns["item_id"]))


def measure_training(click_count, item_count, train_options):
    """Return one row of the table. Generating the log is not measured."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "clicks.parquet")
        clicked_count = run_in_subprocess(write_log, log_path, click_count, item_count)
        command = [sys.executable, "-m", "fastsess", "train", log_path, "--out", Path(directory, "model"), "--json"]
        output, usage = measure_process([*command, *train_options])
    run = json.loads(output)
    epochs = run["history"]  # empty if --max-steps ends the first epoch
    return {
        "clicks": f"{click_count:,}",
        "clicked items": f"{clicked_count:,}",
        "wall seconds": f"{usage.wall_seconds:,.0f}",
        "CPU seconds": f"{usage.cpu_seconds:,.0f}",
        "wall µs per click": f"{1e6 * usage.wall_seconds / click_count:.1f}",
        "peak GB": f"{usage.peak_bytes / 1e9:.2f}",
        "steps": f"{run['steps']:,}",
        "ms per step": f"{1e3 * sum(row['seconds'] for row in epochs) / epochs[-1]['steps']:.1f}" if epochs else "–",
        "examples per second": f"{run['examples_per_second']:,.0f}",
    }


def parse_count(text):
    if not 1 <= float(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be from 1 to 2**31 - 1; got {text}")
    return int(float(text))


def main():
    parser = argparse.ArgumentParser("python -m bench.scale", description=__doc__, allow_abbrev=False)
    parser.add_argument("--clicks", type=parse_count, nargs="+", default=[20_000_000], help="default: 2e7")
    parser.add_argument("--items", type=parse_count, nargs="+", help=f"default: clicks / {CLICKS_PER_ITEM}")
    parser.add_argument("--docs", action="store_true", help="rewrite the table in docs/benchmarks.md")
    options, train_options = parser.parse_known_args()
    rows = []
    for click_count, item_count in itertools.product(options.clicks, options.items or [None]):
        rows.append(measure_training(click_count, item_count or max(1, click_count // CLICKS_PER_ITEM), train_options))
        print(json.dumps(rows[-1], ensure_ascii=False), file=sys.stderr, flush=True)

    from bench import tables  # imports torch, so it follows the measurements: see `measure_process`

    table = tables.format_table(list(rows[0]), [row.values() for row in rows], 0)
    print(text := f"{tables.format_hardware('cpu')}.\n\n{table}")
    if options.docs:
        tables.write_between_markers(Path(__file__).parents[1] / "docs" / "benchmarks.md", text, "scale benchmarks")


if __name__ == "__main__":
    main()
