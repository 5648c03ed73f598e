"""The sessions of one run, divided into those that are fitted and those that validate."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.session_hashes import Hashes, find_trained_lengths, hash_sessions
from fastsess.data.sessions import Sessions
from fastsess.data.splitting import MAX_VALIDATION_EXAMPLES, keep_clicks, split_validation
from fastsess.inference.fitted_model import FittedModel
from fastsess.settings import Settings
from fastsess.training import ranker_fit
from fastsess.training.replay import prepend_replayed_sessions


@dataclass(frozen=True)
class TrainingSessions:
    """Sessions that the base model of a warm start trained on come first. They never validate or count twice."""

    sessions: Sessions  # all of them, with the validation sessions last
    fit_count: int  # of the sessions before the validation sessions
    recognized_count: int  # of the sessions that the base model trained on, in full or in part
    new_clicks: Sessions  # the same sessions and item indices, without the clicks that the base model has counted
    hashes: Hashes  # of all sessions that the new model will have trained on
    relearns: bool = False  # a warm start that trains on old and new sessions together, from partly reset embeddings

    @classmethod
    def from_sessions(cls, sessions: Sessions, base_model: FittedModel | None, settings: Settings) -> Self:
        max_examples = ranker_fit.MAX_EXAMPLES if settings.uses_ranker else MAX_VALIDATION_EXAMPLES

        def count_fit_sessions(candidates: Sessions) -> int:
            return len(split_validation(candidates, max_examples)[0]) if len(candidates) else 0

        hashes = hash_sessions(sessions)
        if base_model is None or base_model.session_hashes is None:
            return cls(sessions, count_fit_sessions(sessions), 0, sessions, hashes)
        lengths = find_trained_lengths(base_model.session_hashes, sessions)
        hashes = np.concatenate([base_model.session_hashes, hashes[lengths < sessions.lengths]])
        old_rows, new_rows = np.flatnonzero(lengths), np.flatnonzero(lengths == 0)
        new_fit_count = count_fit_sessions(sessions.take(new_rows, compact=False))
        sessions = sessions.take(np.concatenate([old_rows, new_rows]), compact=False)
        old_lengths, fit_count = lengths[old_rows], len(old_rows) + new_fit_count
        relearns = bool(settings.replay and settings.uses_ranker and len(new_rows))
        if relearns:
            max_count = settings.replay * len(new_rows) - len(old_rows)
            sessions = prepend_replayed_sessions(sessions, base_model.catalogue, max_count, len(old_rows))
            replayed_count = len(sessions) - len(lengths)
            old_lengths = np.concatenate([sessions.lengths[:replayed_count], old_lengths])
            # The old sessions suffice to train on, so a tenth of all examples may validate if they are new.
            boundary = np.searchsorted(
                lengths_to_offsets(sessions.example_counts),
                sessions.n_examples - min(max_examples, sessions.n_examples // 10),
            )
            fit_count = min(replayed_count + fit_count, max(int(boundary), len(old_lengths) + 1))
        is_new: NDArray[np.bool_] = np.ones(len(sessions.clicks), bool)
        is_new[concatenate_ranges(sessions.offsets[: len(old_lengths)], old_lengths)] = False
        is_new |= (base_model.catalogue.get_indices(sessions.item_ids) < 0)[sessions.clicks]  # previously filtered
        return cls(sessions, fit_count, len(old_rows), keep_clicks(sessions, is_new), hashes, relearns)
