"""Logs with a list of items in each row, expanded to a row for each click."""

import re
from dataclasses import dataclass
from typing import Any

from fastsess.data.formats import ITEM_KEYS, ITEM_LIST_KEYS, PREFIX_KEYS, TARGET_KEYS, get_role_keys, to_column_key
from fastsess.data.readers.database import build_trim_sql, quote_name
from fastsess.data.readers.schema.columns import Columns
from fastsess.data.readers.schema.fields import build_id_field

ROW_NUMBER_COLUMN = "(row number)"
_LIST_LITERAL = re.compile(r"""\[(['"].*|[^][]*)\]|\{[^:]*\}|\((['"].*|[\d, ]*,[\d, ]*)\)""", re.DOTALL)
_LIST_SUFFIX = re.compile(r"(list|seq|sequence|s)$")


@dataclass(frozen=True)
class Expansion:
    itemless_count: int = 0  # events that have no item, such as page views in an analytics export
    is_labelled: bool = False  # each row was a (prefix, target) example
    example_ids: Any = None  # [rows] the session column of such rows


def expand_lists(columns: Columns) -> Expansion:
    """Redefines `records` of `columns`, if items are nested or listed."""
    if record_lists := _find_record_lists(columns):
        return Expansion(sum(_unnest(columns, {name: quote_name(name)}) for name in record_lists))
    items = columns.list_candidates("item")
    if columns.options.format != "plain" and (example := _find_example_columns(columns, items)):
        return _expand_examples(columns, *example)
    if not items:
        items = [name for name in columns.match_keys(ITEM_LIST_KEYS) if _build_list_sql(columns, name)]
    if len(items) != 1:
        return Expansion()
    item = items[0]
    if list_sql := _build_list_sql(columns, item):
        columns.roles["item"] = item
        return Expansion(_unnest(columns, {item: list_sql} | _find_parallel_lists(columns, item)))
    if item in columns.nested_keys:
        itemless_count = columns.table.database.fetch_row(f"SELECT count(*) - count({quote_name(item)}) FROM records")[
            0
        ]
        columns.set_query(f"FROM ({columns.query}) WHERE {quote_name(item)} NOT NULL")
        return Expansion(itemless_count)
    return Expansion()


def _find_record_lists(columns: Columns) -> list[str]:
    """The lists of records that lead to the item, outermost first, if no plain column holds it."""
    item = columns.options.item
    keys = {to_column_key(item)} if item else get_role_keys("item") - {"url"}
    if columns.match_keys(keys) or columns.match_nested_keys(keys):
        return []
    pending: list[tuple[str, Any, list[str]]] = [(name, type_, []) for name, type_ in columns.types.items()]
    for name, type_, lists in pending:
        if type_.id == "list" and type_.child.id == "struct":
            pending.append((name, type_.child, [*lists, name]))
        elif type_.id == "struct":
            pending += [(f"{name}.{child}", child_type, lists) for child, child_type in type_.children]
        elif lists:
            *_, parent, child = name.split(".")
            is_list_id = not item and to_column_key(child) == "id" and _is_list_name(parent)
            if is_list_id or keys & set(map(to_column_key, (child, parent + child, name))):
                columns.roles["item"] = name
                return lists
    return []


def _find_example_columns(columns: Columns, items: list[str]) -> tuple[str, str] | None:
    targets = items or columns.match_keys(TARGET_KEYS)
    prefix_keys = PREFIX_KEYS if items else PREFIX_KEYS | ITEM_LIST_KEYS
    prefixes = [
        name for name in columns.match_keys(prefix_keys) if name not in targets and _build_list_sql(columns, name)
    ]
    if len(targets) != 1 or len(prefixes) != 1 or _build_list_sql(columns, targets[0]):
        return None
    # Beside an item column, plain words under a name such as "history" are not evidence of item ids.
    is_literal = all(map(_LIST_LITERAL.fullmatch, columns.sample_values(quote_name(prefixes[0]), head_only=True)))
    if items and "item" not in to_column_key(prefixes[0]) and not is_literal:
        return None
    return prefixes[0], targets[0]


