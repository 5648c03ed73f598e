"""Applies the stored reading options of one log as defaults for another, where it has the columns they refer to."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import timedelta
from typing import Any

from fastsess.data.formats import to_column_key
from fastsess.data.readers.database import quote_name
from fastsess.data.readers.options import LogOptions, parse_name_list
from fastsess.data.readers.schema.columns import Columns, find_columns
from fastsess.data.readers.sources.tables import open_table
from fastsess.errors import InputError

_FILE_OPTIONS = ["encoding", "delimiter", "quoting", "header", "format"]
_TIME_OPTIONS = ("date_order", "time_unit", "time_format")
_COLUMN_OPTIONS = [option.name for option in fields(LogOptions) if option.metadata["metavar"] == "COLUMN"]


def export_options(options: LogOptions, time_column: str | None) -> dict[str, Any]:
    """Return the options that are set, as JSON values. Options about the time format also name their column."""
    values = _get_specified(options)
    if time_column is not None and values.keys() & _TIME_OPTIONS:
        values.setdefault("time", time_column)
    for name, value in values.items():
        if isinstance(value, timedelta):
            values[name] = f"{value.total_seconds()}s"
        elif not isinstance(value, str | int | float):
            values[name] = parse_name_list(value)
    return values


def add_file_defaults(source: Any, options: LogOptions, defaults: Mapping[str, Any]) -> LogOptions:
    """Add the fewest of the default encoding, delimiter and header with which `source` shows an item column.

    A default encoding would garble UTF-8 text, and a default header would turn a file's own header into a row.
    """
    values = {name: value for name, value in defaults.items() if name in _FILE_OPTIONS and not getattr(options, name)}
    if not values or not isinstance(source, str | os.PathLike):
        return options
    layout: dict[str, Any] = {name: value for name, value in values.items() if name in ("format", "quoting")}
    decoding: dict[str, Any] = {name: value for name, value in values.items() if name == "encoding"}
    utf8: dict[str, Any] = dict.fromkeys(decoding, "utf-8")
    candidates: list[dict[str, Any]] = [layout | utf8, layout | decoding, values | utf8, values]
    for index, changes in enumerate(candidates):
        if changes in candidates[:index]:
            continue
        with contextlib.suppress(InputError), open_table(source, candidate := replace(options, **changes)) as table:
            columns = find_columns(table, candidate)
            if _has_column(columns, defaults.get("item")) or columns.list_candidates("item"):
                is_utf8 = bool(utf8) and changes["encoding"] == "utf-8"
                return replace(candidate, encoding=None) if is_utf8 else candidate
    return options


def add_column_defaults(columns: Columns, defaults: Mapping[str, Any]) -> Columns:
    """Add the defaults, other than those of `add_file_defaults`, that apply to these columns."""
    excluded = {*_get_specified(columns.options), *_FILE_OPTIONS}
    values = {name: value for name, value in defaults.items() if name not in excluded}
    if not values:
        return columns
    for name in values.keys() & _COLUMN_OPTIONS:
        if values[name] != "none" and not _has_column(columns, values[name]):
            del values[name]
    LogOptions.from_keywords(values)  # rejects the options of a newer release by name
    merged = replace(columns, options=replace(columns.options, **values))
    time_columns, event_columns = merged.list_candidates("time"), merged.list_candidates("event")
    is_same_time_column = list(map(to_column_key, time_columns)) == [to_column_key(defaults.get("time", ""))]
    if not is_same_time_column or str(columns.types[time_columns[0]]).startswith(("TIMESTAMP", "DATE")):
        values = {name: value for name, value in values.items() if name not in _TIME_OPTIONS}
    if not time_columns:
        values = {name: value for name, value in values.items() if name not in ("gap", "time_zone")}
    if not event_columns:
        values.pop("events", None)
    elif len(event_types := parse_name_list(values.get("events"))) > 1:  # a small log may lack the rare ones
        query = f"SELECT DISTINCT lower({quote_name(event_columns[0])}::VARCHAR) FROM records"
        present = {event_type for (event_type,) in columns.table.database.fetch_rows(query)}
        values["events"] = [name for name in event_types if name.lower() in present] or event_types
    return replace(columns, options=replace(columns.options, **values))


def _get_specified(options: LogOptions) -> dict[str, Any]:
    values = {option: getattr(options, option.name) for option in fields(options)}
    return {option.name: value for option, value in values.items() if value is not option.default}


def _has_column(columns: Columns, name: object) -> bool:
    """Return whether `name` is a column, or a field of the records in a list column, such as "items.sku"."""
    if name is None:
        return False
    keys = [to_column_key(str(name))]
    is_in_list = any(str(name).startswith(f"{column}.") for column in filter(columns.is_list, columns.types))
    return is_in_list or bool(columns.match_keys(keys) or columns.match_nested_keys(keys))
