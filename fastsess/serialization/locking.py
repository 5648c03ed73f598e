"""Exclusive write access to an output directory."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fastsess.errors import InputError
from fastsess.serialization import storage


@contextlib.contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Raise at once if it is unwritable, locked, or holds anything but a model or a run.

    Directories that this call created are removed on exit if they are still empty.
    """
    with contextlib.ExitStack() as stack:
        try:
            if not directory.is_dir():
                storage.check_replaceable(directory)
            created = [path for path in (directory, *directory.parents) if not path.exists()]
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_hold_lock(directory))
            for path in reversed(created):
                stack.callback(_remove_if_empty, path)
            for path in filter(Path.exists, (directory, directory / storage.CHECKPOINT)):
                storage.check_replaceable(path)
                tempfile.TemporaryFile(dir=path, prefix=storage.TEMPORARY_PREFIX).close()
        except OSError as error:
            raise InputError(f"cannot write to {directory}: {error.strerror}") from None
        yield


@contextlib.contextmanager
def _hold_lock(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run or save is writing to {directory}; wait for it to end, or choose another directory"
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # closing would not release a lock that a forked child inherited
                fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
