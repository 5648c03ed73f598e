"""Validation of the integer arguments of the public API."""

import contextlib
import math
import operator
from collections.abc import Iterable
from typing import Any

from fastsess.errors import InputError


def validate_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Accept Python, NumPy and PyTorch integers, but no booleans."""
    if type(value) is int and low <= value <= high:
        return value
    with contextlib.suppress(TypeError):
        plain_value = _to_python(value)
        if not isinstance(plain_value, bool) and low <= (integer := operator.index(plain_value)) <= high:
            return integer
    raise InputError(f"{name} must be an integer of at least {low}, not {value!r}")


def validate_cutoffs(k: Any) -> list[int]:
    """Return the distinct cutoffs of `k`, which is one integer or several."""
    k = _to_python(k)
    cutoffs = list(k) if isinstance(k, Iterable) and not isinstance(k, str | bytes) else [k]
    return list(dict.fromkeys(validate_integer("k", cutoff, 1) for cutoff in cutoffs or [k]))


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
