"""Receivers of each epoch's row of the training history: a user's function, and TensorBoard."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastsess.errors import InputError

EpochCallback = Callable[[dict[str, Any]], object]


def check_tensorboard_directory(log_directory: Path, output_directory: Path | None) -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise InputError('TensorBoard event files need tensorboardX: pip install "fastsess[tensorboard]"')
    if output_directory is not None and log_directory.resolve().is_relative_to(output_directory.resolve()):
        raise InputError(
            f"the TensorBoard directory {log_directory} is inside {output_directory}, which may hold only the model "
            "and its run; choose a directory outside it"
        )


@contextlib.contextmanager
def open_callbacks(
    on_epoch: EpochCallback | None, log_directory: Path | None, output_directory: Path | None
) -> Iterator[list[EpochCallback]]:
    """Validate both receivers, and yield those that are given."""
    if on_epoch is not None and not callable(on_epoch):
        raise InputError(f"on_epoch must be a function of one epoch's metrics, not {on_epoch!r}")
    callbacks = [] if on_epoch is None else [on_epoch]
    if log_directory is None:
        yield callbacks
        return
    check_tensorboard_directory(log_directory, output_directory)
    from tensorboardX import SummaryWriter

    # An absolute path, since tensorboardX uploads to a path that starts with "s3:" or "gs:".
    with SummaryWriter(str(log_directory.absolute()), flush_secs=1) as writer:

        def write_scalars(row: dict[str, Any]) -> None:
            for name, value in row.items():
                if name not in ("stage", "steps"):
                    tag = f"validation/{name.replace('@', '_at_')}" if "@" in name else f"training/{name}"
                    writer.add_scalar(tag, value, row["steps"])

        yield [write_scalars, *callbacks]
