"""JSON and XML documents that hold a table in another shape than a sequence of records, rewritten as JSON Lines."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from fastsess.data.formats import ITEM_KEYS, ITEM_LIST_KEYS, MAPPING_KEY_COLUMN, get_role_keys, to_column_key
from fastsess.data.readers.options import LogOptions
from fastsess.errors import InputError

MAX_XML_FIELD_DEPTH = 3
Record = dict[str, Any]


def convert_json(path: Path, name: str, options: LogOptions) -> bool:
    """Rewrites `path` in place, unless it is JSON Lines or an array of records. Returns whether it did."""
    with path.open(encoding="utf-8") as file:
        start = "".join(file.read(4096).split())
        if not start and not file.read().strip():
            raise InputError(f"{name} is empty")
        if start.startswith("[{"):
            return False
        file.seek(0)
        lines = filter(str.strip, file)
        first_line, second_line = next(lines), next(lines, "")
        try:
            if second_line and first_line.strip().startswith("{") and first_line.strip().endswith("}"):
                return False
            if second_line and first_line.strip().endswith("]") and not start.startswith(("[[", "{")):
                document = [json.loads(line) for line in chain([first_line, second_line], lines)]
            else:
                file.seek(0)
                document = json.load(file)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":  # concatenated objects, which DuckDB reads
                return False
            raise InputError(f"{name}, line {error.lineno}: malformed JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"cannot read {name}: {error}") from None
    if not isinstance(document, list | dict):
        raise InputError(f"{name} holds one JSON value, not a table")
    records = _extract_records(document, options)
    if records is not None:
        _write_records(records, path)
    return records is not None


def _extract_records(document: list[Any] | Record, options: LogOptions) -> Iterable[Record] | None:
    """Return the records of `document`, or None if it is a single record or not a table."""
    if isinstance(document, list):
        if not options.is_log and all(isinstance(row, list) and len(row) == 3 for row in document):
            return (dict(zip(("item", "parent", "leaf"), row, strict=True)) for row in document)
        return (
            row if isinstance(row, dict) else {"items" if isinstance(row, list) else "item": row} for row in document
        )
    if not document:
        return []
    if isinstance(document.get("columns"), list) and _is_list_of(document.get("data"), list):  # pandas' orient="split"
        return (dict(zip(document["columns"], row, strict=False)) for row in document["data"])
    item_keys = {to_column_key(options.item)} if options.item else ITEM_KEYS
    values, keys = list(document.values()), set(map(to_column_key, document))
    if keys & item_keys:  # one entry for each column
        if all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):
            rows = dict.fromkeys(chain.from_iterable(values))
            return ({name: column.get(row) for name, column in document.items()} for row in rows)
        if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    if (options.is_log and keys & get_role_keys("session", "user")) or keys & (item_keys - {"id"}):
        return None
    tables = [value for value in values if _is_list_of(value, dict)]
    if len(tables) == 1:  # an API response, such as {"count": 2, "data": [...]}
        return tables[0]
    if all(isinstance(value, dict) for value in values):
        is_indexed = list(document) == list(map(str, range(len(document))))  # pandas' orient="index"
        if is_indexed and item_keys.intersection(map(to_column_key, values[0])):
            return values
        key_column = "session" if options.is_log else MAPPING_KEY_COLUMN
        return ({key_column: key, **value} for key, value in document.items())
    if options.is_log and all(isinstance(value, list) for value in values) and not keys & ITEM_LIST_KEYS:
        return ({"session": key, "items": value} for key, value in document.items())
    return None


def convert_xml(stream: IO[bytes], name: str, path: Path) -> None:
    """Write the largest group of same-tag elements with an item id to `path`, as JSON Lines."""
    try:
        root = ElementTree.parse(stream).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{name} is not well-formed XML: {error}") from None
    groups: dict[str, list[ElementTree.Element]] = defaultdict(list)
    for element in root.iter():
        if len(element) or len(element.attrib) > 1:
            groups[element.tag].append(element)
    if not groups:
        raise InputError(f"{name} has no XML elements with fields")

    def score_group(elements: list[ElementTree.Element]) -> tuple[bool, int]:
        names = [*elements[0].attrib, *(child.tag for child in elements[0] if not len(child))]
        has_id = any(to_column_key(_get_local_name(name)) in ITEM_KEYS for name in names)
        return has_id, sum(len(element) + len(element.attrib) for element in elements)

    records: list[Record] = []
    repeated_fields: set[str] = set()
    for element in max(groups.values(), key=score_group):
        fields = defaultdict(list)
        for field, value in _iterate_fields(element, "", 1):
            fields[field].append(value)
        repeated_fields.update(field for field, values in fields.items() if len(set(values)) > 1)
        records.append(fields)
    _write_records(
        ({key: value if key in repeated_fields else value[0] for key, value in record.items()} for record in records),
        path,
    )


def _iterate_fields(element: ElementTree.Element, prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for attribute, value in element.attrib.items():
        yield prefix + _get_local_name(attribute), value
    for child in element:
        name = prefix + child.get("name", _get_local_name(child.tag))  # as in <param name="colour">red</param>
        if text := (child.text or "").strip():
            yield name, text
        elif depth < MAX_XML_FIELD_DEPTH:
            yield from _iterate_fields(child, f"{name}.", depth + 1)


def _get_local_name(tag: str) -> str:
    return tag.rpartition("}")[2]


def _is_list_of(value: Any, element_type: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], element_type)


def _write_records(records: Iterable[Record], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records)
