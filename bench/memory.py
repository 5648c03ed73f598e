"""Peak memory of a call."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

_PROCESS = Path("/proc/self")


def _read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", (_PROCESS / "status").read_text())[1])


def _reset_peak():
    (_PROCESS / "clear_refs").write_text("5")


def _allocate_free_pages():
    """malloc keeps freed pages resident, and their reuse would not show. Blocks this small are allocated from them."""
    return [np.empty(120_000, np.uint8) for _ in range(4000)]


def is_measurable(device):
    """On the CPU this requires Linux, which can reset a process's peak."""
    if device == "cuda":
        return True
    try:
        _reset_peak()
    except OSError:
        return False
    return True


def measure_peak_bytes(call, device):
    """Bytes that `call()` adds at its peak: results, temporaries and workspace.

    Workspaces are thread-local, so on the CPU the call runs on a new thread, where it must force its own backend.
    """
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def measure_call():
        _ballast = _allocate_free_pages()
        _reset_peak()
        before = _read_status_bytes("VmRSS")
        _result = call()  # the peak is recorded lazily, so read it while the results live
        return _read_status_bytes("VmHWM") - before

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure_call).result()
