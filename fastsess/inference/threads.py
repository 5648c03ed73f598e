"""Runs small batches on the calling thread.

torch's `index_add_` and its BLAS open an OpenMP region however small their input is. Each region ends in a barrier,
which on a busy machine waits for a scheduler time slice, and one session's forward pass has about a dozen of them.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch


@functools.cache
def _find_function(name: str) -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


@contextlib.contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit OpenMP and MKL for the calling thread only. `torch.set_num_threads` would also affect other threads."""
    thread_count, set_openmp_threads = torch.get_num_threads(), _find_function("omp_set_num_threads")
    if thread_count == 1 or set_openmp_threads is None:
        yield
        return
    set_mkl_threads = _find_function("MKL_Set_Num_Threads_Local") or (lambda _count: 0)
    set_openmp_threads(1)
    mkl_thread_count = set_mkl_threads(1)
    try:
        yield
    finally:
        set_mkl_threads(mkl_thread_count)
        set_openmp_threads(thread_count)
