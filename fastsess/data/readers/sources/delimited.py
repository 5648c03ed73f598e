"""Detection of the header line and delimiter of CSV-like text, and mapping of rows to line numbers."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

from fastsess.data.formats import (
    ALIASES,
    FORMATS,
    ITEM_KEYS,
    ITEM_LIST_KEYS,
    MAX_HEADER_LINE,
    get_role_keys,
    to_column_key,
)
from fastsess.data.readers.options import LogOptions, parse_name_list
from fastsess.errors import InputError

DELIMITERS = (",", ";", "\t", "|", "::", "\x01")
MAX_LINE_LENGTH = 2_000_000
MAX_COLUMNS = 2_000
MAX_HEADER_LINE_BREAKS = 20
UNNAMED_PREFIX = "Unnamed: "  # as pandas calls such a column
_UNIT_SEPARATOR = "\x1f"  # stands in for a delimiter of several characters, which the csv module does not take


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    names: tuple[str, ...]
    skipped_lines: int  # before the first row, the header included
    format: str | None = None  # the named format that supplied the names
    quoting: str = "double"
    is_spaced: bool = False  # the header has a space after a delimiter

    def iterate_records(self, path: Path, strict: bool = False) -> Iterator[tuple[int, list[str] | None]]:
        """(line number, fields) of each row, slowly: for error messages. None stands for a row with no end."""
        with path.open(encoding="utf-8") as file:
            for _ in range(self.skipped_lines):
                file.readline()
            reader = create_reader(file, self.delimiter, self.quoting, strict)
            line = self.skipped_lines + 1
            try:
                for fields in reader:
                    if fields:
                        yield line, fields
                    line = self.skipped_lines + reader.line_num + 1
            except csv.Error:
                yield line, None

    def find_parse_error(self, path: Path, options: LogOptions) -> str | None:
        for line, fields in self.iterate_records(path, strict=True):
            if fields is None:
                return (
                    f"line {line}: a quoted field is not closed properly, or is too long; "
                    f"if quotes are ordinary characters in this file, set {options.format_option('quoting')} to none"
                )
            if len(fields) < len(self.names) or any(fields[len(self.names) :]):
                text = self.delimiter.join(fields)
                return f"line {line}: expected {len(self.names)} fields but found {len(fields)} in {text[:80]!r}"
        return None


def create_reader(lines: Iterable[str], delimiter: str, quoting: str = "double", strict: bool = False) -> Any:
    if len(delimiter) > 1:
        lines = (line.replace(delimiter, _UNIT_SEPARATOR) for line in lines)
    return csv.reader(
        lines,
        delimiter=delimiter if len(delimiter) == 1 else _UNIT_SEPARATOR,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quoting == "backslash" else None,
        skipinitialspace=True,
        strict=strict,
    )


def detect_dialect(path: Path, name: str, options: LogOptions) -> CsvDialect:
    with path.open(encoding="utf-8") as file:
        head = [file.readline(MAX_LINE_LENGTH) for _ in range(MAX_HEADER_LINE)]
    lines = {line_number: line.rstrip("\n") for line_number, line in enumerate(head, 1) if line.strip()}
    if not lines:
        raise InputError(f"{name} is empty")
    for line_number, line in lines.items():
        if len(line) == MAX_LINE_LENGTH:
            raise InputError(f"{name}, line {line_number} is longer than {MAX_LINE_LENGTH:,} characters")
    if options.format == "sequences":
        return CsvDialect(_UNIT_SEPARATOR, ("line",), 0, "sequences", "none")
    delimiters = DELIMITERS if options.delimiter is None else (options.delimiter.replace("\\t", "\t"),)
    if not 1 <= len(delimiters[0].encode()) <= 4 or set(delimiters[0]) & set('"\r\n'):
        raise InputError(f"{options.format_option('delimiter')} must be 1 to 4 bytes, with no quote or line end")

    first_line = next(iter(lines.values()))
    names, format_name = parse_name_list(options.header), None
    for candidate, layout in FORMATS.items():
        matches = layout.first_line and options.format is None and re.fullmatch(layout.first_line, first_line.strip())
        if not names and (matches or (layout.first_line and options.format == candidate)):
            names, format_name = layout.signature.split(), candidate
    if names:
        delimiter = min(delimiters, key=lambda delimiter: abs(len(split_line(first_line, delimiter)) - len(names)))
        if list(map(to_column_key, split_line(first_line, delimiter))) != list(map(to_column_key, names)):
            return CsvDialect(delimiter, _deduplicate_names(names), 0, format_name)

    headers = [header for delimiter in delimiters for header in _score_headers(head, lines, delimiter, options)]
    if not headers and options.delimiter is None:
        headers = [header for header in _score_headers(head, lines, " ", options) if header[0][0]]
    has_item_header = any(score[0] for score, *_ in headers)
    if not has_item_header and to_column_key(first_line) in ITEM_LIST_KEYS:  # one column, with a session in each row
        headers = [((), next(iter(lines)), _UNIT_SEPARATOR, [first_line.strip('" ')])]
    if not headers:
        raise InputError(
            f"{name} has no header with two columns, and starts with {first_line[:60]!r}; name its separator with "
            f"{options.format_option('delimiter')}, or set {options.format_option('format')} to sequences "
            "if each line is a session"
        )
    _, last_line, delimiter, names = max(headers, key=lambda header: header[0])
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{name} has {len(names):,} columns; at most {MAX_COLUMNS:,} are read")
    with path.open("r+b") as file:  # DuckDB parses quotes in skipped lines, so an unpaired one would hide rows
        file.write("".join(head[:last_line]).replace('"', " ").encode())
    return CsvDialect(delimiter, _deduplicate_names(names), last_line, is_spaced=f"{delimiter} " in head[last_line - 1])


def _score_headers(
    head: list[str], lines: dict[int, str], delimiter: str, options: LogOptions
) -> Iterator[tuple[tuple[int, ...], int, str, list[str]]]:
    """(score, last line number, delimiter, column names) of each record that could be the header.

    DuckDB's own sniffer uses only row widths, and may skip the rows above a ragged row as a title.
    """
    median_width = median_low(sum(map(bool, split_line(line, delimiter))) for line in lines.values())
    item_keys = {to_column_key(options.item)} if options.item else ITEM_KEYS | ITEM_LIST_KEYS
    role_keys = get_role_keys(*ALIASES)
    for line_number, line in lines.items():
        names, last_line = split_line(line, delimiter), line_number
        if line.count('"') % 2:  # a spreadsheet's header cell may hold a line break
            reader = create_reader(head[line_number - 1 : line_number + MAX_HEADER_LINE_BREAKS], delimiter, strict=True)
            cells = _read_cells(reader)
            if len(cells) > 1 and not any(delimiter in cell.partition("\n")[2] for cell in cells):
                names, last_line = [" ".join(cell.split()) for cell in cells], line_number + reader.line_num - 1
        width, keys = sum(map(bool, names)), set(map(to_column_key, names))
        if width >= 2:
            has_item, has_roles, is_full = bool(keys & item_keys), len(keys & role_keys) >= 2, width >= median_width
            # The first line that names the item and is as wide as the rows; failing that, the likeliest.
            score = (1,) if has_item and is_full else (0, has_item, has_roles, median_width >= 2, is_full)
            yield (*score, -line_number, width), last_line, delimiter, names


def split_line(line: str, delimiter: str) -> list[str]:
    return _read_cells(create_reader([line], delimiter))


def _read_cells(reader: Iterator[list[str]]) -> list[str]:
    """The next record, without empty cells at the end, which DuckDB lets a row have too."""
    try:
        cells = [cell.strip() for cell in next(reader)]
    except csv.Error:  # an unclosed quote, or a field of over 128 KB
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _deduplicate_names(names: list[str]) -> tuple[str, ...]:
    """Add a suffix to repeated names. Their keys stay equal, so that selecting one raises an ambiguity error."""
    distinct: dict[str, str] = {}
    for index, name in enumerate(names):
        name = name or f"{UNNAMED_PREFIX}{index}"
        while name.lower() in distinct:
            name = f"{name} ({index + 1})"
        distinct[name.lower()] = name
    return tuple(distinct.values())
