"""A process that executes runs for the scheduler.

It is started as `python -m`, not by `multiprocessing`, which would import the caller's script again.
"""

import contextlib
import os
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection, Pipe

import torch

from fastsess.errors import FastsessError
from fastsess.experiments.runs import Experiment, RunResult, RunSpec
from fastsess.ops.runtime import backends


class Worker:
    """The scheduler's handle of one process, which executes one run at a time."""

    def __init__(self, device: torch.device, thread_count: int) -> None:
        self.device, self.has_experiment = device, False
        self.connection, child_connection = Pipe()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "FASTSESS_BACKEND": backends.get_requested_backend().rstrip(backends.FALLBACK_SUFFIX),
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(thread_count)),
        }
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[child_connection.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C reaches only the scheduler, which then stops its workers
            )

    def submit(self, experiment: Experiment, spec: RunSpec, process_count: int) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a process that has exited
            if not self.has_experiment:
                self.connection.send(experiment)
            self.connection.send((spec, self.device, process_count))
        self.has_experiment = True

    def receive(self) -> RunResult | Exception:
        try:
            return self.connection.recv()
        except (EOFError, OSError) as _error:
            status = self.process.wait()
            return FastsessError(f"its process exited with status {status}; if memory ran out, lower --jobs")

    def stop(self) -> None:
        """Checkpoints and results are written atomically, so the process can be killed at any point."""
        self.process.kill()
        self.process.communicate()
        self.connection.close()


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the scheduler's end of the pipe closes
    os._exit(1)


def _serve_requests(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        experiment = connection.recv()
        while True:
            spec, device, process_count = connection.recv()
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                connection.send(experiment.execute(spec, device, False, process_count))
            except FastsessError as error:
                connection.send(error)
            except Exception as error:  # another library's exception may not survive pickling
                traceback.print_exc()
                connection.send(FastsessError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
