"""A model's reading options and split, as the defaults of the commands that read data for it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from fastsess import data
from fastsess.cli.output import log_message
from fastsess.data.readers.options import LogOptions

if TYPE_CHECKING:
    from fastsess.cli.reading import Reader
    from fastsess.data import Sessions

NO_SPLIT = "none"


def read_with_defaults(reader: Reader, source: str, defaults: dict[str, Any] | None, show: bool = True) -> Sessions:
    """Read `source`, and log the `defaults` that were applied."""
    sessions = data.read_sessions(source, defaults=defaults, **reader.log_options)
    if show:
        _log_applied_defaults(sessions, reader, source, defaults)
    return sessions


def log_chunks(
    chunks: Generator[tuple[Sessions, float]], reader: Reader, source: str, defaults: dict[str, Any] | None
) -> Generator[tuple[Sessions, float]]:
    """Yield `chunks`, and log the applied `defaults` and the total removals."""
    removed_counts = Counter[str]()
    with contextlib.closing(chunks):
        for index, (sessions, fraction) in enumerate(chunks):
            if index == 0:
                _log_applied_defaults(sessions, reader, source, defaults)
            removed_counts.update({removal.step: removal.events for removal in sessions.removals})
            yield sessions, fraction
    for step, count in removed_counts.items():
        log_message(f"removed {step}: {count:,} clicks")


def _log_applied_defaults(sessions: Sessions, reader: Reader, source: str, defaults: dict[str, Any] | None) -> None:
    applied = (sessions.reading and sessions.reading.options) or {}
    arguments = [
        _format_option(name, value)
        for name, value in applied.items()
        if name in (defaults or {}) and name not in reader.log_options
    ]
    if arguments:
        log_message(f"reading {source} with the stored options {' '.join(arguments)}")


def log_removals(sessions: Sessions) -> None:
    for removal in sessions.removals:
        log_message(f"removed {removal.step}: {removal.events:,} clicks")


def _format_option(name: str, value: Any) -> str:
    flag = LogOptions.get_flag(name)
    return flag if value is True else f"{flag} {','.join(value) if isinstance(value, list) else value}"
