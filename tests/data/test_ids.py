"""Indexing of item ids."""

import numpy as np
import pytest

from fastsess.data.ids import MIN_VECTORIZED_IDS, factorize_ids


@pytest.mark.parametrize("last_id", [0, 499, -1, 10**12, 2**63, "x"])
def test_many_integer_ids_are_indexed_by_first_appearance(last_id):
    values = [*np.random.default_rng(0).integers(300, size=MIN_VECTORIZED_IDS).tolist(), last_id]
    positions, ids = factorize_ids(values)
    assert [(type(item), item) for item in ids] == [(type(item), item) for item in dict.fromkeys(values)]
    assert positions.dtype == np.int64 and ids[positions].tolist() == values
