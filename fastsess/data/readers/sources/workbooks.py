"""One sheet of an Excel or OpenDocument workbook as CSV, with a line for each row."""

import csv
from datetime import date, time
from pathlib import Path
from typing import Any

from fastsess.data.formats import ITEM_KEYS, MAX_HEADER_LINE, get_role_keys, to_column_key
from fastsess.data.readers.options import LogOptions
from fastsess.errors import InputError


def convert_workbook(path: Path, name: str, sheet_name: str | None, output_path: Path, options: LogOptions) -> str:
    """Writes the sheet `sheet_name`, or else the only one that has the needed columns. Returns its name."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            all_names = workbook.sheet_names
            names = [candidate for candidate in all_names if sheet_name in (None, candidate)]
            if len(names) > 1:
                scores = [
                    _score_sheet(_read_sheet(workbook, candidate, MAX_HEADER_LINE), options) for candidate in names
                ]
                names = [candidate for candidate, score in zip(names, scores, strict=True) if score == max(scores)]
            if len(names) != 1:
                raise InputError(
                    f"{name} has the sheets {', '.join(map(repr, all_names))}; "
                    f"choose one, as in '{name}/{(names or all_names or ['Sheet1'])[0]}'"
                )
            rows = _read_sheet(workbook, names[0])
    except CalamineError as error:
        raise InputError(f"cannot read the workbook {name}: {error}") from None
    with output_path.open("w", encoding="utf-8", newline="") as target:
        cells = (list(map(_format_cell, row)) for row in rows)
        csv.writer(target, lineterminator="\n").writerows(row if any(row) else [] for row in cells)
    return names[0]


def _read_sheet(workbook: Any, name: str, row_count: int | None = None) -> list[list[Any]]:
    return workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False, nrows=row_count)


def _score_sheet(rows: list[list[Any]], options: LogOptions) -> tuple[bool, bool, bool]:
    """(has rows, has an item column, has a session or user column exactly if a log is expected)."""
    keys = {to_column_key(cell) for row in rows for cell in row if isinstance(cell, str)}
    item_keys = {to_column_key(options.item)} if options.item else ITEM_KEYS
    group_keys = get_role_keys("session", "user") | {
        to_column_key(name) for name in (options.session, options.user) if name
    }
    return bool(rows), bool(keys & item_keys), bool(keys & group_keys) == options.is_log


def _format_cell(value: object) -> str:
    if isinstance(value, float):  # a spreadsheet keeps 15 digits, so a longer id must not look exact
        return f"{value:.14E}" if abs(value) >= 1e15 else repr(value).removesuffix(".0")
    if isinstance(value, date | time):
        return value.isoformat()
    return " ".join(str(value).strip().splitlines())
