"""Child processes, and their wall time, CPU time and peak memory."""

import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

SINGLE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_process(command, **options):
    """Run `command` with `subprocess.Popen(**options)`, and return its standard output and its `ResourceUsage`.

    On Linux a child's peak resident memory starts at its parent's, so the caller must stay smaller than the child.
    """
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, ResourceUsage(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, peak_bytes)
