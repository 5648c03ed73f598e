"""`fastsess inspect`: the detected schema, and what each step removed."""

from __future__ import annotations

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from fastsess import data
from fastsess.cli.options import (
    AsJson,
    Data,
    Items,
    MinItemCount,
    Test,
)
from fastsess.cli.output import escape_text, print_json, print_table
from fastsess.cli.reading import Reader, add_reading_options

if TYPE_CHECKING:
    from fastsess.data import Attributes, Sessions

_COUNTS = ("events", "sessions", "items")


@add_reading_options(attributes=True)
def inspect(
    source: Data,
    items: Items = None,
    test: Test = None,
    min_item_count: MinItemCount = 1,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Show how data is read, and what preparing it removes."""
    sessions = reader.read_sessions(source)
    assert sessions.reading is not None
    report = {
        "understood" if key == "detected_schema" else key: value for key, value in asdict(sessions.reading).items()
    }
    report |= _describe_span(sessions) | {"removed": list(map(asdict, sessions.removals))}
    # A log with nothing to learn from is still worth describing: the description shows why.
    if sessions.n_examples or test is not None:
        train, test_sessions = reader.split(sessions, test, min_item_count)
        report["removed"] = list(
            map(asdict, train.removals + (() if test_sessions is None else test_sessions.removals))
        )
        _, validation = train.hold_out()
        report["train"] = _count_sessions(train) | {"validation_examples": validation.n_examples}
        if test_sessions is not None:
            known = set(map(data.format_id, train.item_ids))
            report["test"] = _count_sessions(test_sessions) | {
                "unknown_items": len(set(map(data.format_id, test_sessions.item_ids)) - known)
            }
    if (attributes := reader.read_attributes(items, source)) is not None:
        report["attributes"] = _describe_attributes(attributes, sessions)
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _count_sessions(sessions: Sessions) -> dict[str, int]:
    counts = len(sessions.clicks), len(sessions), len(sessions.item_ids), sessions.n_examples
    return dict(zip((*_COUNTS, "examples"), counts, strict=True))


def _describe_span(sessions: Sessions) -> dict[str, Any]:
    span: dict[str, Any] = {"longest_session": int(sessions.lengths.max(initial=0))}
    if sessions.times is not None:
        for name, seconds in (("first_click", sessions.times.min()), ("last_click", sessions.times.max())):
            span[name] = _format_date(float(seconds))
    return span


def _format_date(seconds: float) -> str:
    try:
        return (datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)).isoformat(timespec="seconds")
    except OverflowError:
        return f"{seconds:g} s from 1970"


def _describe_attributes(attributes: Attributes, sessions: Sessions) -> dict[str, Any]:
    clicked = attributes.for_items(sessions.item_ids)
    return {
        "items": len(attributes.item_ids),
        "parents": len(attributes.parents),
        "leaves": len(attributes.leaves),
        "triples": len(attributes.triples),
        "clicked_items_with_attributes": int(clicked.find_described_items().sum()),
        "fields": attributes.parents,
        "content": [key.describe() for key in attributes.content],
        "understood": attributes.detected_schema,
    }


def _print_report(report: dict[str, Any]) -> None:
    span = {key: report[key] for key in ("first_click", "last_click", "longest_session") if key in report}
    _print_key_values(report["understood"] | span)
    rows = [["as read", *(f"{report[count]:,}" for count in _COUNTS), ""]]
    rows += [[f"removed: {step['step']}", *(f"{step[count]:,}" for count in _COUNTS), ""] for step in report["removed"]]
    parts = [part for part in ("train", "test") if part in report]
    rows += [[part, *(f"{report[part][count]:,}" for count in (*_COUNTS, "examples"))] for part in parts]
    print()
    print_table(["", *_COUNTS, "examples"], rows)
    print()
    if "train" in report:
        print(f"{report['train']['validation_examples']:,} of the training examples serve for validation.")
    else:
        print("No session has two clicks, so there is nothing to train on.")
    if "test" in report:
        print(f"{report['test']['unknown_items']:,} of the test items never occur in training.")
    if attributes := report.get("attributes"):
        names = {
            key: ", ".join(attributes[key][:12]) + (", …" if len(attributes[key]) > 12 else "")
            for key in ("fields", "content")
            if attributes[key]
        }
        print("\nAttributes")
        counts = {key: value for key, value in attributes.items() if isinstance(value, int)}
        _print_key_values(attributes["understood"] | names | counts)


def _print_key_values(properties: dict[str, Any]) -> None:
    width = max(map(len, properties))
    for name, value in properties.items():
        print(f"{name.replace('_', ' '):{width}}  {f'{value:,}' if isinstance(value, int) else escape_text(value)}")
