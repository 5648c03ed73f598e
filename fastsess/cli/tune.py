"""`fastsess tune`: hyperparameter search."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import fastsess
from fastsess.cli.options import (
    AsJson,
    Data,
    Device,
    Items,
    MinItemCount,
    Model,
    Recipe,
    Seed,
    SettingOverrides,
    Test,
    parse_overrides,
)
from fastsess.cli.output import print_json, print_table
from fastsess.cli.reading import Reader, add_reading_options
from fastsess.utils.formatting import format_percent


@add_reading_options(attributes=True)
def tune(
    source: Data,
    trials: Annotated[int, typer.Option(metavar="N", min=1, help="Models to train.")] = 20,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Stores the trials, to resume a search.")] = None,
    model: Model = None,
    items: Items = None,
    recipe: Recipe = None,
    test: Test = None,
    min_item_count: MinItemCount = 1,
    seed: Seed = 0,
    overrides: SettingOverrides = None,
    device: Device = None,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Search for settings on validation sessions. The test set is split off and unused; --set fixes a setting."""
    fixed, attributes = parse_overrides(overrides), reader.read_attributes(items, source)
    train = reader.split(reader.read_sessions(source), test, min_item_count)[0]
    options: dict[str, Any] = {"model": model, "recipe": recipe or "fast", "device": device}
    result = fastsess.tune(train, attributes=attributes, trials=trials, seed=seed, out=out, **options, **fixed)
    if as_json:
        print_json(asdict(result))
        return
    columns = ("hr@20", "mrr@20", "ndcg@20")
    rows = {"first trial": result.trials[0]["metrics"], "best trial": result.metrics}
    print_table(
        ["validation, percent", *map(str.upper, columns)],
        ([label, *(format_percent(row[key]) for key in columns)] for label, row in rows.items()),
    )
    formatted = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in result.settings.items()}
    print("\nTrain with: " + " ".join(f"--set {name}={value}" for name, value in formatted.items()))
