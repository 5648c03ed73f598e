"""`fastsess compare`: train several models on one split, and tabulate them."""

import textwrap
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
    Recipe,
    ResultsDirectory,
    Seeds,
    SettingOverrides,
    Test,
    parse_overrides,
)
from fastsess.cli.output import escape_text, log_message, print_json, print_table
from fastsess.cli.reading import Reader, add_reading_options


@add_reading_options(attributes=True)
def compare(
    source: Data,
    models: Annotated[
        str,
        typer.Option(metavar="A,B,C", help="Each is a model's name, as in srgnn or srgnn+attrgau:width=64; or all."),
    ],
    seeds: Seeds = 3,
    out: ResultsDirectory = Path("studies"),
    items: Items = None,
    recipe: Recipe = None,
    test: Test = None,
    min_item_count: MinItemCount = 1,
    metrics: Annotated[str, typer.Option(metavar="A,B", help="hr, mrr or ndcg, at 5, 10 or 20.")] = "hr@20,mrr@20",
    overrides: SettingOverrides = None,
    jobs: Jobs = None,
    device: Device = None,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Train several models on one split, and write their table. A repeated command reuses finished runs."""
    from fastsess.experiments.entries import parse_entries

    parse_entries(models, items is not None)  # fail before the data is read
    options: dict[str, Any] = parse_overrides(overrides) | {"attributes": reader.read_attributes(items, source)}
    options |= {"recipe": recipe or "fast", "seeds": seeds, "metrics": metrics, "jobs": jobs, "device": device}
    split = reader.split(reader.read_sessions(source), test, min_item_count)
    comparison = fastsess.compare(*split, models=models, out=out, data_name=source, **options)
    log_message(f"wrote the tables to {out / 'compare'}.*")
    if as_json:
        print_json({"out": str(out), "rows": comparison.records()})
        return
    header, *rows = comparison.format_cells()
    print_table(header, rows)
    print("\n" + textwrap.fill(escape_text(comparison.format_caption()), 100))
