"""Splits scores into additive terms."""

import numpy as np
import torch

from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.inference.calibration import find_entries, gather_entries, to_host
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.host_query import Floats, to_tensor_query
from fastsess.inference.ranking import iter_queries
from fastsess.inference.recommendations import SCORE_TERMS
from fastsess.ops.runtime import backends


def explain_scores(model: FittedModel, prefixes: Prefixes, items: Indices, scores: Floats) -> Floats:
    """Return [prefixes, k, SCORE_TERMS] for the result of `find_top_items`. A fallback score is all popularity.

    The network term is the remainder of the score, so it includes target attention where a model has that.
    """
    terms = np.zeros((*items.shape, len(SCORE_TERMS)), np.float32)
    network, repeat, cooccurrence, popularity = np.moveaxis(terms, 2, 0)
    scores = np.where(items >= 0, scores, np.float32(0))
    if model.session_index is not None:  # only its fallback scores are not positive
        cooccurrence[:], popularity[:] = scores.clip(min=0), scores.clip(max=0)
        return terms
    popularity[:] = scores
    item_offset = model.item_offset.cpu().numpy()
    with backends.allow_backend_fallback(), torch.inference_mode():
        for rows, any_query, features in iter_queries(model, prefixes):
            query = to_tensor_query(any_query)
            popularity[rows] = item_offset[items[rows]]
            if query.pairs is None:
                continue
            offsets, pair_items = query.pairs.offsets.cpu().numpy(), query.pairs.items.cpu().numpy()
            entries, values = find_entries(offsets, pair_items, items[rows]), to_host(query.pairs.values)
            if features is not None:
                count_values = features.compute_count_values(values, model.calibrator.weights)
                cooccurrence[rows] = gather_entries(count_values, entries)
            repeat[rows] = gather_entries(values, entries) - cooccurrence[rows]
    network[:] = scores - repeat - cooccurrence - popularity
    return terms
