"""The data arguments that `compare` and `study` share."""

import os
from typing import Any

from fastsess.data import read_sessions
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError
from fastsess.evaluation.overlap import check_test_before_training


def describe_source(source: Any, sessions: Sessions) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"{len(sessions)} sessions"


def prepare_split(sessions: Sessions, test_source: Any) -> tuple[Sessions, Sessions]:
    """Return (train, test). Without `test_source`, `sessions` are split as by `Sessions.split()`."""
    train, test = sessions.split() if test_source is None else (sessions.prepared(), read_sessions(test_source))
    test = test if test.test is None else test.test
    if not test.n_examples:
        raise InputError("no test session has two clicks, so there is nothing to predict")
    check_test_before_training(train, test, None)
    return train, test
