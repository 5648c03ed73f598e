"""Temporary files that do not outlive the process, since they hold copies of users' data."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

MAX_UNLINKED_FILES = 128  # each holds a file descriptor
_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@dataclass
class Scratch:
    directory: Path
    exit_stack: ExitStack
    file_count: int = 0

    def create_file(self) -> Path:
        """The path of an empty file. On Linux it is unlinked, so even SIGKILL leaves nothing behind."""
        self.file_count += 1
        if self.file_count <= MAX_UNLINKED_FILES and _DESCRIPTOR_DIRECTORY.is_dir():
            file = self.exit_stack.enter_context(tempfile.TemporaryFile(dir=self.directory))  # noqa: SIM115
            return _DESCRIPTOR_DIRECTORY / str(file.fileno())
        path = self.directory / f"copy-{self.file_count}"
        path.touch()
        return path


@contextmanager
def open_scratch(parent: Path | None = None, prefix: str = "fastsess-") -> Iterator[Scratch]:
    """A temporary directory. It is also removed when a signal with the default action terminates the process."""
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=parent)))
        if threading.current_thread() is threading.main_thread():
            for signal_number in _TERMINATION_SIGNALS:
                handler = signal.getsignal(signal_number)
                if handler == signal.SIG_DFL or isinstance(handler, _CleanupHandler):
                    outer_directories = handler.directories if isinstance(handler, _CleanupHandler) else ()
                    signal.signal(signal_number, _CleanupHandler((*outer_directories, directory)))
                    exit_stack.callback(signal.signal, signal_number, handler)
        yield Scratch(directory, exit_stack)


@dataclass(frozen=True)
class _CleanupHandler:
    directories: tuple[Path, ...]

    def __call__(self, signal_number: int, _frame: object) -> None:
        for directory in self.directories:
            shutil.rmtree(directory, ignore_errors=True)
        signal.signal(signal_number, signal.SIG_DFL)
        os.kill(os.getpid(), signal_number)
