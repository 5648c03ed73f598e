"""Selection of the columns that order a log's clicks. Candidates are found by name and validated by their values."""

import math
import re
from enum import Enum, auto

from fastsess.data.formats import ALIASES, get_role_keys, to_column_key
from fastsess.data.readers.database import quote_name
from fastsess.data.readers.numbers import is_number_text, parse_number
from fastsess.data.readers.schema.columns import Columns
from fastsess.data.readers.schema.fields import Field
from fastsess.data.readers.schema.timestamps import (
    EPOCH_SECONDS_RANGE,
    TICKS_PER_SECOND,
    TimestampExpression,
    build_number_sql,
    detect_timestamp_format,
    is_compact_time,
    matches_majority,
)
from fastsess.errors import InputError

DAY_SECONDS = 86_400
PLAUSIBLE_EPOCH_RANGE = (9e8, 2.2e9)  # 1998 to 2039
MAX_SAMPLE_SPAN = 10 * 365 * DAY_SECONDS  # large ids are spread wider than click times
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?([-/.])\d\d?\1\d{4}|\d\d?/\d\d?/\d\d\b"
    r"|\[?(\w{3,9},? )?(\d\d?[-/ ])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]+\d+\W+\d*",
    re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:[\d.,]+)?\s?([AaPp][Mm])?([-+ Z].*)?")
_SPREADSHEET_TIME = re.compile(r"4\d{4}[.,]\d{3,}")  # days, from 2009 to 2036
_CODE_KEY = re.compile(r"(id|code|key|hash|number|ean|upc|gtin|isbn|phone)$")
_TIME_OF_DAY_KEYS = ("hour", "minute", "second")
_DATE_KEYS = ("date", "eventdate", "day")


class Resolution(Enum):
    TIMESTAMP = auto()
    DATE = auto()
    TIME_OF_DAY = auto()
    NUMBER = auto()  # too small to be an epoch time
    OTHER = auto()


def build_ordering_fields(columns: Columns) -> dict[str, Field]:
    """Return the sort keys in order: "seconds" (a timestamp) or "step" (an ordinal), and then "rank"."""
    options, fields = columns.options, {}
    name, expression = _select_time(columns) or (None, None)
    if name and expression:
        columns.assign_role("time", name)
        columns.detected_schema["time as"] = expression.description
        hints = ", ".join(map(options.format_option, ("time_unit", "date_order", "time_zone", "time_format")))
        expected = f"a time like the others ({expression.description}); see {hints}"
        key = "seconds" if expression.is_time else "step"
        minimum = _find_minimum_time(columns, expression)
        fields[key] = _build_number_field(expression.sql, expression.text, name, expected, minimum)
        if expression.is_time and columns.format.elapsed_ms:
            elapsed = columns.detected_schema["plus milliseconds"] = columns.resolve_name(
                columns.format.elapsed_ms, "format"
            )
            fields["elapsed_ms"] = _build_plain_number_field(columns, elapsed)
    # Beside an exact time, a column called "order" or "position" is more likely a purchase or an index in a list.
    has_only_dates = name is None or to_column_key(name) in _DATE_KEYS
    if (options.order or has_only_dates) and (order := columns.find_column("order")):
        fields["rank" if name else "step"] = _build_plain_number_field(columns, order)
    if not fields:
        columns.detected_schema["time"] = "none, so file order"
    for option in ("time_unit", "time_format", "date_order", "time_zone"):
        if getattr(options, option) and not name:
            raise InputError(f"{options.format_option(option)} was given, but {columns.build_missing_error('time')}")
    return fields


def find_unrecognized_times(columns: Columns) -> dict[str, Resolution]:
    """The columns without a role whose values are dates or times, unless they describe the item."""
    assigned = {columns.detected_schema.get(role) for role in ALIASES}
    resolutions = {name: _classify_column(columns, name) for name in columns.types if name not in assigned}
    return {
        name: resolution
        for name, resolution in resolutions.items()
        if resolution not in (Resolution.NUMBER, Resolution.OTHER) and not _is_constant_per(columns, name, "item", 5)
    }


