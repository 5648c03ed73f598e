"""Accuracy after a series of nightly warm starts, against one run from scratch on the same sessions.

python -m bench.warm_start LOG [--test 3d] [--nights 7] [--seeds 3] [--validation]
"""

import argparse
import time

import numpy as np

import fastsess


def split_nights(train, night_count):
    """Return the sessions before the last `night_count` days, followed by those of each of these days."""
    end_times = train.times[train.offsets[1:] - 1]
    boundaries = np.searchsorted(end_times, end_times[-1] - 86_400 * np.arange(night_count, 0, -1), side="right")
    return [train.take(rows) for rows in np.split(np.arange(len(train)), boundaries)]


def measure_run(parts, test, seed):
    """Fit each part in turn. Return HR@20, MRR@20 and the seconds of the last fit."""
    model = fastsess.Recommender(seed=seed)
    for part in parts:
        start_time = time.perf_counter()
        model.fit(part, progress=False)
    seconds, metrics = time.perf_counter() - start_time, model.evaluate(test)
    return 100 * metrics["hr@20"], 100 * metrics["mrr@20"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--test", default="3d")
    parser.add_argument("--nights", type=int, default=7)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--validation", action="store_true", help="evaluate on the period before the test period")
    arguments = parser.parse_args()
    train, test = fastsess.read_sessions(arguments.log).split(arguments.test)
    if arguments.validation:
        train, test = train.split(arguments.test)
    for label, parts in (("from scratch", [train]), ("warm starts", split_nights(train, arguments.nights))):
        results = [measure_run(parts, test, seed) for seed in range(arguments.seeds)]
        print("{}: HR@20 {:.2f}, MRR@20 {:.2f}, last fit {:.1f} s".format(label, *np.mean(results, 0)), flush=True)


if __name__ == "__main__":
    main()
