"""Counts of what was read and of what each filter removed."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ReadSummary:
    """The size and schema of a source before filtering."""

    events: int
    sessions: int
    items: int
    detected_schema: dict[str, str] = field(default_factory=dict)  # e.g. {"format": "csv", "item": "ItemId"}
    options: dict[str, Any] | None = None  # the reading options that were applied to a log


@dataclass(frozen=True)
class FilterStatistics:
    """The numbers of events, sessions and items that the filter `step` removed."""

    step: str
    events: int
    sessions: int
    items: int
