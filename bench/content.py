"""The gain from numbers, text and vectors for cold items: a random fifth of the items lose their training clicks."""

import argparse
from dataclasses import replace

import numpy as np

import fastsess
from bench import tables
from fastsess.cli.options import parse_overrides
from fastsess.experiments.conditions import subsample_sessions
from fastsess.experiments.plans import TrainingCondition

WITHHELD_FRACTION = 0.2
HEADER = ["HR@20 / MRR@20", "all examples", "cold target", "cold target, among cold items"]


def build_variants(attributes):
    variants = {"leaves alone": replace(attributes, content={})}
    for key, array in attributes.content.items():
        variants[f"with {key.describe()}"] = replace(attributes, content={key: array})
    return variants | ({"with all content": attributes} if len(attributes.content) > 1 else {})


def measure_accuracy(attributes, train, test, seed, settings):
    """Return [3, 2] percentages in the order of `HEADER`. The seed also selects the withheld items."""
    sessions = subsample_sessions(train, TrainingCondition(True, withheld_fraction=WITHHELD_FRACTION), seed)
    model = fastsess.Recommender(attributes=attributes, seed=seed, **settings).fit(sessions, progress=False)
    report, cold_report = (model.report(test, cold=True, allow=allow) for allow in (None, model.cold_item_ids))
    subsets = report.metrics, report.slices["cold"], cold_report.slices["cold"]
    return 100 * np.array([[metrics["hr@20"], metrics["mrr@20"]] for metrics in subsets])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("items")
    parser.add_argument(
        "--read", action="append", default=[], metavar="NAME=VALUE", help="An option of read_attributes"
    )
    parser.add_argument("--set", action="append", metavar="NAME=VALUE", help="A setting of the model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="Evaluate on validation sessions instead of test")
    options = parser.parse_args()
    train, test = fastsess.read_sessions(options.log).split(0.1)
    if options.validation:
        train, test = train.hold_out()
    attributes = fastsess.read_attributes(options.items, **dict(option.split("=", 1) for option in options.read))
    settings, rows = parse_overrides(options.set), []
    for name, variant in build_variants(attributes).items():
        means = np.mean([measure_accuracy(variant, train, test, seed, settings) for seed in range(options.seeds)], 0)
        rows.append([name, *(f"{hit_rate:.2f} / {reciprocal_rank:.2f}" for hit_rate, reciprocal_rank in means)])
    print(tables.format_table(HEADER, rows, 1))


if __name__ == "__main__":
    main()