def _select_time(columns: Columns) -> tuple[str, TimestampExpression] | None:
    options, candidates = columns.options, columns.list_candidates("time")
    if not candidates:
        is_disabled = options.time is not None or "time" in columns.roles
        return None if is_disabled else _select_unrecognized_time(columns)
    resolutions = {name: _classify_column(columns, name) for name in candidates}
    for resolution in (Resolution.TIMESTAMP, Resolution.DATE):
        if matches := [name for name in candidates if resolutions[name] == resolution]:
            candidates = matches
            break
    if len(candidates) > 1:
        raise columns.build_ambiguity_error("time", candidates)
    name, resolution = candidates[0], resolutions[candidates[0]]
    is_explicit = options.time_format or options.time_unit or "time" in columns.format.roles
    if resolution == Resolution.TIMESTAMP or is_explicit or (options.time and resolution != Resolution.TIME_OF_DAY):
        return name, detect_timestamp_format(columns, name)
    if to_column_key(name) == "day" and (from_parts := _join_date_parts(columns)):
        return from_parts
    others = {other: kind for other, kind in find_unrecognized_times(columns).items() if other != name}
    dates = [other for other, kind in others.items() if kind == Resolution.DATE]
    dates = [other for other in dates if to_column_key(other) in _DATE_KEYS] or dates
    timestamps = [other for other, kind in others.items() if kind == Resolution.TIMESTAMP]
    if resolution == Resolution.TIME_OF_DAY and len(dates) == 1 and (options.time or not timestamps):
        return name, _join_date_and_time(columns, name, dates[0], f"{quote_name(name)}::VARCHAR")
    if options.time:
        return name, detect_timestamp_format(columns, name)
    if resolution == Resolution.DATE:
        if not others and _has_hour_column(columns):
            return name, _join_date_and_time(columns, name, name, _build_time_of_day_sql(columns))
        return _refine_date(columns, name, others)
    # The recognized column holds no point in time: it may be a duration, or a counter.
    recognized = [other for other in timestamps if to_column_key(other) in get_role_keys("time")]
    if len(recognized) == 1 and not _is_constant_per(columns, recognized[0], "session", 1):
        return recognized[0], detect_timestamp_format(columns, recognized[0])
    if alternatives := timestamps + [other for other in dates if to_column_key(other) in _DATE_KEYS]:
        raise columns.build_ambiguity_error("time", [name, *alternatives])
    if resolution == Resolution.NUMBER and _looks_like_durations(columns, name):
        raise InputError(
            f"{name!r} in {columns.table.name} rises and falls within sessions, like a duration; set "
            f"{options.format_option('time')} to none for the file's order, or to {name!r} to sort clicks by it"
        )
    return name, detect_timestamp_format(columns, name)


def _select_unrecognized_time(columns: Columns) -> tuple[str, TimestampExpression] | None:
    """Handle a log without a recognized time column. Raise if another column appears to hold click times."""
    if _has_click_order(columns):
        return None
    resolutions = find_unrecognized_times(columns)
    if columns.list_candidates("order") and set(resolutions.values()) <= {Resolution.DATE}:
        return None
    names = list(resolutions)
    partition_keys = columns.table.parts[0].file.partition if columns.table.parts else ()
    if len(names) == 1 and names[0] in partition_keys:
        return names[0], detect_timestamp_format(columns, names[0])
    if names:
        raise InputError(
            f"{' or '.join(map(repr, names))} in {columns.table.name} looks like click times; "
            f"set {columns.options.format_option('time')} to that column, or to none for the file's order"
        )
    return None


