"""What a model or a checkpoint records about the run that produced it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fastsess.data.sessions import Sessions


@dataclass(frozen=True)
class Provenance:
    """The defaults describe a model of format version 1, which recorded none of this."""

    data_digest: str | None = None  # of the sessions that the latest run trained on
    finished: bool = True  # False after `max_steps`
    warm_start: bool = False
    reading_options: dict[str, Any] = field(default_factory=dict)  # keywords of `read_sessions`
    split: str | None = None  # the `test` argument of `Sessions.split`

    @classmethod
    def from_sessions(cls, sessions: Sessions, previous: "Provenance | None") -> Self:
        """Describe a run on `sessions` that is about to start. `previous` is the base model's, on a warm start."""
        options = None if sessions.reading is None else sessions.reading.options
        if options is None:  # lists and split directories have no reading options
            options = {} if previous is None else previous.reading_options
        spec = sessions.split_spec
        split = (
            None
            if spec is None
            else repr(spec.fraction)
            if spec.seconds is None
            else _format_exact_duration(spec.seconds)
        )
        return cls(compute_data_digest(sessions), False, previous is not None, options, split)

    @classmethod
    def from_metadata(cls, values: dict[str, Any]) -> Self:
        return cls(*(values[key] for key in ("data_digest", "finished", "warm_start", "reading_options", "split")))

    def to_metadata(self) -> dict[str, Any]:
        return {
            "data_digest": self.data_digest,
            "finished": self.finished,
            "warm_start": self.warm_start,
            "reading_options": self.reading_options,
            "split": self.split,
        }


def compute_data_digest(sessions: Sessions) -> str:
    digest = hashlib.sha256(repr(sessions.item_ids.tolist()).encode())
    for array in (sessions.clicks, sessions.offsets, sessions.times, sessions.first_target):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _format_exact_duration(seconds: float) -> str:
    """Without rounding, in the largest unit that divides `seconds`."""
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds % size == 0:
            return f"{int(seconds // size)}{unit}"
    return f"{seconds!r}s"
