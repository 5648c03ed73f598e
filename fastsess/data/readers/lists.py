"""Sessions from Python lists. This is on the latency-critical path of `recommend`."""

from collections.abc import Iterable, Mapping, Set
from datetime import UTC, datetime
from itertools import accumulate, chain
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Ids, factorize_ids, to_id_array
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError

MAX_EPOCH_SECONDS = 1e11  # in the year 5138; as milliseconds it is 1973, so larger numbers are no epoch seconds


def pack_lists(sessions: Iterable[Any], times: Iterable[Any] | None = None) -> Sessions:
    """Pack one session per list, including empty lists. With `times`, each session's clicks are sorted by time."""
    rows = _to_nested_lists(sessions, "sessions must be lists of ids, such as [['a', 'b'], ['c']]")
    offsets = np.fromiter(accumulate(map(len, rows), initial=0), np.int64, len(rows) + 1)
    clicks, item_ids = factorize_ids(list(chain.from_iterable(rows)))
    session_ids = _get_index_ids(sessions, times)
    if times is None:
        return Sessions(clicks, offsets, item_ids, None, session_ids)
    seconds = _convert_times(times, rows)
    descents = np.flatnonzero(seconds[1:] < seconds[:-1]) + 1
    if len(descents) and not np.isin(descents, offsets).all():
        order = np.lexsort((seconds, np.repeat(np.arange(len(rows)), np.diff(offsets))))
        clicks, seconds = clicks[order], seconds[order]
    return Sessions(clicks, offsets, item_ids, seconds, session_ids)


def _get_index_ids(sessions: Any, times: Any) -> Ids | None:
    """Return the index of a pandas Series as session ids. The levels of a MultiIndex are joined with "/"."""
    if not hasattr(sessions, "iloc"):
        return None
    if hasattr(times, "iloc") and not sessions.index.equals(times.index):
        raise InputError("sessions and times must have the same index, in the same order")
    labels = ["/".join(map(str, label)) if isinstance(label, tuple) else label for label in sessions.index.tolist()]
    return to_id_array([label if type(label) is int else str(label) for label in labels])


def _to_nested_lists(rows: Iterable[Any], expected: str) -> list[Any]:
    outer = _to_list(rows, expected)
    return outer if set(map(type, outer)) <= {list, tuple} else [_to_list(row, expected) for row in outer]


def _to_list(values: Any, expected: str) -> list[Any]:
    if type(values) is list:
        return values
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise InputError(f"{expected}; found {type(values).__name__} in place of a list")
    # Iterating over a tensor gives tensors; numpy's own scalars are understood, and its datetimes survive only so.
    return values.tolist() if hasattr(values, "detach") else list(values)  # type: ignore[attr-defined]


def _convert_times(times: Iterable[Any], sessions: list[Any]) -> NDArray[np.float64]:
    rows = _to_nested_lists(times, "times must be one list for each session")
    if len(rows) != len(sessions):
        raise InputError(f"there are {len(sessions)} sessions but {len(rows)} lists of times")
    for index, (row, session) in enumerate(zip(rows, sessions, strict=True)):
        if len(row) != len(session):
            raise InputError(f"session {index} has {len(session)} clicks but {len(row)} times")
    values = list(chain.from_iterable(rows))
    seconds = np.array(
        values if set(map(type, values)) <= {int, float} else list(map(_to_epoch_seconds, values)), np.float64
    )
    is_in_range = np.abs(seconds) < MAX_EPOCH_SECONDS
    if not is_in_range.all():
        raise InputError(f"times must be epoch seconds or datetimes, not {values[np.argmin(is_in_range)]}")
    return seconds


def _to_epoch_seconds(time: object) -> float:
    """Convert one timestamp. A naive datetime is UTC, as in files, regardless of the local time zone."""
    if isinstance(time, datetime) and time == time:  # pandas' NaT is a datetime that differs from itself
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    if isinstance(time, np.datetime64):
        return float((time - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if isinstance(time, Real):
        return float(time)
    raise InputError(f"times must be epoch seconds or datetimes, not {type(time).__name__}")
