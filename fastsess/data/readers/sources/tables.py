"""Exposes a file, a glob pattern or a data frame as one DuckDB view."""

import glob
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import duckdb

from fastsess.data.formats import to_column_key
from fastsess.data.readers.database import (
    FLOAT_TYPES,
    Database,
    build_integer_sql,
    build_trim_sql,
    format_cause,
    open_database,
    quote_list,
    quote_name,
    quote_text,
)
from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.sources.containers import TableFile, unpack_source
from fastsess.data.readers.sources.delimited import CsvDialect, detect_dialect
from fastsess.data.readers.sources.frames import prepare_frame
from fastsess.data.readers.sources.quoting import build_csv_scan, resolve_quoting
from fastsess.errors import InputError

MAX_FAST_TRIM_COLUMNS = 40  # the time to plan `build_trim_sql` grows with the square of the number of columns


@dataclass(frozen=True)
class TablePart:
    file: TableFile
    dialect: CsvDialect | None = None  # of delimited text
    schema: str = ""  # of Parquet

    def locate_row(self, row: int) -> str:
        lines = self.dialect.iterate_records(self.file.path) if self.dialect else self._iterate_json_lines()
        for line, _ in islice(lines, row, None):
            return f"{self.file.name}, {'row' if self.file.format == 'workbook' else 'line'} {line}"
        return f"{self.file.name}, row {row + 1}"

    def find_parse_error(self, options: LogOptions) -> str | None:
        """Describe the first malformed line. The file is reparsed, since DuckDB reports records and not lines."""
        if self.dialect:
            return self.dialect.find_parse_error(self.file.path, options)
        for line, text in self._iterate_json_lines():
            try:
                if not isinstance(json.loads(text), dict):
                    return f"line {line}: expected a JSON object"
            except (ValueError, RecursionError):  # fmt: skip
                return f"line {line}: malformed JSON in {text[:80]!r}"
        return None

    def _iterate_json_lines(self) -> Iterator[tuple[int, str]]:
        """(line number, text) of each record; nothing unless the file has a record to a line."""
        if self.file.format != "JSON":
            return
        with self.file.path.open(encoding="utf-8") as file:
            lines = ((line, text.strip()) for line, text in enumerate(file, 1) if text.strip())
            first = next(lines)
            if not first[1].startswith("[") and first[1] != "{":
                yield first
                yield from lines


@dataclass(frozen=True)
class Table:
    """An open source. Its rows, in file order, are the DuckDB view `source`."""

    database: Database
    name: str
    parts: list[TablePart]  # none for a data frame

    def locate_row(self, row: int) -> str:
        """Return the file and line of the zero-based `row`, for error messages."""
        for part in self.parts:
            (count,) = self.database.fetch_row(f"SELECT count(*) FROM ({_build_scan(self.database, [part])})")
            if row < count:
                return part.locate_row(row)
            row -= count
        return f"{self.name}, row {row} (counting from 0)"

    def describe(self) -> dict[str, str]:
        if not self.parts:
            return {"format": "data frame"}
        file, dialect = self.parts[0].file, self.parts[0].dialect
        description = {"format": file.format} | ({"files": str(len(self.parts))} if len(self.parts) > 1 else {})
        if file.format == "workbook":
            return description | {"sheet": file.name.rpartition("/")[2]}
        if dialect is None or len(dialect.names) == 1:
            return description
        header = f"line {dialect.skipped_lines}" if dialect.skipped_lines else "none"
        quoting = {} if dialect.quoting == "double" else {"quoting": dialect.quoting}
        return description | {"delimiter": repr(dialect.delimiter), "header": header} | quoting


@contextmanager
def open_table(source: Any, options: LogOptions) -> Iterator[Table]:
    """Open `source` as a `Table`. DuckDB scans lazily, so its errors become `InputError` within the context."""
    is_path = isinstance(source, str | os.PathLike)
    with open_database() as database:
        table = Table(database, os.fspath(source) if is_path else "the data frame", [])
        try:
            if is_path:
                for file in unpack_source(table.name, database.scratch, options):
                    table.parts.append(_inspect_file(database, file, options))
                database.execute(f"CREATE VIEW source AS {_build_union(database, table.parts)}")
            else:
                database.execute(f"SET pandas_analyze_sample = {2**62}")  # infer object columns from every row
                database.connection.register("frame", prepare_frame(source))
                database.execute("CREATE VIEW source AS FROM frame")
            yield table
        except duckdb.Error as error:
            raise InputError(_format_read_error(error, table, options)) from None


def read_text_columns(file: TableFile) -> dict[str, list[str]]:
    """Every column of a small Parquet, JSON or XML table, with lists flattened and without nulls."""
    with open_database() as database:
        part = TablePart(file)
        try:
            database.execute(f"CREATE TABLE source AS {_build_scan(database, [part])}")
        except duckdb.Error as error:
            raise InputError(_format_read_error(error, Table(database, file.name, [part]), LogOptions())) from None
        columns = {}
        for name, type_ in database.get_column_types("FROM source").items():
            value = f"unnest({quote_name(name)})" if type_.id == "list" else quote_name(name)
            rows = database.fetch_rows(f"SELECT trim(({value})::VARCHAR) FROM source")
            columns[name] = [text for (text,) in rows if text]
        return columns


