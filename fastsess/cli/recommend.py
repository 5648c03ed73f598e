"""`fastsess recommend`: next items for one session, or for many."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import fastsess
from fastsess import data
from fastsess.cli.attribute_filters import SessionFilters, parse_attribute_filters
from fastsess.cli.options import (
    Allow,
    AsJson,
    Cold,
    Deny,
    Device,
    ExcludeSeen,
    FilterAttributes,
    IgnoreStored,
    MaxPer,
    ModelDirectory,
    TopK,
    Where,
    WhereNot,
)
from fastsess.cli.output import log_message, print_json
from fastsess.cli.reading import Reader, add_reading_options
from fastsess.cli.results import print_recommendations, recommendations_to_json
from fastsess.cli.stored_options import log_chunks
from fastsess.errors import InputError


@add_reading_options(attributes=True)
def recommend(
    model_directory: ModelDirectory,
    clicks: Annotated[list[str] | None, typer.Argument(metavar="[ITEM]...", help="One session, oldest first.")] = None,
    sessions: Annotated[str | None, typer.Option(metavar="DATA", help="Many sessions; needs --out.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A .csv or .parquet file to write.")] = None,
    k: TopK = 20,
    times: Annotated[str | None, typer.Option(metavar="T,T,...", help="Epoch seconds of the ITEMs.")] = None,
    exclude_seen: ExcludeSeen = False,
    allow: Allow = None,
    deny: Deny = None,
    where: Where = None,
    where_not: WhereNot = None,
    max_per: MaxPer = None,
    filter_attributes: FilterAttributes = None,
    candidates: Annotated[Path | None, typer.Option(metavar="FILE", help="Re-rank only these ids.")] = None,
    session_filters: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Filters by session, as JSON Lines.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Split each score into its terms.")] = False,
    items: Annotated[str | None, typer.Option(metavar="FILE", help="Attributes of further cold items.")] = None,
    cold: Cold = False,
    ignore_stored: IgnoreStored = False,
    device: Device = None,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Recommend next items for one session, or for many into a file."""
    if bool(clicks) == (sessions is not None) or (sessions is not None and out is None):
        raise InputError("give the clicked items, or else --sessions DATA with --out FILE")
    if out is not None:
        inputs = [sessions, allow, deny, items, filter_attributes, candidates, session_filters]
        _check_output_file(out, [*inputs, *map(reader.attribute_options.get, ("tree", "vectors"))])
    options = parse_attribute_filters(where, where_not, max_per)
    recommender = fastsess.load(model_directory, device=device)
    if (attributes := reader.read_attributes(items, sessions or model_directory)) is not None:
        recommender.add_cold_items(attributes)
    if filter_attributes is not None:
        recommender.set_filter_attributes(filter_attributes)
    model = recommender.fitted_model
    options |= {"exclude_seen": exclude_seen, "allow": allow, "deny": deny, "cold": cold}
    options |= {"times": _parse_times(times), "explain": explain}
    defaults = None if ignore_stored else model.provenance.reading_options
    source: Any = [clicks] if sessions is None else sessions
    reading_options = {} if sessions is None else reader.log_options
    get_session_options = None
    if candidates is not None or session_filters is not None:
        candidate_ids = candidates and data.read_item_ids(candidates, known_ids=model.item_id_map.ids)
        get_session_options = SessionFilters(session_filters, options | {"candidates": candidate_ids}).get_options

    if unknown := [click for click in clicks or [] if model.item_id_map.get_indices([click])[0] < 0]:
        log_message(f"skipped unknown items: {', '.join(unknown)}")
    if out is not None:
        from fastsess.inference.streaming import iter_input_chunks, write_in_chunks

        chunks = iter_input_chunks(source, options, defaults, **reading_options)
        if sessions is not None:
            chunks = log_chunks(chunks, reader, sessions, defaults)
        session_count, fallback_count = write_in_chunks(model, chunks, k, options, out, True, get_session_options)
        _log_fallbacks(fallback_count, session_count)
        log_message(f"wrote recommendations for {session_count:,} sessions to {out}")
        if as_json:
            print_json({"out": str(out), "sessions": session_count, "fallback_sessions": fallback_count})
        return
    if get_session_options is not None:
        options |= get_session_options([0], True)
    result = recommender.recommend(source, k, **options)
    _log_fallbacks(int(result.fallback[0]), 1)
    if as_json:
        print_json(recommendations_to_json(result) | {"unknown": unknown})
    else:
        print_recommendations(result)


def _log_fallbacks(fallback_count: int, session_count: int) -> None:
    if fallback_count:
        log_message(
            f"{fallback_count:,} of {session_count:,} sessions have no known click, and get the most clicked items"
        )


def _parse_times(times: str | None) -> list[list[float]] | None:
    try:
        return None if times is None else [[float(time) for time in times.split(",")]]
    except ValueError:
        raise InputError(f"--times takes epoch seconds with commas between, not {times!r}") from None


def _check_output_file(path: Path, inputs: list[Any]) -> None:
    """Raise unless `path` is writable and differs from every file that the `inputs` name, match or contain."""
    from fastsess.data.readers.sources.paths import find_source_paths
    from fastsess.data.readers.split_directory import is_split_directory
    from fastsess.data.writing import check_table_path

    check_table_path(path)
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: its directory is read-only")
    for source in filter(None, inputs if path.exists() else []):
        if not is_split_directory(Path(source).expanduser()) and any(
            entry.path.samefile(path) for entry in find_source_paths(str(source))
        ):
            raise InputError(f"--out would replace the input {path}")
