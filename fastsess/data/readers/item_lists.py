"""Allow and deny lists: one column of item ids, with or without a header and other columns.

Such lists often have no header, so a model's known ids resolve ambiguous layouts.
"""

import csv
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from fastsess.data.formats import ITEM_KEYS, ITEM_LIST_KEYS, MAX_HEADER_LINE, to_column_key
from fastsess.data.ids import format_id
from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.scratch import open_scratch
from fastsess.data.readers.sources.containers import TableFile, unpack_source
from fastsess.data.readers.sources.delimited import DELIMITERS, create_reader
from fastsess.data.readers.sources.frames import is_frame
from fastsess.errors import InputError

_PADDING = " \t\u00a0\u200b\u3000\ufeff"
_FLOAT_INTEGER = re.compile(r"(-?\d+)\.0+")
_TEXT_FORMULA = re.compile(r'="(.*)"')
_COMMENT = re.compile(r"\s(#|//).*")
_FALLBACK_KEYS = ("id", "url")  # beside a column such as "sku", these are not the item's id


@dataclass(frozen=True)
class _ListOptions(LogOptions):
    is_log = False

    def format_encoding_hint(self) -> str:
        return "save it as UTF-8"


def read_item_ids(source: Any, *, known_ids: Iterable[object] | None = None) -> list[str]:
    """Read the ids of an allow or deny list, as text.

    Args:
        source: A path, data frame, Series, array or iterable. In a table, the ids are in the column with a name such
            as item_id, or else in the column that holds `known_ids`, or else in the first column.
        known_ids: A model's item ids, which resolve an ambiguous layout or spelling.

    Raises:
        InputError: If `source` is unreadable, or its id column is ambiguous.

    Example:
        >>> read_item_ids([7, "007"])
        ['7', '007']
    """
    if isinstance(source, str | os.PathLike):
        name, resolver = os.fspath(source), _IdResolver(known_ids)
        with open_scratch() as scratch:
            files = list(unpack_source(name, scratch, _ListOptions()))
            ids = [text for file in files for text in _read_file(file, resolver)]
        return resolver.resolve_ids(ids, name)
    if is_frame(source):
        return _select_named_column(_read_frame(source), "the data frame", _IdResolver(known_ids))
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise InputError(f"expected a list of item ids, not {source!r}")
    if getattr(source, "ndim", 1) == 2 and source.shape[1] == 1:  # type: ignore[attr-defined]
        source = source[:, 0]  # type: ignore[index]
    return list(map(format_id, _to_list(source)))


class _IdResolver:
    """Maps text to a known id, undoing the formatting that spreadsheets and other systems apply."""

    def __init__(self, known_ids: Iterable[object] | None) -> None:
        self.ids = set() if known_ids is None else set(map(format_id, known_ids))
        self.ids_by_spelling = {normalize("NFKC", text): text for text in sorted(self.ids) if not text.isascii()}

    def resolve_id(self, text: str) -> str:
        if text in self.ids:
            return text
        if (uncommented := _COMMENT.sub("", text).rstrip()) in self.ids:
            return uncommented
        if match := _FLOAT_INTEGER.fullmatch(text) or _TEXT_FORMULA.fullmatch(text):
            return match[1]
        spelling = normalize("NFKC", text)
        return spelling if spelling in self.ids else self.ids_by_spelling.get(spelling, text)

    def count_matches(self, texts: Iterable[str]) -> int:
        return sum(self.resolve_id(text) in self.ids for text in texts) if self.ids else 0

    def resolve_ids(self, texts: list[str], name: str) -> list[str]:
        ids = list(map(self.resolve_id, texts))
        if unknown_ids := [text for text in ids if text not in self.ids]:
            unlisted = {text.casefold().lstrip("0"): text for text in sorted(self.ids.difference(ids))}
            for text in unknown_ids:
                if similar := unlisted.get(text.casefold().lstrip("0")):
                    raise InputError(
                        f"{text!r} in {name} is unknown, and differs from the item {similar!r} only in letter case or "
                        "leading zeros; write ids as the click log does, or remove that entry"
                    )
        return ids


