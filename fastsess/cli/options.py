"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fastsess.errors import InputError
from fastsess.registry import DEFAULT_MODEL, DEFAULT_PAPER_MODEL, find_models_with_setting, list_models

Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A click log, a quoted pattern of logs, or a split directory.")
]
Items = Annotated[str | None, typer.Option(metavar="FILE", help="Item attributes: a table, or the log itself.")]
Test = Annotated[
    str | None, typer.Option(metavar="DATA|7d|0.1", help="Test data, a final time span, or a final fraction.")
]
MinItemCount = Annotated[int, typer.Option(metavar="N", help="Drop items with fewer training clicks.")]
_MODEL_DEFAULT = f"{DEFAULT_MODEL}; {DEFAULT_PAPER_MODEL} for paper"
Model = Annotated[str | None, typer.Option(metavar="|".join(list_models()), show_default=_MODEL_DEFAULT)]
Recipe = Annotated[str | None, typer.Option(metavar="fast|paper", show_default="fast")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**63 - 1)]
SettingOverrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
ModelDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="A saved model.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="By default a GPU if there is one.")]
Cold = Annotated[bool, typer.Option("--cold", help="Also rank items that have attributes and no training click.")]
ExcludeSeen = Annotated[bool, typer.Option("--exclude-seen", help="Exclude the items in the session.")]
Allow = Annotated[Path | None, typer.Option(metavar="FILE", help="Only these ids: a list, or a table of items.")]
Deny = Annotated[Path | None, typer.Option(metavar="FILE", help="Never these ids: a list, or a table of items.")]
TopK = Annotated[int, typer.Option("-k", "--k", metavar="N", help="Number of results.")]
Where = Annotated[list[str] | None, typer.Option(metavar="FIELD=VALUE", help="Only items with this attribute value.")]
WhereNot = Annotated[list[str] | None, typer.Option(metavar="FIELD=VALUE", help="Exclude items with this value.")]
MaxPer = Annotated[list[str] | None, typer.Option(metavar="FIELD=N", help="At most N results per value of FIELD.")]
FilterAttributes = Annotated[
    str | None, typer.Option(metavar="FILE", help="Attributes for filters, in place of the model's own.")
]
AllowOverlap = Annotated[bool, typer.Option("--allow-overlap", help="Accept test sessions that were trained on.")]
IgnoreStored = Annotated[
    bool, typer.Option("--ignore-stored-options", help="Do not apply the model's own reading options and split.")
]
ResultsDirectory = Annotated[Path, typer.Option(metavar="DIR", help="For tables, plots and finished runs.")]
Seeds = Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each row.")]
Jobs = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Runs at a time. By default two per GPU, or one per core up to 8."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    if malformed := [override for override in overrides or [] if "=" not in override]:
        raise InputError(f"--set takes KEY=VALUE, not {malformed[0]!r}")
    pairs = (override.partition("=") for override in overrides or [])
    settings = {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
    for name in settings:
        find_models_with_setting(name)  # an unknown name could collide with an argument, such as seed
    return settings
