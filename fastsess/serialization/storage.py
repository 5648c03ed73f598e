"""Directories of safetensors weights with JSON metadata, replaced atomically.

The weights carry their checksum in their filename and are written first. The metadata names them and is replaced in
one rename, so an interrupted write leaves the old pair or the new one. Writers hold `locking.lock_output_directory`.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import secrets
from collections.abc import Buffer, Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fastsess.errors import CorruptDataError, InputError
from fastsess.serialization.weights_file import serialize_tensors

FORMAT, FORMAT_VERSION = "fastsess", 2
METADATA_FILENAME = "model.json"
CHECKPOINT, HISTORY, CURVES = "checkpoint", "history.jsonl", "curves.png"
BASE_MODEL = "base"  # in a checkpoint: a copy of the model that a warm start began with
TEMPORARY_PREFIX = ".fastsess-draft"
READ_ATTEMPTS = 5
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")

Metadata = dict[str, Any]


def check_replaceable(directory: Path) -> None:
    """Raise unless `directory` is missing, empty, a model (even a corrupt one), or the remains of an unfinished run."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise InputError(f"{directory} is a file; a model is saved as a directory")
    all_names = {path.name for path in directory.iterdir()}
    names = {name for name in all_names if not _is_data_file(name)}
    if METADATA_FILENAME in names:
        try:
            is_replaceable = _has_format(json.loads((directory / METADATA_FILENAME).read_bytes()))
        except (ValueError, RecursionError):  # fmt: skip
            is_replaceable = any(map(_WEIGHTS.fullmatch, all_names))
    else:
        is_replaceable = names <= ({CHECKPOINT, HISTORY, CURVES} if CHECKPOINT in names else {BASE_MODEL})
    if not is_replaceable:
        raise InputError(f"{directory} is not a fastsess model and is not empty; choose another directory")
    if METADATA_FILENAME not in names:
        for name in names & {CHECKPOINT, BASE_MODEL}:
            check_replaceable(directory / name)


def write(directory: Path, metadata: Metadata, tensors: dict[str, Tensor]) -> None:
    check_replaceable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    weights = serialize_tensors(tensors)
    weights_name = _compute_weights_name(*weights)
    metadata = {"format": FORMAT, "format_version": FORMAT_VERSION, "weights": weights_name} | metadata
    text = json.dumps(metadata | {"checksum": _compute_checksum(metadata)}, allow_nan=False)
    files: dict[str, list[Buffer]] = {weights_name: weights, METADATA_FILENAME: [text.encode()]}
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        for name, buffers in files.items():
            write_file(directory / name, *buffers)
            _sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
    _remove_data_files(directory, keep=weights_name)


def write_file(path: Path, *buffers: Buffer) -> None:
    """Write the concatenation of `buffers` atomically."""
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}-{secrets.token_hex(8)}")
    try:
        with temporary_path.open("xb") as file:
            file.writelines(buffers)
            file.flush()
            _sync_descriptor(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def read_metadata(directory: Path, check_supported: Callable[[Metadata], None] | None = None) -> Metadata:
    """Return the verified metadata. `check_supported` sees it first, to reject what a newer release wrote."""
    if not (directory / METADATA_FILENAME).is_file():
        hint = "; its training is unfinished, so resume it" if (directory / CHECKPOINT).is_dir() else ""
        raise InputError(f"{directory} is not a saved model: it has no {METADATA_FILENAME}{hint}")
    try:
        metadata = json.loads((directory / METADATA_FILENAME).read_bytes())
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(directory, f"{METADATA_FILENAME} is truncated or is not valid JSON ({error})") from None
    if not _has_format(metadata):
        raise InputError(f"{directory} is not a fastsess model: its {METADATA_FILENAME} has another format")
    version = metadata.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} was saved by a newer release, in format version {version!r}, and this fastsess reads up to "
            f"{FORMAT_VERSION}; upgrade fastsess"
        )
    if check_supported is not None:
        check_supported(metadata)
    checksum = metadata.pop("checksum", None)
    if (version > 1 or checksum) and checksum != _compute_checksum(metadata):  # version 1 has no checksum
        raise CorruptDataError(directory, f"{METADATA_FILENAME} does not match its checksum: it changed after saving")
    return metadata


def read(
    directory: Path, check_supported: Callable[[Metadata], None] | None = None
) -> tuple[Metadata, dict[str, Tensor]]:
    """Readers take no lock: if a writer removes the weights after the metadata was read, both are read again."""
    for _ in range(READ_ATTEMPTS):
        metadata = read_metadata(directory, check_supported)
        if not _WEIGHTS.fullmatch(name := str(metadata.get("weights"))):
            break
        try:
            weights = (directory / name).read_bytes()
        except FileNotFoundError:
            continue
        if _compute_weights_name(weights) != name:
            raise CorruptDataError(directory, f"{name} is truncated or altered: it does not match its checksum")
        return metadata, safetensors.torch.load(weights)
    raise CorruptDataError(directory, "its weights file is missing")


def remove(directory: Path) -> None:
    """Remove what `write` wrote, and `directory` if it is then empty."""
    if not directory.is_dir():
        return
    (directory / METADATA_FILENAME).unlink(missing_ok=True)
    _remove_data_files(directory)
    with contextlib.suppress(OSError):
        directory.rmdir()


def _has_format(metadata: object) -> bool:
    return isinstance(metadata, dict) and metadata.get("format") == FORMAT


def _is_data_file(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) or name.startswith(TEMPORARY_PREFIX)


def _remove_data_files(directory: Path, keep: str | None = None) -> None:
    for path in directory.iterdir():
        if _is_data_file(path.name) and path.name != keep:
            path.unlink(missing_ok=True)


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the file system has no fsync
            raise


def _compute_weights_name(*buffers: Buffer) -> str:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return f"weights-{digest.hexdigest()[:16]}.safetensors"


def _compute_checksum(metadata: Metadata) -> str:
    """Independent of key order and whitespace, so reformatting the file keeps it valid."""
    return hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()
