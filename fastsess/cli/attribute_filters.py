"""Converts the filter options of the command line to arguments of `recommend`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastsess.errors import InputError

SESSION_FILTER_KEYS = ("where", "where_not", "candidates")


def parse_attribute_filters(
    where: list[str] | None, where_not: list[str] | None, max_per: list[str] | None
) -> dict[str, Any]:
    """Return the arguments `where`, `where_not` and `max_per`, where they are given."""
    arguments: dict[str, Any] = {}
    for name, entries in (("where", where), ("where_not", where_not), ("max_per", max_per)):
        for entry in entries or []:
            field, separator, value = entry.partition("=")
            if not separator or (name == "max_per" and not value.isdecimal()):
                syntax = "FIELD=N" if name == "max_per" else "FIELD=VALUE"
                raise InputError(f"--{name.replace('_', '-')} takes {syntax}, not {entry!r}")
            fields = arguments.setdefault(name, {})
            fields[field] = int(value) if name == "max_per" else [*fields.get(field, []), value]
    return arguments


class SessionFilters:
    """The filters of a JSON Lines file by session id. A line's value replaces that of `defaults`."""

    def __init__(self, path: Path | None, defaults: dict[str, Any]) -> None:
        self._path, self._defaults = path, defaults
        self._records = {} if path is None else _read_records(path)
        self._unmatched_ids = set(self._records)
        self._names = [name for name in SESSION_FILTER_KEYS if any(name in record for record in self._records.values())]
        if defaults.get("candidates") is not None:  # `recommend` takes them only per session
            self._names.append("candidates")

    def get_options(self, session_ids: Iterable[object], is_last: bool) -> dict[str, list[Any]]:
        """Return the filters of one chunk of sessions. With the last, raise if a line has matched no session."""
        ids = list(map(str, session_ids))
        self._unmatched_ids.difference_update(ids)
        if is_last and self._unmatched_ids:
            raise InputError(f"{self._path} names the session {min(self._unmatched_ids)!r}, which is not in --sessions")
        records = [self._records.get(session_id, self._defaults) for session_id in ids]
        return {name: [record.get(name, self._defaults.get(name)) for record in records] for name in self._names}


def _read_records(path: Path) -> dict[str, dict[str, Any]]:
    records: dict[str, dict[str, Any]] = {}
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line_number}, is not valid JSON: {error}") from None
            if not isinstance(record, dict) or record.keys() - {*SESSION_FILTER_KEYS} != {"session"}:
                raise InputError(
                    f"{path}, line {line_number}, must be an object with the key session and any of "
                    f"{', '.join(SESSION_FILTER_KEYS)}"
                )
            if (session_id := str(record["session"])) in records:
                raise InputError(f"{path}, line {line_number}, repeats the session {session_id!r}")
            records[session_id] = record
    return records
