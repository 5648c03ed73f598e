"""Logarithmic binning of numeric attribute values, such as prices."""

import math
import re
from bisect import bisect_right
from collections import Counter
from unicodedata import normalize

from fastsess.data.readers.numbers import detect_decimal_mark, is_number_text, parse_number
from fastsess.data.readers.options import AttributeOptions
from fastsess.errors import InputError

# Six bins per decade. Unlike quantiles, fixed edges are the same for every file and do not depend on items that
# occur only in the test set.
BIN_EDGES = (1, 1.5, 2, 3, 5, 7, 10)
_AMOUNT_NAME = re.compile(
    r"price|preis|prix|precio|cost|amount|msrp|weight|duration|(^|_)(length|width|height)|:float$"
)
_CODE_NAME = re.compile(r"([\W_]|^)(id|code|category)\b|:token(_seq)?$")
_CURRENCY_SIGN = "(?:[A-Z]{0,2}[$€£¥₹₽₩₺]|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|INR|BRL|MXN|kr|zł)"
_CURRENCY = re.compile(rf"^([-(]?){_CURRENCY_SIGN}\s*|\s*(?:{_CURRENCY_SIGN}|%)$")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-|[−–](.+)")  # as accountants and typesetters write it
_UNIT = re.compile(r"(.*\d)\s*([^\W\d_]{1,8}\.?)")


def compute_bin(number: float) -> str:
    if number <= 0:
        return f"-({compute_bin(-number)})" if number else "0"
    mantissa, exponent = f"{number:.12e}".split("e")  # in decimal, so that 0.3 is not just under the edge
    edge = bisect_right(BIN_EDGES, float(mantissa))
    return " to ".join(f"{float(f'{BIN_EDGES[end]}e{exponent}'):.12g}" for end in (edge - 1, edge))


def extract_number_texts(field: str, values: list[str], is_forced: bool) -> dict[str, str]:
    """Map each numeric value to its text without currency or unit. Empty for an id or mostly non-numeric field."""
    if not is_forced and _CODE_NAME.search(_split_camel_case(field)):
        return {}
    texts = {value: _normalize_sign(_CURRENCY.sub(r"\1", normalize("NFKC", value))) for value in values}
    if is_forced or _AMOUNT_NAME.search(_split_camel_case(field)):
        quantities = {value: match for value, text in texts.items() if (match := _UNIT.fullmatch(text))}
        for unit, count in Counter(match[2] for match in quantities.values()).most_common(1):
            if 2 * count > len(values):  # a number in any other unit is not comparable, and stays a word
                texts |= {value: match[1] for value, match in quantities.items() if match[2] == unit}
    number_texts = {value: text for value, text in texts.items() if is_number_text(text)}
    return number_texts if is_forced or 2 * len(number_texts) >= len(values) else {}


def parse_amounts(
    field: str, number_texts: dict[str, str], is_forced: bool, table_mark: str | None, options: AttributeOptions
) -> dict[str, float]:
    """The number of each value in `number_texts`; none for a categorical field. `table_mark` is the other fields' mark.

    Integers are usually codes, so only a fraction or a name such as "price" makes a field an amount.
    """
    if is_forced and not number_texts:
        raise InputError(f"{options.format_option('numeric')} names {field!r}, which holds no numbers")
    mark = detect_decimal_mark(list(number_texts.values()), field, options, table_mark)
    parsed = {value: parse_number(text, mark) for value, text in number_texts.items()}
    numbers = {value: number for value, number in parsed.items() if number is not None and math.isfinite(number)}
    is_amount = is_forced or _AMOUNT_NAME.search(_split_camel_case(field))
    if is_amount or not all(number.is_integer() for number in numbers.values()):
        return numbers
    return {}


def _normalize_sign(text: str) -> str:
    text = re.sub(r"[.,][-–]+$", "", text)  # "12,-" is a price without cents
    match = _NEGATIVE.fullmatch(text)
    return f"-{match[match.lastindex or 0]}" if match else text


def _split_camel_case(field: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field).lower()
