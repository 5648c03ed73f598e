"""Pretrained item vectors from NumPy files, arrays and mappings. `vector_columns` reads them from tables."""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastsess.data.attributes import Attributes
from fastsess.data.content import SUPPLIED_VECTORS, find_present_rows, normalize_vectors, scatter_content
from fastsess.data.ids import Ids, factorize_ids
from fastsess.errors import InputError

MAX_DIMENSIONS = 4096
_SAVE_HINT = "save the ids and the vectors with numpy.savez(path, ids=numpy.array(ids, dtype=str), vectors=vectors)"


class VectorTable(NamedTuple):
    item_ids: Ids  # distinct as text
    vectors: NDArray[np.float16]  # [items, dimensions] unit or zero rows


def is_numpy_file(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike) or not (path := Path(source).expanduser()).is_file():
        return False
    with path.open("rb") as file:
        head = file.read(6)
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return {Path(name).suffix for name in archive.namelist()} == {".npy"}
    return head == np.lib.format.MAGIC_PREFIX


def read_vector_arrays(source: Any, row_ids: Sequence[object] | None) -> VectorTable:
    """Read a NumPy file, a mapping, an (ids, matrix) pair, or a matrix whose rows belong to `row_ids`."""
    name = "vectors="
    ids: Any = None
    rows: Any
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        ids, rows = _load_numpy_file(Path(source).expanduser())
    elif isinstance(source, Mapping):
        ids, rows = list(source), list(source.values())
    elif hasattr(source, "iloc") and (source.index.name is not None or source.index.dtype.kind != "i"):
        ids, rows = source.index, source.to_numpy()  # a pandas Series; an unnamed integer index only numbers its rows
    elif isinstance(source, tuple) and len(source) == 2:
        ids, rows = source
    else:
        rows = source
    if not hasattr(rows, "__len__") or getattr(rows, "ndim", 1) == 0:
        raise InputError(f"cannot read item vectors from {type(rows).__name__}")
    if ids is None:
        if row_ids is None:
            raise InputError(f"{name} has no item ids, and there is no table with one row per item; {_SAVE_HINT}")
        if len(rows) != len(row_ids):
            raise InputError(
                f"{name} has {len(rows):,} rows and no item ids, but the attributes have {len(row_ids):,} rows; "
                f"give one vector per row, or {_SAVE_HINT}"
            )
        ids = row_ids
    return build_vector_table(ids.tolist() if hasattr(ids, "tolist") else list(ids), rows, name)


def build_vector_table(ids: Sequence[object], rows: Any, name: str) -> VectorTable:
    """Validate and normalize one row of numbers per id. `name` identifies the source in error messages."""
    if len(ids) != len(rows) or not len(ids):
        raise InputError(f"{name} has {len(ids):,} item ids and {len(rows):,} vectors; expected one vector per item")
    if getattr(rows, "ndim", 1) == 1:
        shapes = [np.shape(row) for row in rows]
        expected_shape = Counter(shapes).most_common(1)[0][0]
        for item, shape in zip(ids, shapes, strict=True):
            if shape != expected_shape:
                raise InputError(f"in {name}, item {item!r} has a vector of shape {shape}; expected {expected_shape}")
        rows = list(rows)
    matrix = np.asarray(rows.detach().cpu().float() if hasattr(rows, "detach") else rows)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not 2 <= matrix.shape[1] <= MAX_DIMENSIONS:
        raise InputError(
            f"{name} must hold numbers of shape [items, 2 to {MAX_DIMENSIONS} dimensions], "
            f"but has {matrix.dtype} of shape {list(matrix.shape)}"
        )
    if len(invalid_rows := np.flatnonzero(~np.isfinite(matrix).all(axis=1))):
        raise InputError(
            f"in {name}, the vector of item {ids[invalid_rows[0]]!r} has a missing, infinite or non-numeric element "
            f"({len(invalid_rows):,} of {len(ids):,} vectors do); omit an item that has no vector, or give it zeros"
        )
    vectors, (indices, item_ids) = normalize_vectors(matrix), factorize_ids(ids)
    if not vectors.any():
        raise InputError(f"every vector in {name} is zero")
    if len(item_ids) == len(ids):
        return VectorTable(item_ids, vectors)
    first_vectors = vectors[np.unique(indices, return_index=True)[1]]
    if len(conflicts := np.flatnonzero((first_vectors[indices] != vectors).any(axis=1))):
        raise InputError(f"{name} has more than one vector for item {ids[conflicts[0]]!r}")
    return VectorTable(item_ids, first_vectors)


def attach_vectors(attributes: Attributes | None, table: VectorTable) -> Attributes:
    """Add the vectors to `attributes`, in place of any supplied earlier. An item may have only a vector."""
    if attributes is None:
        attributes = Attributes(table.item_ids, [], [], np.zeros((0, 3), np.int64))
    indices, item_ids = factorize_ids([*attributes.item_ids, *table.item_ids])
    old_indices, new_indices = np.split(indices, [len(attributes.item_ids)])
    if new_indices.min() >= len(old_indices):
        raise InputError(
            f"no vector matches an item of the attributes: the vectors have ids such as {table.item_ids[:3].tolist()}, "
            f"and the attributes have {attributes.item_ids[:3].tolist()}"
        )
    other_content = {key: array for key, array in attributes.content.items() if key != SUPPLIED_VECTORS}
    sources = [(other_content, old_indices), ({SUPPLIED_VECTORS: table.vectors}, new_indices)]
    vector_count = np.count_nonzero(find_present_rows(SUPPLIED_VECTORS, table.vectors))
    summary = f"{table.vectors.shape[1]} dimensions, for {vector_count:,} of {len(item_ids):,} items"
    return replace(
        attributes,
        item_ids=item_ids,
        content=scatter_content(sources, len(item_ids)),
        detected_schema=attributes.detected_schema | {"vectors": summary},
        unfiltered=attributes.unfiltered and replace(attributes.unfiltered, item_ids=item_ids),
    )


def _load_numpy_file(path: Path) -> tuple[NDArray[Any] | None, NDArray[Any]]:
    """Return (ids, matrix). The arrays of an .npz file are identified by their rank, so their names do not matter."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return None, loaded
        with loaded:
            arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds pickled objects, which are unsafe to load; {_SAVE_HINT}") from None
        raise InputError(f"cannot read {path}: {error}") from None
    ids, matrices = ([array for array in arrays.values() if array.ndim == rank] for rank in (1, 2))
    if len(matrices) != 1 or len(ids) > 1:
        shapes = {name: list(array.shape) for name, array in list(arrays.items())[:5]}
        raise InputError(f"{path} must hold one matrix and one array of item ids, but has {shapes}; {_SAVE_HINT}")
    if ids and ids[0].dtype.kind == "S":
        ids = [np.strings.decode(ids[0], errors="backslashreplace")]
    return (ids[0] if ids else None), matrices[0]
