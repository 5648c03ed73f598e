"""Filtering by event type, and detection of events that only repeat the previous click."""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.readers.database import quote_list, quote_name
from fastsess.data.readers.options import parse_name_list
from fastsess.data.readers.schema.columns import Columns
from fastsess.data.sessions import Sessions
from fastsess.data.splitting import find_repeats
from fastsess.errors import InputError

MIN_EVENT_ID_COUNT = 100  # a column with more values, and one for every other row, holds event ids and not types


def build_event_sql(columns: Columns) -> str | None:
    """Return SQL for the event type. Without an `events` filter, multiple candidate columns are concatenated."""
    names = columns.list_candidates("event")
    if columns.options.events or len(names) == 1:
        if (name := columns.find_column("event")) is None:
            raise columns.build_missing_error("event")
        names = [name]
    elif names:
        columns.detected_schema["event"] = ", ".join(names)
    texts = [f"coalesce(lower({quote_name(name)}::VARCHAR), '')" for name in names]
    return " || '/' || ".join(texts) or None


def count_event_types(columns: Columns) -> bool:
    """Create the table `events` from `clicks`, and return whether the column holds several event types."""
    database = columns.table.database
    database.execute("CREATE TABLE events AS SELECT event, count(*) AS row_count FROM clicks GROUP BY event")
    counts = database.fetch_rows("FROM events ORDER BY row_count DESC, event LIMIT 12")
    columns.detected_schema["event types"] = ", ".join(f"{event[:40]!r} {count:,}" for event, count in counts)
    type_count, row_count = database.fetch_row("SELECT count(*), sum(row_count) FROM events")
    return bool(1 < type_count <= max(MIN_EVENT_ID_COUNT, row_count / 2))


def build_event_filter(columns: Columns) -> str | None:
    """The event types to keep as an SQL list, or None for all."""
    options = columns.options
    if not options.events:
        return None
    types = f"list_transform({quote_list(parse_name_list(options.events))}, lambda name: lower(name))"
    for (missing_type,) in columns.table.database.fetch_rows(
        f"SELECT unnest({types}) EXCEPT SELECT event FROM events ORDER BY 1"
    ):
        raise InputError(
            f"{options.format_option('events')} names {missing_type!r}, "
            f"but {columns.table.name} has only {columns.detected_schema['event types']}"
        )
    return types


def find_type_changes(sessions: Sessions, event_types: NDArray[np.integer]) -> NDArray[np.bool_]:
    """[clicks] whether an event only changes the type on the item just clicked, as a cart event after a view does.

    In a run of one item, that is every event whose type differs from the previous or from the first event's.
    """
    is_repeat = find_repeats(sessions)
    run_starts = np.flatnonzero(~is_repeat)
    first_types = np.repeat(event_types[run_starts], np.diff(run_starts, append=len(is_repeat)))
    return is_repeat & ((event_types != first_types) | (event_types != np.roll(event_types, 1)))
