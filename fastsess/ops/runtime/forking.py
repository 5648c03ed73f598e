"""Keeps a forked child from hanging in OpenMP.

GNU OpenMP keeps a pool of worker threads for each thread that has run a parallel region. A child inherits the pool's
state without its threads, and waits for them forever in its first parallel region.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import torch

_OMP_PAUSE_SOFT = 1
_fork_state = threading.local()


@functools.cache
def _find_pause_function() -> Callable[[int], int] | None:
    """`omp_pause_resource_all` of the runtime that torch uses, if that implements OpenMP 5."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def _release_thread_pool() -> None:
    """Parent and child each start a new pool when they next need one."""
    pause = _find_pause_function()
    _fork_state.is_pool_released = pause is not None and pause(_OMP_PAUSE_SOFT) == 0


def _limit_child_threads() -> None:
    if not _fork_state.is_pool_released:
        torch.set_num_threads(1)  # a single thread never waits for the pool


def register_fork_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_release_thread_pool, after_in_child=_limit_child_threads)
