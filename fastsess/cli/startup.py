"""Reduces the fixed costs of a process that runs one command. The library never overrides the collector's state."""

import contextlib
import gc
import importlib
import os
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

OPENMP_SPIN_COUNT = 1000


def limit_openmp_spinning() -> None:
    """Shorten libgomp's busy wait, unless the user has configured it. libgomp reads this when torch is imported.

    By default a waiting thread spins for milliseconds. If another process occupies a core, it then delays the thread
    that it waits for, at each of a step's many barriers.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))


def import_without_gc(module_name: str) -> None:
    """Import a module with the garbage collector disabled, and exclude all objects so far from later collections.

    torch and numba create several hundred thousand permanent objects, which every full collection would traverse,
    including those at interpreter exit.
    """
    if module_name in sys.modules or not gc.isenabled():
        importlib.import_module(module_name)
        return
    gc.disable()
    try:
        importlib.import_module(module_name)
        gc.freeze()
    finally:
        gc.enable()


def start_cuda_initialization(device: "torch.device") -> threading.Thread | None:
    """Create the CUDA context of `device` in a thread. The driver call releases the GIL, so it overlaps reading."""
    import torch

    if device.type != "cuda":
        return None

    def initialize() -> None:
        with contextlib.suppress(RuntimeError, AssertionError):  # the main thread's first use raises it again
            torch.zeros(1, device=device)

    thread = threading.Thread(target=initialize, name="cuda-initialization")
    thread.start()
    return thread