def _read_file(file: TableFile, resolver: _IdResolver) -> list[str]:
    if file.format not in ("delimited text", "workbook"):
        from fastsess.data.readers.sources.tables import read_text_columns

        return _select_named_column(read_text_columns(file), file.name, resolver)
    lines = [line.strip(" \u00a0\ufeff") for line in file.path.read_text("utf-8").split("\n") if line.strip(_PADDING)]
    lines = lines[1:] if lines and re.fullmatch("sep=.", lines[0]) else lines
    if not lines:
        return []
    delimiters = [delimiter for delimiter in DELIMITERS if any(delimiter in line for line in lines)] or [","]
    delimiters.sort(key=lambda delimiter: -sum(delimiter in line for line in lines))
    for delimiter in delimiters:
        if (ids := _select_by_header(_split_lines(lines, delimiter, file.name), file.name, resolver)) is not None:
            return ids
    # No header. A line that is itself a known id is never split.
    lines = [_quote_cell(line) if resolver.count_matches([line]) else line for line in lines]
    tables = [_split_lines(lines, delimiter, file.name) for delimiter in delimiters]
    rows = max(tables, key=lambda rows: sum(resolver.count_matches(row) > 0 for row in rows))
    return list(filter(None, rows[0])) if len(rows) == 1 else _select_by_content(_transpose(rows), file.name, resolver)


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _split_lines(lines: list[str], delimiter: str, name: str) -> list[list[str]]:
    """Parse `lines` as CSV. If quotes are unbalanced, parse each line separately so that no row is lost."""
    try:
        try:
            rows = list(create_reader((f"{line}\n" for line in lines), delimiter, strict=True))
        except csv.Error:
            rows = [next(create_reader([line], delimiter)) for line in lines]
    except csv.Error as error:
        raise InputError(f"cannot read {name}: {error}") from None
    return [[cell.strip(_PADDING) for cell in row] for row in rows]


def _select_by_header(rows: list[list[str]], name: str, resolver: _IdResolver) -> list[str] | None:
    """Return the ids under an item header, or None if there is no such header above the first known id."""
    max_width = max(map(len, rows))
    for index, row in enumerate(rows[:MAX_HEADER_LINE]):
        if resolver.count_matches(row):
            break
        is_label = len(row) == 1 < max_width and to_column_key(row[0]) not in ITEM_KEYS  # a title, such as "Products"
        if not is_label and (indices := _find_item_indices(row)):
            columns = [[cells[column] for cells in rows[index + 1 :] if column < len(cells)] for column in indices]
            return _select_by_content(columns, name, resolver, has_header=True)
    return None


def _select_named_column(columns: dict[str, list[str]], name: str, resolver: _IdResolver) -> list[str]:
    values = list(columns.values())
    indices = _find_item_indices(list(columns))
    return _select_by_content([values[index] for index in indices] or values, name, resolver, has_header=bool(indices))


def _find_item_indices(names: list[str]) -> list[int]:
    keys = list(map(to_column_key, names))
    indices = [index for index, key in enumerate(keys) if key in ITEM_KEYS | ITEM_LIST_KEYS or key == "key"]
    return sorted(indices, key=lambda index: keys[index] in _FALLBACK_KEYS)


def _select_by_content(
    columns: list[list[str]], name: str, resolver: _IdResolver, has_header: bool = False
) -> list[str]:
    columns = [values for column in columns if (values := list(filter(None, column)))]
    if len(columns) > 1 and not has_header:
        columns = [column for column in columns if not _is_row_index(column)] or columns
    if len(columns) <= 1 or not resolver.ids:
        return columns[0] if columns else []
    counts = list(map(resolver.count_matches, columns))
    matching = [column for column, count in zip(columns, counts, strict=True) if 2 * count > max(counts)]
    if has_header or len(matching) == 1:
        return (matching or columns)[0]
    problem = "several hold known item ids" if matching else "none holds a known item id"
    raise InputError(f"{name} has {len(columns)} columns and {problem}; name the right one item_id in a header row")


def _is_row_index(column: list[str]) -> bool:
    """Return whether `column` is 0, 1, 2, ..., as in the index that pandas writes."""
    return len(column) > 1 and column == list(map(str, range(len(column))))


def _transpose(rows: list[list[str]]) -> list[list[str]]:
    columns: list[list[str]] = [[] for _ in range(max(map(len, rows)))]
    for row in rows:
        for column, cell in zip(columns, row, strict=False):
            column.append(cell)
    return columns


def _read_frame(frame: Any) -> dict[str, list[str]]:
    """The columns that could hold ids, as text."""
    if hasattr(frame, "read_all"):
        frame = frame.read_all()
    elif hasattr(frame, "iloc"):
        index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(index_names) if index_names else frame
    elif hasattr(frame, "collect_schema"):
        frame = frame.lazy().collect()
    names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    item_names = [names[index] for index in _find_item_indices(names)]
    if item_names or len(names) == 1:
        return {name: list(map(format_id, _to_list(frame[name]))) for name in item_names or names}
    return {name: [str(value).removesuffix(".0") for value in _to_list(frame[name])] for name in names}


def _to_list(values: Any) -> Collection[object]:
    """Python values, without nulls."""
    for method in ("dropna", "drop_nulls", "drop_null", "to_pylist", "tolist"):
        if hasattr(values, method):
            values = getattr(values, method)()
    return list(values)
