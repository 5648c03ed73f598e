"""Parsing of locale-formatted numbers, such as 1,234.5 and 1.234,5."""

import re
from collections.abc import Iterable

from fastsess.data.readers.options import LogOptions
from fastsess.errors import InputError

# Digit group separators for each decimal mark. A comma that remains after their removal is the decimal mark.
GROUP_SEPARATORS = {"point": "[, '\u00a0\u202f]", "comma": "[. '\u00a0\u202f]"}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}({GROUP_SEPARATORS[mark]}\d{{3}})+|\d+)({sign}\d*)?|{sign}\d+)([eE][-+]?\d+)?"
    )
    for mark, sign in (("point", r"\."), ("comma", ","))
}


def parse_number(text: str, mark: str) -> float | None:
    return (
        float(re.sub(GROUP_SEPARATORS[mark], "", text).replace(",", "."))
        if _NUMBER_PATTERNS[mark].fullmatch(text)
        else None
    )


def is_number_text(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBER_PATTERNS.values())


def infer_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark under which more of `texts` parse as numbers, or None on a tie."""
    separated_texts = [text for text in texts if "," in text or "." in text]
    counts = {
        mark: sum(bool(pattern.fullmatch(text)) for text in separated_texts)
        for mark, pattern in _NUMBER_PATTERNS.items()
    }
    return None if counts["point"] == counts["comma"] else max(counts, key=counts.__getitem__)


def detect_decimal_mark(texts: list[str], column: str, options: LogOptions, default: str | None = None) -> str:
    """Return the option, the inferred mark or `default`. Otherwise assume "point" for 1.234, and raise for 1,234."""
    if mark := options.decimal or infer_decimal_mark(texts) or default:
        return mark
    if ambiguous_value := next((text for text in texts if "," in text and is_number_text(text)), None):
        raise InputError(
            f"in {column!r}, the comma of {ambiguous_value!r} could mark decimals or thousands; "
            f"set {options.format_option('decimal')} to comma or point"
        )
    return "point"
