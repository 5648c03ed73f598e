"""Reads sessions, ranks them and writes the results to a file, one chunk at a time."""

import contextlib
import glob
import gzip
import os
import shutil
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastsess.data import Sessions, read_sessions
from fastsess.data.readers.dispatch import iter_session_chunks
from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.requests import build_recommend_request, run_requests

CHUNK_SESSION_COUNT = 2**18  # session ids or users of a log in memory at a time
CHUNK_ROW_COUNT = 2**19  # output rows in memory at a time


class WriteSummary(NamedTuple):
    session_count: int
    fallback_count: int


def iter_input_chunks(
    source: Any, options: dict[str, Any], defaults: dict[str, Any] | None, **reading_options: Any
) -> Generator[tuple[Sessions, float]]:
    """Yield chunks of `source` with the fraction read. It stays in one piece if an option has an entry per session."""
    names = ("where", "where_not", "candidates")
    if options.get("times") is not None or any(not isinstance(options.get(name), Mapping | None) for name in names):
        yield read_sessions(source, times=options.get("times"), defaults=defaults, **reading_options), 1.0
    else:
        yield from iter_session_chunks(source, CHUNK_SESSION_COUNT, defaults, **reading_options)


def write_in_chunks(
    model: FittedModel,
    chunks: Generator[tuple[Sessions, float]],
    k: int,
    options: dict[str, Any],
    path: Path,
    show_progress: bool,
    get_session_options: Callable[[list[Any], bool], dict[str, Any]] | None = None,
) -> WriteSummary:
    """Rank the `iter_input_chunks` into temporary files, whose concatenation replaces `path` in one rename.

    `get_session_options` maps a chunk's session ids, and whether it is the last, to options with an entry per session.
    """
    from rich.console import Console
    from rich.progress import Progress

    from fastsess.data.readers.scratch import open_scratch
    from fastsess.data.writing import check_table_path, write_table

    options = {name: value for name, value in options.items() if name != "times"}  # the chunks have their times
    suffix, console = check_table_path(path), Console(stderr=True)
    is_hidden = not (show_progress and console.is_terminal)
    with (
        open_scratch(path.parent, ".fastsess-") as scratch,
        Progress(console=console, disable=is_hidden, redirect_stdout=False) as progress,
        contextlib.closing(chunks),
    ):
        task, parts = progress.add_task("reading", total=1), list[Path]()
        session_count, fallback_count, previous_fraction = 0, 0, 0.0
        for sessions, fraction in chunks:
            if get_session_options is not None:
                options |= get_session_options(model.read_prefixes(sessions)[1].tolist(), fraction == 1)
            request = build_recommend_request(model, sessions, k, **options)
            fraction_per_session = (fraction - previous_fraction) / max(1, len(request.prefixes))
            for chunk in request.iter_chunks(max(1, CHUNK_ROW_COUNT // min(request.k, len(model.item_id_map)))):
                (result,) = run_requests(model, [chunk])
                parts.append(scratch.directory / f"part-{len(parts)}{suffix}")
                write_table(result.columns(), parts[-1])
                session_count, fallback_count = session_count + len(result), fallback_count + int(result.fallback.sum())
                progress.update(
                    task, advance=len(result) * fraction_per_session, description=f"{session_count:,} sessions"
                )
            previous_fraction = fraction
        output_path = parts[0]
        if len(parts) > 1:
            output_path = scratch.directory / "output"
            if suffix == ".parquet":
                _concatenate_parquet(parts, output_path, path)
            else:
                _concatenate_text(parts, output_path, suffix.endswith(".gz"))
            with output_path.open("r+b") as file:
                os.fsync(file.fileno())
        output_path.replace(path)
    return WriteSummary(session_count, fallback_count)


def _concatenate_parquet(parts: list[Path], output_path: Path, final_path: Path) -> None:
    import duckdb

    from fastsess.data.readers.database import format_cause, open_database, quote_list, quote_text

    with open_database() as database:
        # One thread, since parallel order-preserving writes buffer row groups.
        database.connection.execute("SET threads = 1; SET enable_external_file_cache = false")
        patterns = quote_list(glob.escape(str(part.absolute())) for part in parts)
        rows = f"SELECT * FROM read_parquet({patterns}, hive_partitioning = false)"
        try:
            database.connection.execute(f"COPY ({rows}) TO {quote_text(output_path.absolute())} (FORMAT parquet)")
        except duckdb.IOException as error:
            raise InputError(f"cannot write {final_path}: {format_cause(error)}") from None


def _concatenate_text(parts: list[Path], output_path: Path, is_compressed: bool) -> None:
    """Keep the header line of the first part only."""
    with gzip.open(output_path, "wb", compresslevel=6) if is_compressed else output_path.open("wb") as output:
        for index, part in enumerate(parts):
            with gzip.open(part) if is_compressed else part.open("rb") as source:
                if index:
                    source.readline()
                shutil.copyfileobj(source, output)
            part.unlink()