def _refine_date(columns: Columns, name: str, others: dict[str, Resolution]) -> tuple[str, TimestampExpression]:
    """Return a timestamp column that agrees with the date column `name`, or else that date column."""
    date = detect_timestamp_format(columns, name)
    finer_columns = [other for other, resolution in others.items() if resolution != Resolution.DATE]
    finer_columns = [other for other in finer_columns if not _is_constant_per(columns, other, "session", 1)]
    finer_columns = [other for other in finer_columns if to_column_key(other) in get_role_keys("time")] or finer_columns
    if len(finer_columns) == 1 and others[finer_columns[0]] == Resolution.TIMESTAMP:
        timestamp = detect_timestamp_format(columns, finer_columns[0])
        is_same_day = f"({timestamp.sql}) - ({date.sql}) BETWEEN {-DAY_SECONDS} AND {2 * DAY_SECONDS}"  # in any zone
        if (columns.table.database.fetch_row(f"SELECT avg(({is_same_day})::INTEGER) FROM head")[0] or 0) >= 0.9:
            return finer_columns[0], timestamp
    if finer_columns and not _has_click_order(columns):
        raise columns.build_ambiguity_error("time", [name, *finer_columns])
    return name, date


def _join_date_and_time(columns: Columns, name: str, date_column: str, time_sql: str) -> TimestampExpression:
    columns.detected_schema["date"] = date_column
    date = f"regexp_replace({quote_name(date_column)}::VARCHAR, '[ T]00:00:00(\\.0+)?$', '')"
    date = rf"regexp_replace({date}, '^(\d{{4}})(\d\d)(\d\d)$', '\1-\2-\3')"
    return detect_timestamp_format(columns, name, f"({date} || ' ' || {time_sql})")


def _join_date_parts(columns: Columns) -> tuple[str, TimestampExpression] | None:
    """Combine the columns year, month and day, and optionally hour, minute and second, if they exist."""
    matches = [columns.match_keys([key]) for key in ("year", "month", "day", *_TIME_OF_DAY_KEYS)]
    if not all(matches[:3]) or Resolution.TIMESTAMP in find_unrecognized_times(columns).values():
        return None
    date = " || '-' || ".join(f"{quote_name(names[0])}::VARCHAR" for names in matches[:3])
    columns.detected_schema["date"] = ", ".join(names[0] for names in matches if names)
    text = f"({date} || ' ' || {_build_time_of_day_sql(columns)})"
    return matches[2][0], detect_timestamp_format(columns, matches[2][0], text)


def _has_hour_column(columns: Columns) -> bool:
    names = columns.match_keys(["hour"])
    sample = columns.sample_values(quote_name(names[0])) if names else []
    return bool(sample) and all(value.isdecimal() and int(value) < 24 for value in sample)


def _build_time_of_day_sql(columns: Columns) -> str:
    """Return SQL for HH:MM:SS from the columns hour, minute and second. An absent column counts as 0."""
    matches = (columns.match_keys([key]) for key in _TIME_OF_DAY_KEYS)
    parts = (f"{quote_name(names[0])}::VARCHAR" if names else "'0'" for names in matches)
    return " || ':' || ".join(f"if(length({part}) = 1, '0' || {part}, {part})" for part in parts)