def _inspect_file(database: Database, file: TableFile, options: LogOptions) -> TablePart:
    if file.format == "Parquet":
        return TablePart(file, schema=str(database.get_column_types(_build_scan(database, [TablePart(file)]))))
    if file.format not in ("delimited text", "workbook"):
        return TablePart(file)
    dialect = detect_dialect(
        file.path, file.name, replace(options, delimiter=",") if file.format == "workbook" else options
    )
    return TablePart(file, resolve_quoting(database, file, dialect, options))


def _build_union(database: Database, parts: list[TablePart]) -> str:
    """Return SQL that concatenates `parts` by column key. A column that is text in any file is text in all."""
    groups = groupby(parts, lambda part: (part.file.format, part.dialect, part.schema, list(part.file.partition)))
    scans = [_build_scan(database, list(group)) for _, group in groups]
    if len(scans) == 1:
        return scans[0]
    schemas = list(map(database.get_column_types, scans))
    names: dict[str, str] = {}
    type_ids, ambiguous_keys = defaultdict(set), set()
    for schema in schemas:
        keys = list(map(to_column_key, schema))
        ambiguous_keys |= {key for key in keys if keys.count(key) > 1}
        for key, (name, type_) in zip(keys, schema.items(), strict=True):
            names.setdefault(key, name)
            type_ids[key].add(type_.id)

    def build_column(name: str, type_id: str) -> str:
        key, sql = to_column_key(name), quote_name(name)
        if type_id in FLOAT_TYPES and "varchar" in type_ids[key]:
            sql = f"coalesce(({build_integer_sql(sql, type_id)})::VARCHAR, {sql}::VARCHAR)"
        return f"{sql} AS {quote_name(name if key in ambiguous_keys else names[key])}"

    return " UNION ALL BY NAME ".join(
        f"SELECT {', '.join(build_column(name, type_.id) for name, type_ in schema.items())} FROM ({scan})"
        for scan, schema in zip(scans, schemas, strict=True)
    )


def _build_scan(database: Database, parts: list[TablePart]) -> str:
    """The rows of files that have one format and one set of columns."""
    first, paths = parts[0], [glob.escape(str(part.file.path)) for part in parts]
    arguments = f"{quote_list(paths)}, hive_partitioning = false"
    selected = ["*"]
    if first.dialect:
        scan, names = build_csv_scan(first.dialect, paths), enumerate(first.dialect.names)
        trim = build_trim_sql if len(first.dialect.names) <= MAX_FAST_TRIM_COLUMNS else "trim({})".format
        selected = [f"nullif({trim(f'c{index}')}, '') AS {quote_name(name)}" for index, name in names]
    elif first.file.format == "Parquet":
        scan = f"read_parquet({arguments}, binary_as_string = true)"
    else:
        types = database.get_column_types(
            f"FROM read_json({arguments}, union_by_name = true, sample_size = -1, records = true, "
            "field_appearance_threshold = 0, map_inference_threshold = -1, maximum_depth = 5)"
        )
        columns = ", ".join(f"{quote_text(name)}: {quote_text(_to_text_type(type_))}" for name, type_ in types.items())
        scan = f"read_json({arguments}, records = true, columns = {{{columns}}})"
    if first.file.partition:
        stored_keys = set(map(to_column_key, database.get_column_types(f"SELECT {', '.join(selected)} FROM {scan}")))
        for key in (key for key in first.file.partition if to_column_key(key) not in stored_keys):
            values = quote_list(part.file.partition[key] for part in parts)
            selected.append(f"nullif({values}[file_index::BIGINT + 1], '') AS {quote_name(key)}")
    return f"SELECT {', '.join(selected)} FROM {scan}"


def _to_text_type(type_: Any) -> str:
    """Return `type_` with VARCHAR leaves, since DuckDB would convert ids that resemble dates or UUIDs."""
    if type_.id == "list":
        return f"{_to_text_type(type_.child)}[]"
    if type_.id == "struct":
        return f"STRUCT({', '.join(f'{quote_name(name)} {_to_text_type(child)}' for name, child in type_.children)})"
    return "VARCHAR"


def _format_read_error(error: duckdb.Error, table: Table, options: LogOptions) -> str:
    cause = format_cause(error)
    for part in table.parts:
        if isinstance(error, duckdb.InvalidInputException) and (problem := part.find_parse_error(options)):
            return f"{part.file.name}, {problem}"
    for part in reversed(table.parts):  # one scratch path may be the prefix of a later one
        cause = cause.replace(str(part.file.path), part.file.name)
    return f"cannot read {table.name}: {cause}"
