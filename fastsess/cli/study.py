"""`fastsess study`: run one of the papers' experiments."""

from pathlib import Path
from typing import Annotated, Any

import typer

import fastsess
from fastsess.cli.options import (
    AsJson,
    Data,
    Device,
    Items,
    Jobs,
    MinItemCount,
    Model,
    Recipe,
    ResultsDirectory,
    Seeds,
    SettingOverrides,
    Test,
    parse_overrides,
)
from fastsess.cli.output import log_message, print_json, print_table
from fastsess.cli.reading import Reader, add_reading_options
from fastsess.experiments.plans import STUDY_NAMES
from fastsess.utils.formatting import format_percent


@add_reading_options(attributes=True)
def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(STUDY_NAMES)}.")],
    source: Data,
    out: ResultsDirectory = Path("studies"),
    model: Model = None,
    items: Items = None,
    recipe: Recipe = None,
    test: Test = None,
    min_item_count: MinItemCount = 1,
    seeds: Seeds = 3,
    overrides: SettingOverrides = None,
    jobs: Jobs = None,
    device: Device = None,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Run one of the papers' experiments. A repeated command reuses finished runs."""
    settings, attributes = parse_overrides(overrides), reader.read_attributes(items, source)
    train, test_sessions = reader.split(reader.read_sessions(source), test, min_item_count)
    options: dict[str, Any] = {"model": model, "recipe": recipe or "fast", "seeds": seeds, "device": device}
    table = fastsess.study(
        name, train, test_sessions, out=out, attributes=attributes, data_name=source, jobs=jobs, **options, **settings
    )
    log_message(f"wrote the results to {out}")
    if as_json:
        print_json({"study": name, "out": str(out), "rows": table.records()})
        return
    print(
        f"{table.title}, in percent" + (", ± the standard deviation over seeds" * (len(table.rows[0].seed_metrics) > 1))
    )
    print_table(
        [table.axis, "variant", "examples", *map(str.upper, table.metrics)],
        (
            [row.condition, row.variant, f"{row.compute_mean('examples'):,.0f}"]
            + [format_percent(row.compute_mean(metric), row.compute_std(metric)) for metric in table.metrics]
            for row in table.rows
        ),
    )
