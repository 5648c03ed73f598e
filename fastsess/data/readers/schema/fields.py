"""Ids and other fields of a row as SQL over a table's columns, and the error for a row in which one is invalid."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from fastsess.data.formats import ANONYMOUS_IDS, NULL_MARKERS, NULL_WORDS
from fastsess.data.readers.database import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    build_integer_sql,
    build_trim_sql,
    quote_list,
    quote_name,
    quote_text,
)
from fastsess.data.readers.options import parse_name_list
from fastsess.data.readers.schema.columns import Columns
from fastsess.errors import InputError

_PADDING = " \t\r\n\u00a0\u200b\u3000\ufeff"
_ROUNDED_NUMBER = r"\d[.,]\d+[Ee]\+\d\d"  # what a spreadsheet makes of a long numeric id
_TEXT_FORMULA = '^="(.*)"$'  # how exports keep a spreadsheet from dropping leading zeros
_TOTAL_LABEL = r"(?i)(((grand|sub)[ -]?)?total[se]?|totaal|sum|summe|gesamt(summe|ergebnis)?|average|合计|合計|итого):?"


@dataclass(frozen=True)
class Field:
    sql: str
    text: str  # SQL for the value as written
    column: str
    expected: str  # what an invalid value is not
    is_invalid: str  # SQL
    minimum: float = -math.inf  # of a numeric field; `is_invalid` includes this bound


def build_id_field(columns: Columns, name: str, role: str) -> Field:
    """Parse the column `name` as ids: integers or text. The SQL gives NULL for a missing or invalid id."""
    column, type_id = quote_name(name), columns.types[name].id
    expected = f"{'an' if role == 'item' else 'a'} {role} id"
    expected += f" (it marks a missing or rounded id; see {columns.options.format_option('null_ids')})"
    if type_id in ("list", "array", "map"):
        raise InputError(f"column {name!r} of {columns.table.name} holds {type_id}s; give one row for each id")
    if type_id in FLOAT_TYPES:
        sql = build_integer_sql(column, type_id)
    elif type_id in INTEGER_TYPES and "huge" not in type_id:
        sql = column
    else:
        sql = _build_text_id_sql(columns, name, role)
    null_ids = (
        _select_sentinels(columns, name, role)
        if columns.options.null_ids is None
        else parse_name_list(columns.options.null_ids)
    )
    if null_ids and columns.is_number(name):
        sql = f"CASE WHEN NOT list_contains({quote_list(null_ids)}, ({sql})::VARCHAR) THEN {sql} END"
    return Field(sql, f"{column}::VARCHAR", name, expected, f"({sql}) IS NULL")


def _build_text_id_sql(columns: Columns, name: str, role: str) -> str:
    text, parts = f"{quote_name(name)}::VARCHAR", columns.table.parts
    counts = Counter(columns.sample_values(text))
    values = {value.strip(_PADDING) for value in counts}
    # Ids in a frame stay as they are, like those in lists, unless two of them differ only in padding.
    if values != counts.keys() and (parts or len(values) < len(counts)):
        text = f"trim({text}, {quote_text(_PADDING)})"
    elif not all(part.dialect for part in parts):  # the scan trims delimited text
        text = build_trim_sql(text)
    if parts and any(re.match(_TEXT_FORMULA, value) for value in values):
        text = rf"regexp_replace({text}, '{_TEXT_FORMULA}', '\1')"
    values -= {"", *NULL_MARKERS, *NULL_WORDS}
    null_ids = parse_name_list(columns.options.null_ids)
    if columns.options.null_ids is None:
        null_ids = [*NULL_MARKERS, *_select_null_words(counts, values, role), *_select_sentinels(columns, name, role)]
    if role != "item":  # the header again, in files that were concatenated
        null_ids.append(name)
    cases = f"WHEN {build_membership_sql(text, ['', *null_ids], counts)} THEN NULL"
    if columns.options.null_ids is None and any(re.fullmatch(_ROUNDED_NUMBER, value) for value in values):
        cases += f" WHEN regexp_full_match({text}, '{_ROUNDED_NUMBER}') THEN NULL"
    # pandas writes an integer column that held a null as 101.0. Beside ids such as 1.5, 1.0 is an id too.
    number_texts = [value for value in values if re.fullmatch(r"-?[\d.]+", value)]
    if 2 * len(number_texts) >= len(values) and all(re.fullmatch(r"-?\d+(\.0+)?", value) for value in number_texts):
        has_zeros = any(value.endswith("00") and "." in value for value in number_texts)
        is_float = f"contains({text}, '.0')" if has_zeros else f"ends_with({text}, '.0')"
        cases += rf" WHEN {is_float} THEN regexp_replace({text}, '^(-?\d+)\.0+$', '\1')"
    return f"CASE {cases} ELSE {text} END"


def build_membership_sql(text: str, values: list[str], sample: Counter[str]) -> str:
    """Whether `text` is in `values`. Each takes a comparison, so rows that start like a typical id skip most."""
    initials = sorted(value[:1] for value in sample) or [""]
    low, high = initials[len(initials) // 20], initials[-1 - len(initials) // 20]
    similar = [value for value in values if low <= value[:1] <= high]
    is_typical = f"{text} >= {quote_text(low)} AND {text} < {quote_text(high + chr(0x10FFFF))}"
    is_similar = f"list_contains({quote_list(similar)}, {text})" if similar else "false"
    return f"if({is_typical}, {is_similar}, list_contains({quote_list(values)}, {text}))"


def _select_sentinels(columns: Columns, name: str, role: str) -> list[str]:
    """Return the sentinels for an anonymous visitor: -1 among non-negative ids, and 0 among long ids."""
    if role not in ("session", "user"):
        return []
    values = {value.removesuffix(".0") for value in columns.sample_values(f"{quote_name(name)}::VARCHAR")}
    others = values - {"0", "-1"}
    is_sentinel = {
        "-1": not any(value.startswith("-") for value in others),
        "0": all(len(value) > 5 for value in others),
    }
    return [value for value in ("-1", "0") if others and value in values and is_sentinel[value]]


def _select_null_words(counts: Counter[str], values: set[str], role: str) -> list[str]:
    """Return the `NULL_WORDS` that mark a missing id. In an item column of words, only the most frequent value can."""
    if role in ("session", "user"):
        return [*NULL_WORDS, *ANONYMOUS_IDS]
    if all(re.fullmatch(r"\S*\d\S*", value) for value in values):
        return list(NULL_WORDS)
    return [word for word in NULL_WORDS if role == "item" and counts[word] >= max(*counts.values(), 2)]


def build_total_row_sql(columns: Columns, id_names: list[str]) -> str:
    """Whether a row is a spreadsheet's total: a label in the first column or an id column, and otherwise no words."""
    label_names = {next(iter(columns.types)), *id_names}
    texts = {name: f"coalesce({quote_name(name)}::VARCHAR, '')" for name in columns.types}
    labels = {  # the comparison skips the regular expression for numeric ids
        name: f"({texts[name]} >= 'A' AND regexp_full_match({texts[name]}, '{_TOTAL_LABEL}'))"
        for name in sorted(label_names)
    }
    others = ", ".join(f"if({labels[name]}, '', {text})" if name in labels else text for name, text in texts.items())
    has_words = (
        rf"regexp_matches(regexp_replace(concat_ws(' ', {others}), '\b([A-Z]{{3}}|nan)\b', '', 'g'), '\pL\pL\pL')"
    )
    return f"CASE WHEN {' OR '.join(labels.values())} THEN NOT {has_words} ELSE false END"


def build_invalid_row_error(
    columns: Columns, fields: list[Field], condition: str, count: int, total: int
) -> InputError:
    """The error for the first of `count` rows that meet `condition` and have an invalid field, of `total` rows."""
    is_invalid = " OR ".join(field.is_invalid for field in fields)
    values = f"[{', '.join(field.is_invalid for field in fields)}], [{', '.join(field.text for field in fields)}]"
    location, (flags, texts) = columns.find_first_row(f"({condition}) AND ({is_invalid})", values)
    field, text = fields[flags.index(True)], texts[flags.index(True)]
    problem = f"{field.column!r} is empty" if not text else f"{text[:80]!r} in {field.column!r} is not {field.expected}"
    if count == total:
        return InputError(f"{location}: {problem}. No row is valid; {columns.format_names()}")
    count_message = "It is the only bad row" if count == 1 else f"There are {count:,} bad rows"
    option = columns.options.format_option("skip_bad_rows")
    return InputError(f"{location}: {problem}. {count_message}; {option} leaves such rows out")