def _expand_examples(columns: Columns, prefix: str, target: str) -> Expansion:
    prefix_sql, target_sql = _build_list_sql(columns, prefix), build_id_field(columns, target, "item").sql
    if not (columns.is_list(prefix) and columns.is_number(target) and "VARCHAR" not in str(columns.types[prefix])):
        prefix_sql, target_sql = f"({prefix_sql})::VARCHAR[]", f"({target_sql})::VARCHAR"
    example_ids = None
    if len(sessions := columns.list_candidates("session")) == 1:
        query = f"SELECT coalesce({quote_name(sessions[0])}::VARCHAR, '') AS id FROM records"
        example_ids = columns.table.database.fetch_arrays(query)["id"]
    # A row without a prefix or a target becomes one click with no item, which is a bad row.
    is_complete = f"len({prefix_sql}) > 0 AND ({target_sql}) NOT NULL"
    columns.detected_schema["layout"] = f"examples with the prefix in {prefix}"
    columns.roles |= {"item": target, "user": None, "time": None, "order": None, "event": None}
    _number_rows(columns)
    _unnest(columns, {target: f"if({is_complete}, list_append({prefix_sql}, {target_sql}), [NULL])"})
    return Expansion(is_labelled=True, example_ids=example_ids)


def _find_parallel_lists(columns: Columns, item: str) -> dict[str, str]:
    """The lists that hold a time, an event type or an order for each item."""
    options = columns.options
    keys = get_role_keys("time", "event", "order")
    keys |= {to_column_key(name) for name in (options.time, options.event, options.order) if name}
    lists = {}
    for name in columns.types:
        stem = _LIST_SUFFIX.sub("", to_column_key(name))
        if name != item and keys & {stem, to_column_key(name)} and (list_sql := _build_list_sql(columns, name)):
            lists[name] = list_sql
            columns.nested_keys[name] = {stem, to_column_key(name)}
    return lists


def _unnest(columns: Columns, lists: dict[str, str]) -> int:
    """Expands `lists` (SQL by column name) side by side. Returns the number of rows in which the first is empty."""
    first_list = next(iter(lists.values()))
    (empty_count,) = columns.table.database.fetch_row(
        f"SELECT count(*) FROM records WHERE coalesce(len({first_list}), 0) = 0"
    )
    if not columns.list_candidates("session") and not columns.options.user and _has_session_rows(columns, lists):
        _number_rows(columns)
    columns.list_columns.update(lists)
    replacements = ", ".join(f"unnest({sql}) AS {quote_name(name)}" for name, sql in lists.items())
    columns.set_query(f"SELECT * REPLACE ({replacements}) FROM ({columns.query}) WHERE len({first_list}) > 0")
    return int(empty_count)


def _has_session_rows(columns: Columns, lists: dict[str, str]) -> bool:
    """Whether only the row itself can tell a session: there is no user, or users repeat and there is no time."""
    users = columns.list_candidates("user")
    if not users:
        return True
    values = columns.sample_values(quote_name(users[0]))
    return len(set(values)) < len(values) and len(lists) == 1 and not columns.list_candidates("time")


def _number_rows(columns: Columns) -> None:
    columns.roles["session"] = ROW_NUMBER_COLUMN
    columns.set_query(f"SELECT *, row_number() OVER () AS {quote_name(ROW_NUMBER_COLUMN)} FROM ({columns.query})")


def _is_list_name(name: str) -> bool:
    key = to_column_key(name)
    return name.endswith("_seq") or key in ITEM_LIST_KEYS | PREFIX_KEYS or key.removesuffix("list") in ITEM_KEYS - {key}


def _build_list_sql(columns: Columns, name: str) -> str | None:
    """SQL for the column as a list, if it holds lists: typed, as literals, or as separated text under a list's name."""
    column = quote_name(name)
    if columns.is_list(name):
        return column
    if columns.types[name].id != "varchar" or not (values := columns.sample_values(column, head_only=True)):
        return None
    if all(map(_LIST_LITERAL.fullmatch, values)) and any(
        re.search(r"""^\[(['"]|\d+\]|.*[, ])|,""", text) for text in values
    ):
        body = f"{column}[2:-2]"
        # JSON; then Python and PostgreSQL; then NumPy, which writes no commas and abbreviates with "...".
        return rf"""CASE WHEN starts_with({column}, '[') AND json_valid({column})
                THEN json_extract_string({column}, '$[*]')
            WHEN contains({body}, ',') THEN coalesce(try_cast('[' || rtrim({body}, ',') || ']' AS VARCHAR[]), [NULL])
            ELSE list_transform(regexp_extract_all({body}, '''[^'']*''|"[^"]*"|\S+'),
                lambda element: nullif(trim(element, '''"'), '...')) END"""
    if not _is_list_name(name):
        return None
    separator = next((mark for mark in (",", "|", ";", ">", " ") if any(mark in value for value in values)), None)
    if separator is None and not name.endswith("_seq"):
        return None
    elements = (
        f"list_transform(string_split({column}, '{separator or ' '}'), lambda element: {build_trim_sql('element')})"
    )
    return f"list_filter({elements}, lambda element: element != '')"