def _classify_column(columns: Columns, name: str) -> Resolution:
    sample = [value.strip() for value in columns.sample_values(quote_name(name), head_only=True)]
    is_recognized = name in columns.list_candidates("time") or to_column_key(name) in get_role_keys("time")
    sample = sample[:: len(sample) // 100 + 1]
    if not sample or columns.is_list(name) or (not is_recognized and _CODE_KEY.search(to_column_key(name))):
        return Resolution.OTHER
    if is_compact_time(sample):
        has_time = any(re.sub(r"\D", "", value)[8:].strip("0") for value in sample)
        return Resolution.TIMESTAMP if has_time else Resolution.DATE
    if matches_majority(sample, is_number_text):
        numbers = sorted(parse_number(value, "point") or parse_number(value, "comma") or 0 for value in sample)
        if is_recognized:
            return Resolution.TIMESTAMP if numbers[len(numbers) // 2] >= EPOCH_SECONDS_RANGE[0] else Resolution.NUMBER
        if matches_majority(sample, _SPREADSHEET_TIME.fullmatch):
            return Resolution.TIMESTAMP
        low, high = PLAUSIBLE_EPOCH_RANGE
        for count in TICKS_PER_SECOND.values():
            seconds = [number / count for number in numbers if low <= number / count < high]
            if 2 * len(seconds) > len(sample) and seconds[-1] - seconds[0] < MAX_SAMPLE_SPAN:
                return Resolution.TIMESTAMP
        return Resolution.NUMBER
    if matches_majority(sample, _DATE.match):
        times = {match[0].strip("0:") for value in sample if (match := re.search(r"\d\d?:\d\d(:\d\d)?", value))}
        return Resolution.TIMESTAMP if times - {""} else Resolution.DATE
    return Resolution.TIME_OF_DAY if matches_majority(sample, _TIME_OF_DAY.fullmatch) else Resolution.OTHER


def _has_click_order(columns: Columns) -> bool:
    names = columns.list_candidates("order")
    return bool(columns.options.order) or any(to_column_key(name) not in ("order", "position") for name in names)


def _looks_like_durations(columns: Columns, name: str) -> bool:
    """Whether, in the first rows, most sessions are contiguous and yet not sorted by the column."""
    group = columns.detected_schema.get("session") or columns.detected_schema.get("user")
    if group not in columns.types:
        return False
    (fraction,) = columns.table.database.fetch_row(
        "SELECT avg((is_contiguous AND numbers NOT IN (list_sort(numbers), list_reverse_sort(numbers)))::INTEGER) FROM "
        f"(SELECT list({build_number_sql(columns, name)} ORDER BY rowid) AS numbers, "
        "max(rowid) - min(rowid) < count(*) AS is_contiguous "
        f"FROM head GROUP BY {quote_name(str(group))} HAVING count(*) > 2)"
    )
    return (fraction or 0) > 0.5


def _is_constant_per(columns: Columns, name: str, role: str, min_group_count: int) -> bool:
    """Whether, in the first rows, the column has one value for nearly every repeated item or session."""
    group = columns.detected_schema.get(role) or (columns.detected_schema.get("user") if role == "session" else None)
    if group not in columns.types:
        return False
    group_count, constant_fraction = columns.table.database.fetch_row(
        "SELECT count(*), avg(is_constant::INTEGER) FROM ("
        f"SELECT count(DISTINCT {quote_name(name)}) = 1 AS is_constant FROM head "
        f"GROUP BY {quote_name(str(group))} HAVING count({quote_name(name)}) > 1)"
    )
    varies = len(set(columns.sample_values(quote_name(name)))) > 1
    return bool(group_count >= min_group_count and constant_fraction >= 0.95 and (varies or role == "session"))


def _build_plain_number_field(columns: Columns, name: str) -> Field:
    return _build_number_field(build_number_sql(columns, name), f"{quote_name(name)}::VARCHAR", name, "a number")


def _find_minimum_time(columns: Columns, expression: TimestampExpression) -> float:
    """Return the earliest valid time. Among current dates, 1970-01-01 and earlier are placeholders for null."""
    if not expression.is_time or expression.description.startswith("epoch"):
        return -math.inf
    (median,) = columns.table.database.fetch_row(f"SELECT median({expression.sql}) FROM head")
    return DAY_SECONDS if (median or 0) > PLAUSIBLE_EPOCH_RANGE[0] else -math.inf


def build_invalid_number_sql(sql: str, minimum: float) -> str:
    return f"NOT coalesce(isfinite({sql}){f' AND {sql} >= {minimum}' if math.isfinite(minimum) else ''}, false)"


def _build_number_field(sql: str, text: str, column: str, expected: str, minimum: float = -math.inf) -> Field:
    return Field(sql, text, column, expected, build_invalid_number_sql(sql, minimum), minimum)
