"""Click logs. DuckDB parses, indexes and sorts the rows, and NumPy splits them into sessions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Ids, to_id_array
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.readers.database import Database
from fastsess.data.readers.logs.default_options import add_column_defaults, add_file_defaults, export_options
from fastsess.data.readers.logs.events import build_event_filter, build_event_sql, count_event_types, find_type_changes
from fastsess.data.readers.logs.session_keys import (
    build_composite_key_sql,
    build_group_fields,
    find_secondary_user,
    qualify_session_ids,
)
from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.schema.columns import SAMPLE_ROWS, Columns, find_columns
from fastsess.data.readers.schema.fields import Field, build_id_field, build_invalid_row_error, build_total_row_sql
from fastsess.data.readers.schema.list_columns import Expansion, expand_lists
from fastsess.data.readers.schema.time_columns import (
    build_invalid_number_sql,
    build_ordering_fields,
    find_unrecognized_times,
)
from fastsess.data.readers.sources.tables import open_table
from fastsess.data.sessions import Sessions
from fastsess.data.split_spec import format_duration, parse_duration
from fastsess.data.splitting import collapse_repeats, keep_clicks, record_removal, sort_by_end_time
from fastsess.data.summaries import FilterStatistics, ReadSummary
from fastsess.errors import InputError

DEFAULT_GAP = "30m"
MIN_DESCENT_COUNT = 2
# DuckDB's memory for a log that is read in chunks: while it sorts, and while the caller processes the chunks.
SORT_MEGABYTES, FETCH_MEGABYTES = 160, 64


@dataclass(frozen=True)
class _GroupedClicks:
    groups: Sessions  # one "session" for each session id or user
    event_mask: NDArray[np.bool_] | None  # [clicks] whether the event is of a type to keep
    event_types: NDArray[np.integer] | None  # [clicks] where there are several
    gap: float | None
    invalid_count: int
    fraction: float  # of all groups, up to the end of these


def read_log(source: Any, options: LogOptions, defaults: dict[str, Any]) -> Sessions:
    ((columns, expansion, grouped),) = _iter_grouped_clicks(source, options, defaults, None)  # closes the database
    return _build_sessions(columns, expansion, grouped)


def iter_log_chunks(
    source: Any, options: LogOptions, defaults: dict[str, Any], max_groups: int
) -> Iterator[tuple[Sessions, float]]:
    """Yield the sessions of up to `max_groups` session ids or users at a time, with the fraction read so far."""
    for columns, expansion, grouped in _iter_grouped_clicks(source, options, defaults, max_groups):
        yield _build_sessions(columns, expansion, grouped), grouped.fraction


def _iter_grouped_clicks(
    source: Any, options: LogOptions, defaults: dict[str, Any], max_groups: int | None
) -> Iterator[tuple[Columns, Expansion, _GroupedClicks]]:
    options = add_file_defaults(source, options, defaults)
    with open_table(source, options) as table:
        columns = add_column_defaults(find_columns(table, options), defaults)
        expansion = expand_lists(columns)
        if max_groups is not None:
            table.database.reduce_memory(SORT_MEGABYTES)
        for grouped in _load_clicks(columns, max_groups):
            yield columns, expansion, grouped


def _build_sessions(columns: Columns, expansion: Expansion, grouped: _GroupedClicks) -> Sessions:
    sessions = grouped.groups if grouped.gap is None else _split_by_inactivity(grouped.groups, grouped.gap)
    dropped = {
        "events without an item": expansion.itemless_count,
        "rows with a missing id or a bad time": grouped.invalid_count,
    }
    dropped = dropped if grouped.fraction == 1 else {}  # these counts cover the log, so only the last chunk has them
    applied_options = export_options(columns.options, columns.detected_schema.get("time"))
    event_count = len(sessions.clicks) + sum(dropped.values())
    sessions = replace(
        sessions,
        reading=ReadSummary(
            event_count, len(sessions), len(sessions.item_ids), columns.detected_schema, applied_options
        ),
        removals=tuple(FilterStatistics(step, count, 0, 0) for step, count in dropped.items() if count),
    )
    if expansion.is_labelled:
        assert sessions.session_ids is not None
        ids = sessions.session_ids if expansion.example_ids is None else expansion.example_ids[sessions.session_ids - 1]
        first_target = np.maximum(sessions.lengths - 1, 1)
        sessions = replace(sessions, session_ids=ids, first_target=first_target, labelled=True, is_standard_split=True)
    sessions = _filter_events(sessions, grouped)
    if columns.options.collapse_repeats:
        sessions = collapse_repeats(sessions)
    return (sessions if sessions.labelled else sort_by_end_time(sessions)).compact_items()


def _filter_events(sessions: Sessions, grouped: _GroupedClicks) -> Sessions:
    event_types = grouped.event_types
    if grouped.event_mask is not None:
        kept = keep_clicks(sessions, grouped.event_mask)
        sessions = record_removal(sessions, kept.take(kept.lengths > 0), "other event types")
        event_types = None if event_types is None else event_types[grouped.event_mask]
    if event_types is not None:
        kept = keep_clicks(sessions, ~find_type_changes(sessions, event_types))
        sessions = record_removal(sessions, kept, "type changes on the item just clicked")
    return sessions


def _load_clicks(columns: Columns, max_groups: int | None) -> Iterator[_GroupedClicks]:
    database = columns.table.database
    item_name, groups = columns.find_column("item"), build_group_fields(columns)
    if item_name is None or not groups:
        lacks_time = (
            not columns.options.time and not columns.list_candidates("time") and find_unrecognized_times(columns)
        )
        missing = {"item": item_name is None, "session": not groups, "time": lacks_time}
        raise columns.build_missing_error(*(role for role, is_missing in missing.items() if is_missing))
    item, ordering = build_id_field(columns, item_name, "item"), build_ordering_fields(columns)
    gap = _resolve_gap(columns, by_user="session" not in groups, has_times="seconds" in ordering)
    event, user = build_event_sql(columns), find_secondary_user(columns, groups)
    group_keys = [field.sql for field in groups.values()]
    selected = {
        "group_key": group_keys[0] if len(group_keys) == 1 else build_composite_key_sql(*group_keys),
        "item": item.sql,
        "event": event,
        "user_id": user and user.sql,
        "session_id": _build_session_sql(columns, groups) if "elapsed_ms" in ordering else None,
    } | {key: field.sql for key, field in ordering.items()}
    values = ", ".join(f"{sql} AS {name}" for name, sql in selected.items() if sql)
    database.execute(f"CREATE TABLE clicks AS SELECT {values} FROM records")

    has_event_types = bool(event) and count_event_types(columns)
    event_filter = build_event_filter(columns)
    is_kept = f"list_contains({event_filter}, event)" if event_filter else "true"
    is_invalid = " OR ".join(
        [
            "group_key IS NULL",
            "item IS NULL",
            *(build_invalid_number_sql(key, ordering[key].minimum) for key in ordering),
        ]
    )
    invalid_count, kept_count, invalid_kept_count = database.fetch_row(
        f"SELECT count(*) FILTER ({is_invalid}), count(*) FILTER ({is_kept}), "
        f"count(*) FILTER (({is_invalid}) AND {is_kept}) FROM clicks"
    )
    if invalid_kept_count and (not columns.options.skip_bad_rows or invalid_kept_count == kept_count):
        condition = f"list_contains({event_filter}, {event})" if event_filter else "true"
        _reject_invalid_rows(columns, [*groups.values(), item, *ordering.values()], condition)

    query = f"SELECT *, rowid AS line, {is_kept} AS is_kept FROM clicks WHERE NOT ({is_invalid})"
    if "elapsed_ms" in ordering:
        seconds = "min(seconds) OVER (PARTITION BY session_id) + elapsed_ms / 1000"
        query = f"SELECT * REPLACE ({seconds} AS seconds) FROM ({query})"
    if user:
        query = qualify_session_ids(columns, query, user, "seconds" in ordering)
    database.execute(f"CREATE VIEW valid_clicks AS {query}")
    keys = [key for key in ordering if key != "elapsed_ms"]
    if list(ordering) == ["seconds"] and _is_newest_first(database, is_invalid):
        columns.detected_schema["row order"] = "newest first, so rows with equal times are reversed too"
        keys.append("line DESC")
    for sessions, arrays, fraction in _pack_clicks(database, keys, bool(event_filter), has_event_types, max_groups):
        yield _GroupedClicks(sessions, arrays.get("is_kept"), arrays.get("event_type"), gap, invalid_count, fraction)


def _is_newest_first(database: Database, is_invalid: str) -> bool:
    """Return whether times descend repeatedly, and never ascend, over the rows of each group in file order."""
    for limit in (f"LIMIT {SAMPLE_ROWS}", ""):  # the sample rules out most logs without sorting all rows
        descent_count, ascent_count = database.fetch_row(
            "SELECT count(*) FILTER (change < 0), count(*) FILTER (change > 0) FROM ("
            "SELECT seconds - lag(seconds) OVER (PARTITION BY group_key ORDER BY line) AS change "
            f"FROM (SELECT group_key, seconds, rowid AS line FROM clicks WHERE NOT ({is_invalid}) {limit}))"
        )
        if ascent_count or descent_count < MIN_DESCENT_COUNT:
            return False
    return True


def _build_session_sql(columns: Columns, groups: dict[str, Field]) -> str:
    """Return SQL for the session column, even if clicks are grouped by user, or else for the row number."""
    names = [groups["session"].column] if "session" in groups else columns.list_candidates("session")
    return build_id_field(columns, names[0], "session").sql if names else "row_number() OVER ()"


def _reject_invalid_rows(columns: Columns, fields: list[Field], condition: str) -> None:
    """Raises, unless the only invalid rows that meet `condition` are a spreadsheet's totals."""
    condition = f"({condition}) AND NOT {build_total_row_sql(columns, [fields[0].column])}"
    is_invalid = " OR ".join(field.is_invalid for field in fields)
    count, valid_count = columns.table.database.fetch_row(
        f"SELECT count(*) FILTER ({is_invalid}), count(*) FILTER (NOT ({is_invalid})) FROM records WHERE {condition}"
    )
    if count:
        raise build_invalid_row_error(columns, fields, condition, count, count + valid_count)
    if not valid_count:
        raise InputError(f"{columns.table.name} has no rows")


