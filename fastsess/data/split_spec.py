"""Parsing of durations and fractions, such as "30m", "7d", 0.1 and "10%"."""

import math
import re
from dataclasses import dataclass
from datetime import timedelta

from fastsess.errors import InputError

_UNIT_NAMES = {
    1: ("s", "sec", "second", "seconds"),
    60: ("m", "min", "minute", "minutes"),
    3600: ("h", "hour", "hours"),
    86400: ("d", "day", "days"),
    604800: ("w", "week", "weeks"),
}
_SECONDS_BY_UNIT = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names}
_QUANTITY = re.compile(rf"\s*(\d+(?:\.\d*)?(?:e-\d+)?|\.\d+)\s*(%|{'|'.join(_SECONDS_BY_UNIT)}|)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class SplitSpec:
    """Selects the held-out sessions: those that end in the last `seconds`, or else the newest `fraction`."""

    seconds: float | None = None
    fraction: float = 0.1


def is_split_spec(text: str) -> bool:
    """Return whether `text` has the syntax of a duration or a fraction, as opposed to a path.

    Args:
        text: A value of `--test`.

    Example:
        >>> is_split_spec("7d"), is_split_spec("7d.csv")
        (True, False)
    """
    return _QUANTITY.fullmatch(text) is not None


def parse_duration(value: str | timedelta, option: str) -> float:
    """Return seconds. A unit is required, since a bare 30 could be minutes or seconds."""
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif match := _QUANTITY.fullmatch(str(value)):
        seconds = float(match[1]) * _SECONDS_BY_UNIT.get(match[2].lower(), 0)
    if not 0 < seconds < math.inf:
        raise InputError(f"{option} must be a duration such as 30m, 6h or 7d, not {value!r}")
    return seconds


def parse_split_spec(value: str | float | timedelta) -> SplitSpec:
    match = _QUANTITY.fullmatch(str(value))
    if isinstance(value, timedelta) or (match and match[2].lower() in _SECONDS_BY_UNIT):
        return SplitSpec(seconds=parse_duration(value if isinstance(value, timedelta) else str(value), "test"))
    fraction = float(match[1]) / (100 if match[2] else 1) if match else 0
    if not 0 < fraction < 1:
        raise InputError(f"test must be a duration such as 7d, or a fraction between 0 and 1, not {value!r}")
    return SplitSpec(fraction=fraction)


def format_duration(seconds: float) -> str:
    unit = max(size for size in (1, 60, 3600, 86400) if size <= max(seconds, 1))
    return f"{seconds / unit:.4g}{_UNIT_NAMES[unit][0]}"
