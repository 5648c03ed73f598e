"""External item and session ids. They are compared as text and returned with their original type."""

import contextlib
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from fastsess.errors import InputError

Id = int | str
Ids = NDArray[np.object_]
Indices = NDArray[np.int64]
MIN_VECTORIZED_IDS = 1000  # a dict indexes fewer ids as fast as NumPy


def to_python_id(value: object) -> Id:
    """Convert a NumPy scalar or an integral float to a Python int or str."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float | np.floating):
        # pandas turns an integer column with a null into floats, which are exact only up to their precision.
        if value.is_integer() and abs(value) <= 2 ** (np.finfo(type(value)).nmant + 1):
            return int(value)
        raise InputError(f"an id must be a str or an exactly represented integer, not {value}")
    raise InputError(f"an id must be a str or an integer, not {type(value).__name__}")


def format_id(value: object) -> str:
    """Return the text by which ids are compared: 7 and 7.0 give "7", and "007" stays "007".

    Args:
        value: A str, an integer, or a float that represents an integer exactly.

    Raises:
        InputError: If `value` has another type or is an inexact float.

    Example:
        >>> format_id(7.0), format_id("007")
        ('7', '007')
    """
    return str(value if type(value) in (str, int) else to_python_id(value))


def to_id_array(ids: Sequence[Id]) -> Ids:
    return np.fromiter(ids, dtype=object, count=len(ids))


def factorize_ids(values: Sequence[object]) -> tuple[Indices, Ids]:
    """Return (indices, distinct ids), in order of first appearance. Of 7 and "7", the first is kept."""
    types = set(map(type, values))
    if types == {int} and len(values) >= MIN_VECTORIZED_IDS:
        with contextlib.suppress(OverflowError):
            codes = np.fromiter(values, np.int64, len(values))
            if codes.min() >= 0 and codes.max() < len(codes):  # bounds the lookup table of `factorize_codes`
                indices, distinct_codes = factorize_codes(codes, int(codes.max()) + 1)
                return indices, distinct_codes.astype(object)
    ids: Sequence[Id] = values if types <= {int, str} else list(map(to_python_id, values))  # type: ignore[assignment]
    index_by_id = dict.fromkeys(ids, 0)
    index_by_text: dict[str, int] = {}
    distinct_ids: list[Id] = []
    for value in index_by_id:
        index = index_by_id[value] = index_by_text.setdefault(str(value), len(distinct_ids))
        if index == len(distinct_ids):
            distinct_ids.append(value)
    return np.fromiter(map(index_by_id.__getitem__, ids), np.int64, len(ids)), to_id_array(distinct_ids)


def factorize_codes(codes: NDArray[np.integer], code_count: int) -> tuple[Indices, Indices]:
    """Return (new codes, old code of each new code), in order of first appearance. Unused codes are dropped."""
    first_indices = np.full(code_count, len(codes))
    np.minimum.at(first_indices, codes, np.arange(len(codes)))
    old_codes = np.argsort(first_indices)[: np.count_nonzero(first_indices < len(codes))]
    new_codes = np.empty(code_count, np.int64)
    new_codes[old_codes] = np.arange(len(old_codes))
    return new_codes[codes], old_codes
