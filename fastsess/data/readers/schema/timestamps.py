"""SQL that turns a column of times into epoch seconds. An invalid time gives NULL."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median_low

from fastsess.data.readers.database import quote_name, quote_text
from fastsess.data.readers.numbers import GROUP_SEPARATORS, detect_decimal_mark, is_number_text, parse_number
from fastsess.data.readers.schema.columns import Columns
from fastsess.errors import InputError

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCH_SECONDS_RANGE = (1e8, 1e11)  # from 1973 to 5138: a factor of 1,000, so the size of a number tells its unit
EXCEL_DAYS = (25_569, 73_051)  # 1970 and 2100
# yyyymmdd, then optionally HH, MM, SS and a fraction of a second.
COMPACT_TIME = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
    r"([T _-]?([01]\d|2[0-3])([0-5]\d([0-5]\d(\.?\d{3}|\.\d+)?)?)?Z?)?(\.0)?"
)
# As epoch numbers these would be after 2039 (ten digits) or before 1983 (twelve).
_SHORT_YEAR_TIME = re.compile(r"(2[2-9]|3\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])([0-5]\d){1,2}")
# Only abbreviations with one meaning. BST, CST and IST have several, and ICU takes BST for Bangladesh.
_ZONE_ABBREVIATIONS = {
    "+00": "Z UTC GMT WET", "+01": "CET MEZ WEST", "+02": "CEST MESZ EET SAST", "+03": "EEST MSK",
    "+08": "HKT SGT AWST", "+09": "JST KST", "+10": "AEST", "+11": "AEDT", "+12": "NZST", "+13": "NZDT",
    "-03": "BRT", "-04": "EDT", "-05": "EST CDT", "-06": "MDT", "-07": "MST PDT", "-08": "PST",
}  # fmt: skip
_ISO_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?"
_DATE_AND_TIME = r"^(\w+[-/. ]+\w+[-/., ]+\d+)[ ,T:]*(?:at )?(.*)$"
# (pattern, replacement), in the syntax that both `re` and DuckDB accept. Each applies if it matches a sampled value.
_NORMALIZATIONS = (
    (r"(?i)^\[|\]$|^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +| Uhr$| @", ""),  # access logs, weekdays, German, Kibana
    (r"^(\w+ +\d+) (\d\d:\d\d:\d\d(?: \S+)?) (\d{4})$", r"\1 \3 \2"),  # ctime
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"\b(Sep)t\b", r"\1"),
    (r"^(\d{4})年(\d+)月(\d+)日", r"\1-\2-\3"),
    (r"(\d,? \d\d?)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3"),  # Oracle, Finnish
    (r"(\d)(?: ?([AaPp])\.[Mm]\.|([AaPp])[Mm])$", r"\1 \2\3M"),
)
_ROUNDED_TIME = re.compile(r"\d([.,]\d{1,5})?[Ee]\+?\d\d?")  # a spreadsheet keeps six digits, and so loses hours
_DOTNET_TICKS_RANGE = (6.3e17, 6.6e17)  # 100 ns units since the year 1: 1997 to 2092, but 1990 as epoch nanoseconds
_DOTNET_EPOCH_OFFSET = 62_135_596_800  # seconds
_DATE_PATTERNS = {
    "dmy": ("%d %m {year}", "%d %b {year}", "%d %B {year}"),
    "mdy": ("%m %d {year}", "%b %d {year}", "%B %d {year}"),
    "ymd": ("{year} %m %d",),
}


@dataclass(frozen=True)
class TimestampExpression:
    sql: str
    text: str  # SQL for the value as written
    description: str
    is_time: bool = True  # False: the numbers only put clicks in order


def detect_timestamp_format(columns: Columns, name: str, text: str | None = None) -> TimestampExpression:
    """Return the parser for the column `name`, or for the SQL `text` that combines it with other columns."""
    options, column, type_id = columns.options, quote_name(name), columns.types[name].id
    zone = options.time_zone
    if zone and not columns.table.database.fetch_rows(f"FROM pg_timezone_names() WHERE name = {quote_text(zone)}"):
        raise InputError(
            f"{options.format_option('time_zone')} must be an IANA name such as Europe/London, not {zone!r}"
        )
    if text is None:
        text = f"trim({column}::VARCHAR)" if type_id != "varchar" else column
        if type_id.startswith(("timestamp", "date")):
            has_zone = "tz" in type_id or "zone" in type_id
            value = f"{column}::TIMESTAMPTZ" if has_zone else f"{column}::TIMESTAMP"
            seconds = _build_epoch_sql(value, None if has_zone else zone)
            return TimestampExpression(f"CASE WHEN isfinite({value}) THEN {seconds} END", text, "date and time")
    if options.time_format:
        value = f"try_strptime({text}, {quote_text(options.time_format)})"
        seconds = _build_epoch_sql(value, None if "%z" in options.time_format.lower() else zone)
        return TimestampExpression(seconds, text, options.time_format)
    sample = columns.sample_values(text)
    if not options.time_unit and is_compact_time(sample):
        digits = rf"rpad(regexp_replace({text}, '\D', '', 'g'), 20, '0')"
        seconds = _build_epoch_sql(f"try_strptime({digits}, '%Y%m%d%H%M%S%f')", None if "Z" in sample[0] else zone)
        is_valid = f"regexp_full_match({text}, '{COMPACT_TIME.pattern}')"
        return TimestampExpression(f"CASE WHEN {is_valid} THEN {seconds} END", text, "yyyymmdd date")
    if options.time_unit or matches_majority(sample, is_number_text):
        return _build_numeric_expression(columns, name, text, sample)
    for pattern, replacement in _NORMALIZATIONS:
        if any(map(re.compile(pattern).search, sample)):
            text = f"regexp_replace({text}, '{pattern}', '{replacement}', 'g')"
            sample = columns.sample_values(text)
    is_iso = matches_majority(sample, re.compile(r"\d{4}[-/]\d").match)
    if is_iso or not matches_majority(sample, re.compile(_DATE_AND_TIME).match):
        return TimestampExpression(_build_iso_sql(text, zone), text, "ISO date")
    return _build_date_expression(columns, name, text)


def is_compact_time(sample: list[str]) -> bool:
    """Return whether over 60% of `sample` is yyyymmdd[HHMMSS]. Epoch numbers match only occasionally."""
    return bool(sample) and sum(bool(COMPACT_TIME.fullmatch(value)) for value in sample) > 0.6 * len(sample)


def build_number_sql(columns: Columns, name: str) -> str:
    column = quote_name(name)
    if not columns.is_number(name):
        column, sample = f"{column}::VARCHAR", columns.sample_values(column)
        mark = detect_decimal_mark(sample, name, columns.options)
        if mark == "comma" or any(re.search(GROUP_SEPARATORS[mark], value) for value in sample):
            column = f"replace(regexp_replace({column}, {quote_text(GROUP_SEPARATORS[mark])}, '', 'g'), ',', '.')"
    return f"try_cast({column} AS DOUBLE)"


def matches_majority(sample: list[str], predicate: Callable[[str], object]) -> bool:
    return 2 * sum(bool(predicate(value)) for value in sample) >= max(len(sample), 1)


def _build_epoch_sql(timestamp: str, zone: str | None) -> str:
    return f"epoch(timezone({quote_text(zone)}, {timestamp}))" if zone else f"epoch({timestamp})"


def _build_numeric_expression(columns: Columns, name: str, text: str, sample: list[str]) -> TimestampExpression:
    number, unit = build_number_sql(columns, name), columns.options.time_unit
    earliest, latest = -EPOCH_SECONDS_RANGE[1], EPOCH_SECONDS_RANGE[1]
    if unit is None:
        mark = detect_decimal_mark(sample, name, columns.options)
        median = median_low([parse_number(value, mark) or 0 for value in sample])
        has_fractions = matches_majority(sample, re.compile(r"\d{5}[.,]\d*[1-9]").match)
        if EXCEL_DAYS[0] < median < EXCEL_DAYS[1] and (has_fractions or "date" in name.lower()):
            raise InputError(
                f"times such as {sample[0]!r} in {name!r} could be a spreadsheet's days or plain seconds; "
                f"set {columns.options.format_option('time_unit')} to excel, s or order"
            )
        if all(map(_SHORT_YEAR_TIME.fullmatch, sample)):
            raise InputError(
                f"times such as {sample[0]!r} in {name!r} could be yymmddHHMM dates or epoch numbers; "
                f"set {columns.options.format_option('time_format')} or {columns.options.format_option('time_unit')}"
            )
        if matches_majority(sample, _ROUNDED_TIME.fullmatch):
            raise InputError(
                f"times such as {sample[0]!r} in {name!r} were rounded, probably by a spreadsheet; export them again, "
                f"or set {columns.options.format_option('time')} to none for the file's order"
            )
        if _DOTNET_TICKS_RANGE[0] < median < _DOTNET_TICKS_RANGE[1]:
            return TimestampExpression(f"{number} / 1e7 - {_DOTNET_EPOCH_OFFSET}", text, ".NET ticks")
        earliest = EPOCH_SECONDS_RANGE[0]  # so that a row in another unit, or a zero for "unknown", is a bad row
        unit = next((unit for unit, count in TICKS_PER_SECOND.items() if earliest <= median / count < latest), "order")
    if unit == "order":
        return TimestampExpression(number, text, "order, not a time", is_time=False)
    if unit == "excel":
        seconds = f"round(({number} - {EXCEL_DAYS[0]}) * 86400, 3)"
        if zone := columns.options.time_zone:
            seconds = _build_epoch_sql(f"try(to_timestamp({seconds})::TIMESTAMP)", zone)
        return TimestampExpression(seconds, text, "spreadsheet days")
    seconds = f"{number} / {TICKS_PER_SECOND[unit]}"
    sql = f"CASE WHEN {seconds} BETWEEN {earliest} AND {latest} THEN {seconds} END"
    return TimestampExpression(sql, text, f"epoch {unit}")


def _build_iso_sql(text: str, zone: str | None) -> str:
    """The cast to TIMESTAMP is the fastest, but it takes 01/02/20 for the year 1 and may ignore a zone or "PM"."""
    twelve_hour = "['%Y-%m-%d %I:%M:%S %p', '%Y-%m-%d %I:%M %p', '%Y-%m-%d %I:%M:%S.%f %p']"
    utc_suffix = "" if zone else r"(Z| UTC|\+00:00)?"
    parts = rf"""regexp_extract(translate({text}, ',' || chr(8239), '. '),
        '^({_ISO_DATE}[T ]+[\d:.]+(?: ?[AaPp][Mm]\b)?) ?([^(]*?)(?: \(.*\))?$', ['local', 'zone'])"""
    local = f"coalesce(try_strptime(replace(part.local, '/', '-'), {twelve_hour}), try_cast(part.local AS TIMESTAMP))"
    abbreviations = " ".join(
        f"WHEN list_contains({names.split()}, part.zone) THEN '{offset}'"
        for offset, names in _ZONE_ABBREVIATIONS.items()
    )
    suffix = rf"""CASE WHEN part.zone = '' THEN {quote_text(f" {zone or 'UTC'}")}
        WHEN regexp_full_match(part.zone, '(GMT|UTC)?[-+][\d:]+( [A-Z]+)?')
            THEN regexp_replace(regexp_extract(part.zone, '[-+][\d:]+'), '^(.)(\d)\b', '\10\2')
        {abbreviations}
        WHEN contains(part.zone, '/') THEN ' ' || trim(part.zone, '[]')
        WHEN regexp_full_match(part.zone, '[A-Z]+T') THEN {quote_text(f" {zone}") if zone else "NULL"} END"""
    return rf"""CASE
        WHEN regexp_full_match({text}, '{_ISO_DATE}([T ][\d:.]+{utc_suffix})?')
            THEN {_build_epoch_sql(f"try_cast({text} AS TIMESTAMP)", zone)}
        WHEN regexp_full_match({text}, '{_ISO_DATE}[T ][\d:.]+[-+][\d:]+') THEN epoch(try_cast({text} AS TIMESTAMPTZ))
        WHEN regexp_matches({text}, ' [AaPp][Mm]$')
            THEN {_build_epoch_sql(f"try_strptime(replace({text}, '/', '-'), {twelve_hour})", zone)}
        ELSE list_transform([{parts}], lambda part: epoch(try_cast({local}::VARCHAR || {suffix} AS TIMESTAMPTZ)))[1]
        END"""


def _build_date_expression(columns: Columns, name: str, text: str) -> TimestampExpression:
    """Parse dates such as 31/01/2024 or 31 Jan 24. The order of day and month is inferred from all rows."""
    options, database = columns.options, columns.table.database
    day = f"regexp_replace(regexp_extract({text}, '{_DATE_AND_TIME}', 1), '[-/., ]+', ' ', 'g')"
    database.execute(
        f"CREATE OR REPLACE TABLE days AS SELECT {day} AS day, min({text}) AS example FROM records GROUP BY 1"
    )
    (has_long_year,) = database.fetch_row(r"SELECT bool_or(regexp_matches(day, '\d{4}')) FROM days")

    def build_date_sql(day: str, order: str) -> str:
        patterns = [pattern.format(year="%Y" if has_long_year else "%y") for pattern in _DATE_PATTERNS[order]]
        date = f"try_strptime({day}, {patterns})"
        return f"CASE WHEN year({date}) >= 1000 THEN {date} END"

    orders = [options.date_order] if options.date_order else list(_DATE_PATTERNS)
    counts = [database.fetch_row(f"SELECT count({build_date_sql('day', order)}) FROM days")[0] for order in orders]
    best, *tied_orders = (order for order, count in zip(orders, counts, strict=True) if count == max(counts))
    for order in tied_orders:
        differs = f"{build_date_sql('day', best)} IS DISTINCT FROM {build_date_sql('day', order)}"
        if example := database.fetch_row(f"SELECT min(example) FROM days WHERE {differs}")[0]:
            location, _ = columns.find_first_row(f"{text} = {quote_text(example)}", "NULL")
            raise InputError(
                f"{location}: the date {example!r} in {name!r} is ambiguous, and no other row tells whether the day or "
                f"the month comes first; set {options.format_option('date_order')} "
                f"to {' or '.join([best, *tied_orders])}"
            )
    iso = f"rtrim(strftime({build_date_sql(day, best)}, '%Y-%m-%d ') || regexp_extract({text}, '{_DATE_AND_TIME}', 2))"
    sql = f"list_transform([{iso}], lambda iso: {_build_iso_sql('iso', options.time_zone)})[1]"
    return TimestampExpression(sql, text, f"{best} date")
