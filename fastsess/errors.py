"""The package's exception types. The command line prints each as one message."""

from pathlib import Path


class FastsessError(Exception):
    """A failure whose message names the cause."""


class InputError(FastsessError, ValueError):
    """Data, a setting or a saved model cannot be used as given."""


class CorruptDataError(InputError):
    """A saved model or a checkpoint differs from what was written."""

    def __init__(self, directory: Path, cause: str) -> None:
        super().__init__(directory, cause)

    def __str__(self) -> str:
        directory, cause = self.args
        if directory.name == "checkpoint":
            return f"the checkpoint {directory} cannot be resumed: {cause}. Delete it to train from the start"
        return f"{directory} is damaged: {cause}"


class BackendError(FastsessError, RuntimeError):
    """A forced backend cannot run the call."""


class DivergenceError(FastsessError, FloatingPointError):
    """A loss or a score is NaN."""
