"""numba compilation that also works where nothing is writable."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def compile_loop(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`numba.njit` without the GIL, cached on disk if the package or the user's cache directory is writable."""
    try:
        dispatcher: Any = numba.njit(function, cache=True, nogil=True, **options)
    except RuntimeError:  # "cannot cache function": numba found no writable directory
        return numba.njit(function, nogil=True, **options)
    if dispatcher is not function:  # it is the function under NUMBA_DISABLE_JIT
        # numba checks only the function's own file, but the code includes constants and callees from other files.
        # pip leaves the cache in place, so an upgrade would otherwise run stale code.
        dispatcher._cache._cache_file._source_stamp = _hash_package_source()
    return dispatcher


def compile_inner_loop(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`compile_loop` for a function that only compiled code calls, and that neither allocates nor returns an array.

    It omits the atomic reference counting of array arguments, which can take longer than a short function's body.
    """
    return compile_loop(function, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


@functools.cache
def _hash_package_source() -> bytes:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
