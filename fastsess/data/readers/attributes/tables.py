"""Attributes from a wide table, from (item, parent, leaf) rows, or from the columns of a click log."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastsess.data.attributes import Attributes, Leaf
from fastsess.data.formats import MAPPING_KEY_COLUMN, MULTI_VALUE_KEYS, to_column_key
from fastsess.data.ids import Ids, Indices
from fastsess.data.readers.attributes.leaves import build_attributes
from fastsess.data.readers.attributes.log_columns import build_value_sql, is_click_log, select_item_columns
from fastsess.data.readers.attributes.vector_columns import (
    build_element_sql,
    build_list_sql,
    detect_vector_columns,
    fetch_vectors,
    select_dimension_columns,
)
from fastsess.data.readers.attributes.vectors import VectorTable, attach_vectors
from fastsess.data.readers.database import Database, build_trim_sql, quote_name, quote_text
from fastsess.data.readers.options import AttributeOptions, parse_name_list
from fastsess.data.readers.schema.columns import Columns, find_columns
from fastsess.data.readers.schema.fields import Field, build_id_field, build_invalid_row_error, build_total_row_sql
from fastsess.data.readers.schema.list_columns import expand_lists
from fastsess.data.readers.schema.time_columns import build_ordering_fields
from fastsess.data.readers.sources.delimited import UNNAMED_PREFIX
from fastsess.data.readers.sources.tables import open_table
from fastsess.errors import InputError


def read_attribute_table(source: Any, options: AttributeOptions) -> tuple[Attributes, list[object] | None]:
    """Return the attributes and, if `options.vectors` may need them, the item id of each row."""
    with open_table(source, options) as table:
        columns, database = find_columns(table, options), table.database
        if columns.list_candidates("session") or columns.list_candidates("user"):
            expand_lists(columns)
        item = build_id_field(columns, find_item_column(columns), "item")
        has_triples = columns.list_candidates("parent") and columns.list_candidates("leaf")
        is_long = bool(options.parent or options.leaf or has_triples)
        vectors, row_ids = None, None
        if is_long:
            cells = _build_long_cells(columns, item, options)
        else:
            is_log = is_click_log(columns, item)
            rows, aliases = _build_wide_rows(columns, item, is_log, options)
            if options.vectors is not None and not is_log:
                row_ids = database.fetch_arrays(f"SELECT item FROM ({rows})")["item"].tolist()
            named = parse_name_list(options.numeric) + parse_name_list(options.categorical)
            candidates = [name for name in aliases if to_column_key(name) not in map(to_column_key, named)]
            if vector_names := detect_vector_columns(columns, candidates):
                lists = {name: build_list_sql(columns, name, aliases.pop(name)) for name in vector_names}
                vectors = fetch_vectors(columns, rows, lists)
                columns.detected_schema["vector columns"] = ", ".join(vector_names)
            cells = _build_wide_cells(columns, rows, aliases, options)
        pairs = _fetch_pairs(database, cells) if cells else None
    attributes = None if pairs is None else build_attributes(*pairs, options, are_fields_selected=not is_long)
    if vectors is not None:
        attributes = attach_vectors(attributes, vectors)
    assert attributes is not None
    return replace(attributes, detected_schema=columns.detected_schema | attributes.detected_schema), row_ids


def read_vector_table(source: Any) -> VectorTable:
    """Read a table of item ids with list columns, or else with one column per dimension."""
    options = AttributeOptions()
    with open_table(source, options) as table:
        columns = find_columns(table, options)
        if not (columns.list_candidates("item") or columns.match_keys(["id"]) or MAPPING_KEY_COLUMN in columns.types):
            raise InputError(f"{table.name} needs a column item_id beside its vectors; {columns.format_names()}")
        item = build_id_field(columns, find_item_column(columns), "item")
        names = [name for name in columns.types if name != item.column and not name.startswith(UNNAMED_PREFIX)]
        list_names = names if len(names) == 1 else detect_vector_columns(columns, names)
        list_names = list_names or [name for name in names if columns.is_list(name)]
        lists = {name: build_list_sql(columns, name, f"record.{quote_name(name)}") for name in list_names}
        if not lists:
            names = select_dimension_columns(names)
            elements = [build_element_sql(f"replace(record.{quote_name(name)}::VARCHAR, ',', '.')") for name in names]
            lists = {"": f"[{', '.join(elements)}]::FLOAT[]"}
        rows = f"SELECT {item.sql} AS item, records AS record FROM {_build_valid_rows_sql(columns, [item])}"
        return fetch_vectors(columns, rows, lists)


def _fetch_pairs(database: Database, cells: str) -> tuple[Ids, list[Leaf], Indices, Indices]:
    """Return the item ids, the raw leaves, and the item and leaf index of each pair."""
    database.execute(
        f"CREATE TABLE pairs AS FROM (SELECT DISTINCT item, field, {build_trim_sql('text')} AS value "
        f"FROM (SELECT item, field, unnest(cell) AS text FROM ({cells}))) WHERE value != '';"
        "CREATE TABLE items AS SELECT DISTINCT item FROM pairs ORDER BY item::VARCHAR;"
        "CREATE TABLE leaves AS SELECT DISTINCT field, value FROM pairs ORDER BY ALL"
    )
    codes = database.fetch_arrays(
        "SELECT items.rowid AS item, leaves.rowid AS leaf "
        "FROM pairs JOIN items USING (item) JOIN leaves USING (field, value)"
    )
    item_ids, raw_leaves = (
        database.fetch_arrays("FROM items")["item"].astype(object),
        database.fetch_rows("FROM leaves"),
    )
    return item_ids, raw_leaves, np.asarray(codes["item"], np.int64), np.asarray(codes["leaf"], np.int64)


def find_item_column(columns: Columns) -> str:
    is_feed = columns.detected_schema["format"] == "XML"  # a feed's id is the item's, even beside a URL or a SKU
    keys = [name for name in columns.types if name == MAPPING_KEY_COLUMN or (is_feed and name.lower() == "id")]
    if keys and not columns.options.item:
        return columns.assign_role("item", keys[0])
    if item := columns.find_column("item") or next(iter(columns.match_keys(["id"])), None):
        return columns.assign_role("item", item)
    if len(columns.match_keys(["categoryid", "parentid"])) == 2:
        raise InputError(
            f"{columns.table.name} is a category tree and names no items; "
            f"pass it as {columns.options.format_option('tree')}, with a table of the items' categories"
        )
    raise columns.build_missing_error("item")


def _build_valid_rows_sql(columns: Columns, required: list[Field]) -> str:
    is_invalid, is_total = (
        " OR ".join(field.is_invalid for field in required),
        build_total_row_sql(columns, [required[0].column]),
    )
    row_count, total_count, invalid_count = columns.table.database.fetch_row(
        "SELECT count(*), count(*) FILTER (is_total), count(*) FILTER (is_invalid AND NOT is_total) "
        f"FROM (SELECT {is_total} AS is_total, {is_invalid} AS is_invalid FROM records)"
    )
    if invalid_count and (not columns.options.skip_bad_rows or invalid_count == row_count):
        raise build_invalid_row_error(columns, required, f"NOT {is_total}", invalid_count, row_count)
    for name, count in (("bad rows left out", invalid_count), ("rows of totals left out", total_count)):
        if count:
            columns.detected_schema[name] = f"{count:,}"
    if not invalid_count and not total_count:
        return "records"
    return f"records WHERE NOT ({is_invalid}){f' AND NOT {is_total}' if total_count else ''}"


def _build_long_cells(columns: Columns, item: Field, options: AttributeOptions) -> str:
    """SQL for (item, field, cell) rows, where a cell is a list of values."""
    parent, leaf = columns.find_column("parent"), columns.find_column("leaf")
    if parent is None or leaf is None:
        raise columns.build_missing_error("leaf" if parent else "parent")
    columns.detected_schema["shape"] = "(item, parent, leaf) rows"
    if unused := [name for name in columns.types if name not in (item.column, parent, leaf)]:
        columns.detected_schema["columns left out"] = ", ".join(unused)
    field = build_id_field(columns, parent, "parent")
    cell = _build_cell_sql(columns, leaf, quote_name(leaf), options)
    rows = _build_valid_rows_sql(columns, [item, field])
    return f"SELECT {item.sql} AS item, ({field.sql})::VARCHAR AS field, {cell} AS cell FROM {rows}"


def _build_wide_rows(
    columns: Columns, item: Field, is_log: bool, options: AttributeOptions
) -> tuple[str, dict[str, str]]:
    """Return SQL for rows of `item` and the selected columns, and the alias of each of those columns."""
    columns.detected_schema["shape"] = (
        "a click log; each item's earliest values" if is_log else "a column for each field"
    )
    others = [name for name in columns.types if name != item.column]
    names = [columns.resolve_name(name, "columns") for name in parse_name_list(options.columns)]
    if not options.columns:
        names = [name for name in others if not name.startswith(UNNAMED_PREFIX)]
        names = select_item_columns(columns, item, names) if is_log else names
    names = list(dict.fromkeys(names + _resolve_text_columns(columns, options)))
    if not names:
        raise InputError(
            f"no column of {columns.table.name} describes the item; {columns.format_names()}. "
            f"Choose some with {options.format_option('columns')}"
        )
    if unused := [name for name in others if name not in names]:
        columns.detected_schema["columns left out"] = ", ".join(unused)
    aliases = {f"c{index}": name for index, name in enumerate(names)}
    values = ", ".join(f"{quote_name(name)} AS {alias}" for alias, name in aliases.items())
    if is_log:
        rows = _build_earliest_values_sql(columns, item, aliases)
    else:
        rows = f"SELECT {item.sql} AS item, {values} FROM {_build_valid_rows_sql(columns, [item])}"
    return rows, {name: alias for alias, name in aliases.items()}


def _resolve_text_columns(columns: Columns, options: AttributeOptions) -> list[str]:
    names = [] if columns.is_disabled("text") else parse_name_list(options.text)
    return [columns.resolve_name(name, "text") for name in names]


def _build_wide_cells(columns: Columns, rows: str, aliases: dict[str, str], options: AttributeOptions) -> str:
    """SQL for (item, field, cell) rows, or "" without `aliases`. A cell of free text is not split."""
    if not aliases:
        return ""
    unsplit = [name for name in _resolve_text_columns(columns, options) if not columns.is_list(name)]
    fields = ", ".join(map(quote_text, aliases))
    cells = ", ".join(
        f"[{alias}::VARCHAR]" if name in unsplit else _build_cell_sql(columns, name, alias, options)
        for name, alias in aliases.items()
    )
    return f"SELECT item, unnest([{fields}]) AS field, unnest([{cells}]) AS cell FROM ({rows})"


def _build_earliest_values_sql(columns: Columns, item: Field, aliases: dict[str, str]) -> str:
    """Select each item's earliest value in each column of a log, since a later one may come from the test period."""
    for role in ("session", "user"):
        columns.detected_schema.update((role, name) for name in columns.list_candidates(role)[:1])
    keys = ", ".join(field.sql for field in build_ordering_fields(columns).values()) or "row_number() OVER ()"
    values = ", ".join(
        f"CASE WHEN {build_value_sql(columns, name)} NOT NULL THEN {quote_name(name)} END AS {alias}"
        for alias, name in aliases.items()
    )
    rows = f"SELECT {item.sql} AS item, row({keys}) AS sort_key, {values} FROM {_build_valid_rows_sql(columns, [item])}"
    earliest = ", ".join(f"arg_min({alias}, (sort_key, {alias})) AS {alias}" for alias in aliases)
    return f"SELECT item, {earliest} FROM ({rows}) GROUP BY item"


