"""Compressed files, archives, workbooks and documents, unpacked to tables that DuckDB can scan."""

import gzip
import importlib
import io
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.scratch import Scratch
from fastsess.data.readers.sources.documents import convert_json, convert_xml
from fastsess.data.readers.sources.paths import (
    are_shards,
    compute_natural_key,
    find_source_paths,
    is_data_file,
    parse_partition,
)
from fastsess.data.readers.sources.text_files import TextSummary, copy_as_utf8, is_xml
from fastsess.data.readers.sources.workbooks import convert_workbook
from fastsess.errors import InputError

MAX_NESTING_DEPTH = 4
_COMPRESSION_MODULES = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d": "bz2",
    rb"\xfd7zXZ": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd",
}
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$", re.IGNORECASE)
_UNSUPPORTED_FORMATS = {
    b"7z\xbc\xaf": "7z",
    b"Rar!\x1a": "RAR",
    b"ARROW1": "Arrow IPC",
    b"\x93NUMPY": "NumPy",
    b"SQLite format 3\0": "SQLite",
    b"Obj\x01": "Avro",
}
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_CORRUPTION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


@dataclass(frozen=True)
class TableFile:
    name: str  # for error messages
    path: Path  # what DuckDB reads
    format: str  # "Parquet", "JSON", "delimited text", "workbook" (as CSV), "JSON document" or "XML" (as JSON Lines)
    text: TextSummary = field(default_factory=TextSummary)
    partition: dict[str, str] = field(default_factory=dict)


def unpack_source(source: str, scratch: Scratch, options: LogOptions) -> Iterator[TableFile]:
    """The tables of a path, a pattern or a dataset directory. Formats are identified by content."""
    for entry in find_source_paths(source):
        unpacker = _Unpacker(scratch, options, entry.member)
        with entry.path.open("rb") as stream:
            files = list(unpacker.unpack(stream, str(entry.path), entry.path if entry.path.is_file() else None, 0))
        if unpacker.member is not None:
            raise InputError(f"no such file: {source}")
        yield from (replace(file, partition=entry.partition | file.partition) for file in files)


@dataclass
class _Unpacker:
    scratch: Scratch
    options: LogOptions
    member: str | None  # the member to read from the first archive or workbook; None once it is consumed

    def unpack(self, stream: io.BufferedReader, name: str, path: Path | None, depth: int) -> Iterator[TableFile]:
        """`path` is a regular file with the content of `stream`, if there is one."""
        if depth > MAX_NESTING_DEPTH:
            raise InputError(f"{name} is nested in over {MAX_NESTING_DEPTH} archives; unpack it")
        try:
            yield from self._dispatch(stream, name, path, depth)
        except _CORRUPTION_ERRORS as error:
            raise InputError(f"{name} is damaged or cut short: {error}") from None

    def _dispatch(self, stream: io.BufferedReader, name: str, path: Path | None, depth: int) -> Iterator[TableFile]:
        header, plain_name = stream.peek(512)[:512], _COMPRESSION_SUFFIX.sub("", name)
        for magic, format_name in _UNSUPPORTED_FORMATS.items():
            if header.startswith(magic):
                raise InputError(f"{name} is in {format_name} format, which is not read; save it as CSV or Parquet")
        module_name = next((module for magic, module in _COMPRESSION_MODULES.items() if re.match(magic, header)), None)
        if module_name:
            module = importlib.import_module(module_name)
            try:
                with io.BufferedReader(module.open(stream)) as content:
                    yield from self.unpack(content, name, None, depth + 1)
            except getattr(module, "ZstdError", ()) as error:
                raise EOFError(error) from None
        elif header.startswith(b"PAR1") or plain_name.lower().endswith((".parquet", ".parq", ".pq")):
            yield TableFile(name, (path or self._copy_stream(stream)).absolute(), "Parquet")
        elif header.startswith(b"\xd0\xcf\x11\xe0"):
            yield self._unpack_workbook(path or self._copy_stream(stream), name)
        elif header.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            yield from self._unpack_zip(path or self._copy_stream(stream), name, depth)
        elif header[257:263] in (b"ustar\0", b"ustar "):
            with tarfile.open(path or self._copy_stream(stream)) as archive:
                names = [member.name for member in archive if member.isfile()]
                yield from self._unpack_members(names, archive.extractfile, name, depth)
        elif is_xml(header, plain_name):
            copy_path = self.scratch.create_file()
            convert_xml(stream, name, copy_path)
            yield TableFile(name, copy_path, "XML")
        else:
            copy_path = self.scratch.create_file()
            summary = copy_as_utf8(stream, name, copy_path, self.options)
            json_format = "JSON document" if summary.is_json and convert_json(copy_path, name, self.options) else "JSON"
            yield TableFile(
                name,
                copy_path,
                json_format if summary.is_json and copy_path.stat().st_size else "delimited text",
                summary,
            )

    def _unpack_zip(self, path: Path, name: str, depth: int) -> Iterator[TableFile]:
        with zipfile.ZipFile(path) as archive:
            if _WORKBOOK_MEMBERS.intersection(archive.namelist()):
                yield self._unpack_workbook(path, name)
                return

            def open_member(member: str) -> IO[bytes]:
                try:
                    return archive.open(member)
                except RuntimeError as error:  # encrypted, or an unknown compression method
                    raise InputError(f"cannot unpack {name}: {error}") from None

            names = [member.filename for member in archive.infolist() if not member.is_dir()]
            yield from self._unpack_members(names, open_member, name, depth)

    def _unpack_members(self, names: list[str], open_member: Any, name: str, depth: int) -> Iterator[TableFile]:
        requested, self.member = self.member, None
        members = sorted((member for member in names if is_data_file(PurePosixPath(member))), key=compute_natural_key)
        selected = [member for member in members if requested in (None, PurePosixPath(member).as_posix())]
        if not members:
            raise InputError(f"{name} holds no table")
        if not are_shards(map(PurePosixPath, selected)):
            raise InputError(
                f"{name} holds {', '.join(map(repr, members[:20]))}; choose one, as in '{name}/{members[0]}'"
            )
        for member in selected:
            with io.BufferedReader(open_member(member)) as content:
                for file in self.unpack(content, f"{name}/{member}", None, depth + 1):
                    yield replace(file, partition=parse_partition(PurePosixPath(member)))

    def _unpack_workbook(self, path: Path, name: str) -> TableFile:
        sheet, self.member = self.member, None
        copy_path = self.scratch.create_file()
        return TableFile(
            f"{name}/{convert_workbook(path, name, sheet, copy_path, self.options)}", copy_path, "workbook"
        )

    def _copy_stream(self, stream: IO[bytes]) -> Path:
        copy_path = self.scratch.create_file()
        with copy_path.open("wb") as target:
            shutil.copyfileobj(stream, target)
        return copy_path
