"""Benchmark jobs that compile in parallel processes and then use the GPU one at a time."""

import contextlib
import multiprocessing
import sys
import threading
import time
import traceback

_MEASUREMENT_TIMEOUT = 25  # seconds for all jobs together


class DeviceScheduler:
    """Gives each job one period in which no other job uses the device."""

    def __init__(self, context, job_count, compile_timeout):
        self.lock, self.compiled, self.measured = context.Lock(), context.Barrier(job_count), context.Barrier(job_count)
        self.compile_deadline, self.was_acquired = time.monotonic() + compile_timeout, False

    @contextlib.contextmanager
    def acquire(self):
        self.was_acquired = True
        self._wait_for(self.compiled, self.compile_deadline)
        try:
            with self.lock:
                yield
        finally:
            self._wait_for(self.measured, self.compile_deadline + _MEASUREMENT_TIMEOUT)

    @staticmethod
    def _wait_for(barrier, deadline):
        """A job that is slow or has crashed delays the others until `deadline` at most."""
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(max(0, deadline - time.monotonic()))


def _run_job(job, scheduler, arguments):
    try:
        passed = job(scheduler, *arguments)
    except Exception:
        print(f"{arguments} raised:\n{traceback.format_exc(limit=-4)}", flush=True)
        passed = False
    if not scheduler.was_acquired:
        with scheduler.acquire():
            pass
    sys.exit(0 if passed else 1)


def run_jobs(job, argument_tuples, compile_timeout):
    """Runs `job(scheduler, *arguments)` in a process for each tuple. Returns whether every job returned true."""
    context = multiprocessing.get_context("spawn")
    scheduler = DeviceScheduler(context, len(argument_tuples), compile_timeout)
    processes = [
        context.Process(target=_run_job, args=(job, scheduler, arguments), daemon=True) for arguments in argument_tuples
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return not any(process.exitcode for process in processes)
