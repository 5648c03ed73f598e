"""Atomic writing of result tables as CSV, TSV or Parquet."""

import json
import os
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import format_id
from fastsess.data.readers.database import Database, format_cause, open_database, quote_name, quote_text
from fastsess.data.readers.scratch import open_scratch
from fastsess.errors import InputError
from fastsess.utils.escaping import escape_formula

_COPY_OPTIONS = {
    ".csv": "FORMAT csv",
    ".csv.gz": "FORMAT csv, COMPRESSION gzip",
    ".tsv": "FORMAT csv, DELIMITER '\t'",
    ".parquet": "FORMAT parquet",
}


def check_table_path(path: str | os.PathLike[str]) -> str:
    """Raise `InputError` unless `write_table` can write to `path`, and return its suffix."""
    path = Path(path)
    suffix = next((suffix for suffix in _COPY_OPTIONS if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(f"cannot infer the file format of {path}: end its name with {', '.join(_COPY_OPTIONS)}")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(
            f"cannot write {path}: {'it is a directory' if path.is_dir() else 'its directory does not exist'}"
        )
    return suffix


def write_table(columns: dict[str, NDArray[Any]], path: str | os.PathLike[str]) -> None:
    """Write a table atomically.

    To prevent formula injection in spreadsheets, an id in CSV or TSV that starts with =, +, -, @, a tab or a carriage
    return is prefixed with an apostrophe, unless it is a negative integer. Parquet stores every id unchanged.

    Args:
        columns: One [rows] array per column name. Object and string arrays are ids, written as text; None is null.
        path: The output file, ending in .csv, .csv.gz, .tsv or .parquet.

    Raises:
        InputError: If the suffix is unknown, `path` is not writable, or the columns' shapes differ.

    Example:
        >>> write_table({"item": np.array(["a", "=1+1"]), "rank": np.array([1, 2])}, "top.csv")
        >>> Path("top.csv").read_text().split()
        ['item,rank', 'a,1', "'=1+1,2"]
    """
    suffix, path = check_table_path(path), Path(path)
    if len({np.shape(values) for values in columns.values()}) != 1 or np.ndim(next(iter(columns.values()))) != 1:
        raise InputError("a table needs one-dimensional columns of one length")
    format_cell = format_id if suffix == ".parquet" else _escape_formula
    with open_database() as database, open_scratch(path.parent, ".fastsess-") as scratch:
        arrays: dict[str, NDArray[Any]] = {"line": np.arange(len(next(iter(columns.values()))))}
        selected, joins = [], ""
        for index, (name, values) in enumerate(columns.items()):
            sql = alias = f"c{index}"
            arrays[alias] = np.ascontiguousarray(values)
            if arrays[alias].dtype.kind in "OUT":
                arrays[alias], texts = _factorize_values(arrays[alias].tolist())
                _create_text_table(
                    database, f"{alias}_texts", [None if text is None else format_cell(text) for text in texts]
                )
                sql, joins = f"{alias}_texts.text", f"{joins} JOIN {alias}_texts ON {alias}_texts.rowid = {alias}"
            selected.append(f"{sql} AS {quote_name(format_cell(name))}")
        database.connection.register("result", arrays)
        temporary_path = (scratch.directory / "table").absolute()
        try:
            rows = f"SELECT {', '.join(selected)} FROM result {joins} ORDER BY result.line"
            database.execute(f"COPY ({rows}) TO {quote_text(temporary_path)} ({_COPY_OPTIONS[suffix]})")
        except duckdb.IOException as error:
            raise InputError(f"cannot write {path}: {format_cause(error)}") from None
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


def _escape_formula(value: object) -> str:
    return escape_formula(format_id(value))


def _factorize_values(values: list[Any]) -> tuple[NDArray[np.int64], list[Any]]:
    """(codes, distinct values): DuckDB takes object arrays only with pandas installed, and then guesses their type."""
    code_by_value = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(code_by_value.__getitem__, values), np.int64, len(values)), list(code_by_value)


def _create_text_table(database: Database, table: str, texts: list[str | None]) -> None:
    """Create a one-column table from a JSON parameter, which DuckDB binds much faster than a Python list."""
    query = f"""CREATE TABLE {table} AS SELECT unnest(from_json(?, '["VARCHAR"]')) AS text"""
    database.connection.execute(query, [json.dumps(texts)])