def _detect_separator(columns: Columns, name: str) -> str:
    if name.endswith("_seq") and ":" in name:
        return " "
    text = "".join(columns.sample_values(quote_name(name))) if to_column_key(name) in MULTI_VALUE_KEYS else ""
    return next((separator for separator in "|;," if separator in text), "|")


def _build_cell_sql(columns: Columns, name: str, column: str, options: AttributeOptions) -> str:
    """Return SQL for a cell of the column `name` as a list of texts. `column` is the SQL for its value."""
    if columns.is_list(name):
        return f"{column}::VARCHAR[]"
    if columns.types[name].id == "map":
        raise InputError(f"column {name!r} holds maps; choose the others with {options.format_option('columns')}")
    text = f"{column}::VARCHAR"
    if columns.is_number(name):  # 7.0 in a frame's nullable column was the integer 7
        return rf"CASE WHEN {column} NOT NULL THEN [regexp_replace({text}, '\.0+$', '')] END"
    separator = options.separator or _detect_separator(columns, name)
    # List literals of PostgreSQL, JSON and Python: {a,b}, ["a", "b"] and ['a', 'b'].
    return f"""CASE WHEN starts_with({text}, '{{') AND ends_with({text}, '}}') AND NOT contains({text}, ':')
            THEN coalesce(try_cast('[' || ({text})[2:-2] || ']' AS VARCHAR[]), [{text}])
        WHEN starts_with({text}, '[') IS NOT TRUE THEN string_split({text}, {quote_text(separator)})
        WHEN json_valid({text}) THEN json_extract_string({text}, '$[*]')
        ELSE coalesce(try_cast({text} AS VARCHAR[]), [{text}]) END"""
