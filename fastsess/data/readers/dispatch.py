"""The public readers, which dispatch on the type of the source. DuckDB is imported only for tables."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastsess.data.attributes import Attributes
from fastsess.data.readers.attributes.values import read_attribute_values
from fastsess.data.readers.attributes.vectors import VectorTable, attach_vectors, is_numpy_file, read_vector_arrays
from fastsess.data.readers.lists import pack_lists
from fastsess.data.readers.options import AttributeOptions, LogOptions
from fastsess.data.readers.pickles import is_pickle
from fastsess.data.readers.sources.frames import is_frame
from fastsess.data.readers.split_directory import is_split_directory, read_pickle, read_split_directory
from fastsess.data.sessions import Sessions
from fastsess.data.splitting import collapse_repeats
from fastsess.data.summaries import ReadSummary
from fastsess.errors import InputError


def read_sessions(
    source: Any, *, times: Iterable[Any] | None = None, defaults: dict[str, Any] | None = None, **options: Any
) -> Sessions:
    """Read click sessions. One-click sessions are kept until `Sessions.split` or `Sessions.prepared`.

    Args:
        source: A log file, a glob pattern, a data frame, a split directory, or one list of item ids per session.
        times: For lists only: epoch seconds or datetimes, in the same shape as `source`.
        defaults: The `reading.options` of another log. Each applies only if `source` has the columns it refers to.
        options: Fields of `LogOptions`, such as `item="sku"` or `gap="30m"`; docs/data.md lists them.

    Returns:
        The sessions: sorted by end time for a log, and in the given order for lists.

    Raises:
        InputError: If `source` is missing, malformed or ambiguous, or an option does not apply to it.

    Example:
        >>> read_sessions([["b", "a"], ["c"]], times=[[20, 10], [30]]).to_lists()
        [['a', 'b'], ['c']]
    """
    path = _to_path(source)
    is_log = _is_log(source)
    is_split = path is not None and not is_log
    if times is not None and (is_log or is_split or isinstance(source, Sessions)):
        raise InputError("times= applies only to lists of ids; time= names a log's column")
    if is_log:
        from fastsess.data.readers.logs.reader import read_log

        return read_log(source, LogOptions.from_keywords(options), defaults or {})
    if options:
        source_name = "a standard split" if is_split else "lists of ids"
        LogOptions.from_keywords(options).reject_unsupported(["skip_bad_rows", "collapse_repeats"], source_name)
    if path is not None:
        sessions = read_split_directory(path) if path.is_dir() else read_pickle(path)
    else:
        sessions = source if isinstance(source, Sessions) else pack_lists(source, times)
    if not options.get("collapse_repeats", sessions is not source and (defaults or {}).get("collapse_repeats")):
        return sessions
    reading = sessions.reading or ReadSummary(len(sessions.clicks), len(sessions), len(sessions.item_ids))
    reading = replace(reading, options=(reading.options or {}) | {"collapse_repeats": True})
    return collapse_repeats(replace(sessions, reading=reading))


def iter_session_chunks(
    source: Any, max_groups: int, defaults: dict[str, Any] | None = None, **options: Any
) -> Iterator[tuple[Sessions, float]]:
    """Yield the sessions of `read_sessions` in chunks, each with the fraction read so far.

    A chunk of a log has up to `max_groups` session ids or users, and is sorted separately. Other sources are one chunk.
    """
    if _is_log(source):
        from fastsess.data.readers.logs.reader import iter_log_chunks

        yield from iter_log_chunks(source, LogOptions.from_keywords(options), defaults or {}, max_groups)
    else:
        yield read_sessions(source, defaults=defaults, **options), 1.0


def read_attributes(source: Any = None, **options: Any) -> Attributes:
    """Read item attributes: categories, numbers, text and pretrained vectors.

    Args:
        source: A file or data frame (one column per field, (item, parent, leaf) rows, or a click log), a mapping
            {item: {field: value or list}}, (item, parent, leaf) tuples, or an .npz file of ids and vectors. It may be
            omitted if `vectors` is given.
        options: Fields of `AttributeOptions`, such as `columns="brand,price"`; docs/data.md lists them.

    Raises:
        InputError: If `source` is missing, malformed or ambiguous, or holds no values.

    Example:
        >>> read_attributes({"boots": {"price": 89.5, "tags": ["new", "sale"]}}).leaves
        [('price', '70 to 100'), ('tags', 'new'), ('tags', 'sale')]
    """
    attribute_options = AttributeOptions.from_keywords(options)
    attributes: Attributes | None = None
    row_ids: list[object] | None = None  # in the source's order, for vectors that have no ids
    if is_numpy_file(source):
        attribute_options.reject_unsupported(["skip_bad_rows"], "a NumPy file")
        return attach_vectors(None, read_vector_arrays(source, None))
    if source is None and attribute_options.vectors is not None:
        attribute_options.reject_unsupported(["vectors"], "vectors without a table")
    elif isinstance(source, Attributes):
        attribute_options.reject_unsupported(["tree", "vectors"], "attributes that are already read")
        attributes = source
    elif _is_table(source):
        from fastsess.data.readers.attributes.tables import read_attribute_table

        attributes, row_ids = read_attribute_table(source, attribute_options)
    else:
        attribute_options.reject_unsupported(
            ["columns", "numeric", "categorical", "text", "text_model", "vectors", "decimal", "tree"],
            "a mapping or tuples",
        )
        attributes = read_attribute_values(source, attribute_options)
        row_ids = list(source) if isinstance(source, Mapping) else None
    if attribute_options.vectors is not None:
        attributes = attach_vectors(attributes, _read_vectors(attribute_options.vectors, row_ids))
    assert attributes is not None
    if attribute_options.tree is None:
        return attributes
    from fastsess.data.readers.attributes.category_trees import add_ancestors

    return add_ancestors(attributes, attribute_options)


def _read_vectors(source: Any, row_ids: list[object] | None) -> VectorTable:
    if is_numpy_file(source) or not _is_table(source):
        return read_vector_arrays(source, row_ids)
    from fastsess.data.readers.attributes.tables import read_vector_table

    return read_vector_table(source)


def _is_table(source: Any) -> bool:
    return _to_path(source) is not None or is_frame(source)


def _is_log(source: Any) -> bool:
    if (path := _to_path(source)) is None:
        return is_frame(source)
    return not (is_split_directory(path) or (path.is_file() and is_pickle(path)))


def _to_path(source: Any) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
