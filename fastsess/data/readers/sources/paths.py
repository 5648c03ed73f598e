"""Expansion of a path, a glob pattern or a dataset directory to a list of files."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from urllib.parse import unquote

from fastsess.errors import InputError

_DOCUMENTATION = re.compile(r"(readme|licen[sc]e|thumbs\.db|desktop\.ini).*|.*\.(md|pdf|html?|docx?)", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[0-9a-f]{8}[-0-9a-f]*|\d+")


@dataclass(frozen=True)
class SourcePath:
    path: Path
    partition: dict[str, str]  # the key=value directories between the given path and the file
    member: str | None = None  # a file in an archive, or a sheet of a workbook


def find_source_paths(source: str) -> list[SourcePath]:
    """Return the files of `source` in natural order, so that day-9 precedes day-10."""
    path = Path(source).expanduser()
    if path.is_dir():
        root, paths = path, list_dataset_files(path)
        if not paths:
            raise InputError(f"{source} is a directory, but not of one table's parts; give a file or a pattern")
    elif path.exists():
        return [SourcePath(path, {})]
    elif container := next((parent for parent in path.parents if parent.is_file()), None):
        return [SourcePath(container, {}, path.relative_to(container).as_posix())]
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        paths = [match for match in matches if not match.is_dir() and match.name != "_SUCCESS"]
        if not paths:
            raise InputError(f"no such file: {source}")
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    paths.sort(key=compute_natural_key)
    return [SourcePath(path, parse_partition(path.relative_to(root))) for path in paths]


def list_dataset_files(directory: Path) -> list[Path]:
    """Return the shards of a Spark, Hive or Arrow dataset, or [] if `directory` has another layout."""
    if (directory / "_delta_log").is_dir():
        raise InputError(f"{directory} is a Delta table, whose files include deleted rows; export it as Parquet")
    paths, pending = [], [directory]
    while pending:
        for path in pending.pop().iterdir():
            if not is_data_file(PurePath(path.name)):
                continue
            if not path.is_dir():
                paths.append(path)
            elif ("=" in path.name or _SHARD_NUMBER.search(path.name)) and not path.is_symlink():
                pending.append(path)
    is_dataset = are_shards(paths) and (len(paths) > 1 or all(_SHARD_NUMBER.search(path.name) for path in paths))
    return [path for path in paths if path.stat().st_size] if is_dataset else []


def is_data_file(path: PurePath) -> bool:
    """False for hidden files, markers such as _SUCCESS, and documentation."""
    is_hidden = any(part.startswith((".", "_")) and "=" not in part for part in path.parts)
    return not is_hidden and not _DOCUMENTATION.fullmatch(path.name)


def are_shards(paths: Iterable[PurePath]) -> bool:
    """Whether the file names differ only in numbers, unlike train.csv and test.csv."""
    return len({_SHARD_NUMBER.sub("", path.name) for path in paths}) == 1


def parse_partition(path: PurePath) -> dict[str, str]:
    pairs = (unquote(part).split("=", 1) for part in path.parent.parts if "=" in part[1:])
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def compute_natural_key(path: object) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
