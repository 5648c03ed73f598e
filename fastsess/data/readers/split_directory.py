"""Standard split directories: all_train_seq.txt or train.txt, and test.txt, as SR-GNN's preprocessing writes them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastsess.data.readers.lists import pack_lists
from fastsess.data.readers.pickles import load_plain_pickle
from fastsess.data.readers.sources.paths import list_dataset_files
from fastsess.data.sessions import Sessions
from fastsess.data.splitting import join_prefixes
from fastsess.data.summaries import ReadSummary
from fastsess.errors import InputError

TRAINING_FILES = ("all_train_seq.txt", "train.txt")
# A click takes two bytes or more unless its list is shared; by sharing, a small file could stand for terabytes.
EXPANSION_ALLOWANCE = 1_000_000


def is_split_directory(path: Path) -> bool:
    """Return True for any directory that is not a sharded table; `read_split_directory` reports other layouts."""
    return path.is_dir() and (any((path / name).is_file() for name in TRAINING_FILES) or not list_dataset_files(path))


def read_split_directory(directory: Path) -> Sessions:
    path = next((directory / name for name in TRAINING_FILES if (directory / name).is_file()), None)
    if path is None:
        raise InputError(
            f"{directory} is not a split directory: it has no {' or '.join(TRAINING_FILES)}. "
            f"To read click logs in it, give a file or a pattern such as '{directory / '*.csv'}'"
        )
    train = read_pickle(path)
    if train.labelled:
        train = join_prefixes(train).compact_items()
    test = read_pickle(directory / "test.txt") if (directory / "test.txt").exists() else None
    return replace(_attach_summary(train, format="split directory", file=path.name), test=test)


def read_pickle(path: Path) -> Sessions:
    """Read a list of sessions, or (prefixes, targets) as one labelled session per pair."""
    content = load_plain_pickle(path)
    try:
        return _attach_summary(_pack_content(content, path.stat().st_size + EXPANSION_ALLOWANCE), format="pickle")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _pack_content(content: Any, max_clicks: int) -> Sessions:
    if not isinstance(content, list | tuple):
        raise InputError(f"expected a list of sessions or (prefixes, targets), not {type(content).__name__}")
    is_paired = len(content) == 2 and all(isinstance(part, list | tuple) for part in content)
    is_paired = is_paired and all(isinstance(first, list | tuple) for first in content[0][:1])
    rows = content[0] if is_paired else content
    if sum(len(row) for row in rows if isinstance(row, (list, tuple))) > max_clicks:
        raise InputError(f"its shared lists expand to over {max_clicks:,} clicks, far more than the file holds")
    if not is_paired:
        return pack_lists(rows)
    if len(rows) != len(content[1]):
        raise InputError(f"there are {len(rows):,} prefixes but {len(content[1]):,} targets")
    for index, prefix in enumerate(rows):
        if not isinstance(prefix, (list, tuple)) or not prefix:
            raise InputError(f"prefix {index} is not a list of at least one id")
    pairs = pack_lists([[*prefix, target] for prefix, target in zip(*content, strict=True)])
    return replace(pairs, first_target=pairs.lengths - 1, labelled=True)


def _attach_summary(sessions: Sessions, **detected_schema: str) -> Sessions:
    reading = ReadSummary(len(sessions.clicks), len(sessions), len(sessions.item_ids), detected_schema)
    return replace(sessions, reading=reading, is_standard_split=True)