def _pack_clicks(
    database: Database, keys: list[str], is_filtered: bool, has_event_types: bool, max_groups: int | None
) -> Iterator[tuple[Sessions, Any, float]]:
    """Yield (groups, arrays by click, fraction read). The order of the rows matters only if there are no `keys`."""
    by_id = "length(group_key::VARCHAR), group_key"  # 9 before 10, as text too
    group_order = by_id if "seconds" in keys else f"min(step), {by_id}" if keys else "min(line)"
    database.execute(
        "CREATE TABLE groups AS SELECT group_key, count(*) AS click_count, "
        f"(row_number() OVER (ORDER BY {group_order}))::UINTEGER AS group_index FROM valid_clicks GROUP BY group_key"
    )
    database.execute("CREATE TABLE items AS SELECT DISTINCT item FROM valid_clicks")
    selected = {
        "items.rowid::INTEGER AS code": True,
        "seconds": "seconds" in keys,
        "is_kept": is_filtered,
        "events.rowid::INTEGER AS event_type": has_event_types,
    }
    values = ", ".join(sql for sql, is_needed in selected.items() if is_needed)
    sorted_rows = (
        "FROM valid_clicks JOIN groups USING (group_key) JOIN items USING (item) "
        f"{'JOIN events USING (event)' if has_event_types else ''} ORDER BY {', '.join(['group_index', *keys, 'line'])}"
    )
    item_ids: Ids = database.fetch_arrays("SELECT item FROM items")["item"].astype(object)

    def pack_groups(clicks: Any, condition: str) -> tuple[Sessions, Any]:
        groups = database.fetch_arrays(
            f"SELECT group_key, click_count FROM groups WHERE {condition} ORDER BY group_index"
        )
        codes, offsets = clicks.pop("code").astype(np.int64), lengths_to_offsets(groups["click_count"])
        return Sessions(codes, offsets, item_ids, clicks.get("seconds"), groups["group_key"]), clicks

    (group_count,) = database.fetch_row("SELECT count(*) FROM groups")
    if max_groups is None or group_count <= max_groups:
        clicks = database.fetch_arrays(f"SELECT {values} {sorted_rows}")
        database.execute("DROP TABLE clicks")
        yield *pack_groups(clicks, "true"), 1.0
        return
    database.execute(f"CREATE TABLE sorted_clicks AS SELECT group_index, {values} {sorted_rows}")
    database.execute("DROP TABLE clicks")
    database.reduce_memory(FETCH_MEGABYTES)
    for start in range(0, group_count, max_groups):
        stop = min(start + max_groups, group_count)
        condition = f"group_index BETWEEN {start + 1} AND {stop}"
        query = f"SELECT * EXCLUDE (group_index) FROM sorted_clicks WHERE {condition} ORDER BY rowid"
        yield *pack_groups(database.fetch_arrays(query), condition), stop / group_count


