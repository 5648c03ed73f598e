"""Detects test sessions that a model trained on."""

import numpy as np

from fastsess.data.session_hashes import Hashes, find_trained_lengths, hash_sessions
from fastsess.data.sessions import Sessions
from fastsess.data.split_spec import parse_split_spec
from fastsess.data.splitting import join_prefixes
from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel


def count_trained_examples(hashes: Hashes | None, sessions: Sessions) -> int:
    """Count the examples of `sessions` that were trained on. `hashes` is None for a model of format version 1."""
    if hashes is None or not len(sessions):
        return 0
    sessions = join_prefixes(sessions) if sessions.labelled else sessions
    first_targets = sessions.lengths - sessions.example_counts
    return int(np.maximum(find_trained_lengths(hashes, sessions) - first_targets, 0).sum())


def find_default_split(model: FittedModel, sessions: Sessions) -> str | None:
    """Return the model's own split if `sessions` include its training data, as a cumulative export does."""
    split = model.provenance.split
    if split is None or sessions.test is not None:
        return None
    if parse_split_spec(split).seconds is not None and sessions.times is None:
        return None
    return split if count_trained_examples(model.session_hashes, sessions) else None


def check_no_overlap(hashes: Hashes | None, test: Sessions) -> None:
    if count := count_trained_examples(hashes, test):
        raise InputError(
            f"{count:,} of the {test.n_examples:,} test examples are from the model's training sessions, which "
            "inflates the metrics. Test on later sessions, or pass --allow-overlap (allow_overlap=True in Python)"
        )


def check_test_before_training(train: Sessions, test: Sessions, base_model: FittedModel | None) -> None:
    if base_model is not None:
        check_no_overlap(base_model.session_hashes, test)
    if train.split_spec is None:  # the two sides of a split are disjoint
        check_no_overlap(hash_sessions(train), test)
