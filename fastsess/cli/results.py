"""Reports and recommendations, as tables and as JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastsess.cli.output import print_table
from fastsess.utils.formatting import format_percent

if TYPE_CHECKING:
    from fastsess.evaluation.evaluator import Report
    from fastsess.inference.recommendations import Recommendations

_SLICES = {
    "head": "most clicked targets",
    "middle": "mid-popularity targets",
    "tail": "least clicked targets",
    "cold": "cold targets",
    "repeat": "repeated targets",
    "new": "new targets",
    "unknown": "unknown targets",
}


def report_to_json(report: Report) -> dict[str, Any]:
    return {
        "test": report.metrics,
        "baselines": report.baselines,
        "slices": report.slices,
        "intervals": report.intervals,
    }


def print_report(name: str, report: Report) -> None:
    metrics = report.metrics
    columns = [key for key in metrics if "@" in key and not key.startswith("coverage")]
    columns.append([key for key in metrics if key.startswith("coverage")][-1])
    rows = {name: metrics, **report.baselines, **{f"{name}, {_SLICES[key]}": row for key, row in report.slices.items()}}
    print_table(
        ["percent", "examples", *(key.upper().replace("COVERAGE", "cover") for key in columns)],
        (
            [label, f"{row['examples']:,}", *(format_percent(row[key]) for key in columns)]
            for label, row in rows.items()
        ),
    )
    print()
    _print_headline_metrics(name, report)
    if "filtered_targets" in metrics:
        print(f"\nThe filters rule out {metrics['filtered_targets']:,} targets, which count as misses.")
    if metrics["unknown_targets"] or metrics["unknown_clicks"]:
        print(
            f"\nItems unknown to the model: {metrics['unknown_targets']:,} targets count as misses, "
            f"{metrics['unknown_clicks']:,} clicks were skipped, and {metrics['fallback_examples']:,} prefixes "
            "with no known click got popular items."
        )


def _print_headline_metrics(name: str, report: Report) -> None:
    """Print the metrics at the largest cutoff. Repeated targets are easy, so the value on new targets is shown too."""
    cutoff = max(int(key.partition("@")[2]) for key in report.intervals)
    new_targets = report.slices.get("new")
    print_table(
        [name, "percent", "95% interval", "new targets"],
        (
            [
                key.upper(),
                format_percent(report.metrics[key]),
                " to ".join(map(format_percent, interval)),
                format_percent(new_targets[key]) if new_targets else "none",
            ]
            for key, interval in report.intervals.items()
            if key.endswith(f"@{cutoff}")
        ),
    )


def recommendations_to_json(result: Recommendations) -> dict[str, Any]:
    """Return the first row of `result`."""
    row = {"items": result.items[0], "scores": result.scores[0], "fallback": bool(result.fallback[0])}
    terms = {name: values[0] for name, values in (result.explanations or {}).items()}
    return row | {"explanations": terms} if terms else row


def print_recommendations(result: Recommendations) -> None:
    """Print the first row of `result`."""
    terms = {name: values[0] for name, values in (result.explanations or {}).items()}
    rows = enumerate(zip(result.items[0], result.scores[0], *terms.values(), strict=True), 1)
    print_table(
        ["item", "score", *terms, "rank"],
        ([item, *(f"{value:.3f}" for value in values), rank] for rank, (item, *values) in rows),
    )