def _resolve_gap(columns: Columns, by_user: bool, has_times: bool) -> float | None:
    options = columns.options
    if options.gap is not None and not has_times:
        raise InputError(
            f"{options.format_option('gap')} needs click times, and {columns.table.name} has no timestamp column; "
            f"name one with {options.format_option('time')}, or its unit with {options.format_option('time_unit')}"
        )
    if options.gap is None and not (by_user and has_times):
        columns.detected_schema["sessions"] = f"one for each {'user' if by_user else 'session id'}"
        return None
    gap = parse_duration(options.gap or DEFAULT_GAP, "gap")
    columns.detected_schema["sessions"] = f"cut at time gaps over {format_duration(gap)}"
    return gap


def _split_by_inactivity(groups: Sessions, gap: float) -> Sessions:
    """Split each group at time gaps over `gap` seconds. The sessions of group "key" get the ids key#1, key#2, ..."""
    assert groups.times is not None and groups.session_ids is not None
    starts_session = np.append(True, np.append(np.diff(groups.times) > gap, True))  # [clicks + 1]
    starts_session[groups.offsets] = True
    offsets = np.flatnonzero(starts_session)
    counts = np.diff(np.searchsorted(offsets, groups.offsets)).tolist()
    keys = zip(groups.session_ids.tolist(), counts, strict=True)
    ids = to_id_array([f"{key}#{index}" for key, count in keys for index in range(1, count + 1)])
    return replace(groups, offsets=offsets, session_ids=ids)
