"""A directory of cached results, each keyed by a digest of all inputs that determine it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from fastsess.data.attributes import Attributes
from fastsess.data.content import list_content_arrays
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError
from fastsess.serialization import storage

_MARKER_FILENAME = ".fastsess-results"


def create_results_directory(path: Path) -> Path:
    """Create the directory, or check that an existing one is empty or has the marker file."""
    path = path.expanduser()
    if not (path / _MARKER_FILENAME).exists() and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} holds something other than fastsess results; choose another directory")
    path.mkdir(parents=True, exist_ok=True)
    (path / _MARKER_FILENAME).touch()
    return path


def compute_digest(*parts: Any) -> str:
    """Hash sessions, attributes, and values with a stable `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        values: tuple[Any, ...] = (part,)
        if isinstance(part, Sessions):
            values = (part.item_ids.tolist(), part.split_spec, part.clicks, part.offsets, part.times, part.first_target)
        elif isinstance(part, Attributes):
            values = (part.item_ids.tolist(), part.leaves, part.triples, *list_content_arrays(part.content))
        for value in values:
            digest.update(np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()[:16]


def read_results(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise InputError(f"{path} is not valid JSON; delete it to recompute its run") from None


def write_results(path: Path, results: dict[str, Any]) -> None:
    storage.write_file(path, json.dumps(results).encode())
