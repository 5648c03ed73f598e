"""The search with bounds on target attention returns the result of `ops.topk`."""

import numpy as np
import pytest
import torch

from fastsess import ops
from fastsess.data.prefixes import Prefixes
from fastsess.inference import item_index
from fastsess.inference.attention_bounds import find_candidates
from fastsess.inference.host_query import select_rows
from fastsess.inference.item_index import ItemIndex
from tests.product.test_quantized_search import DISTRIBUTIONS, ITEM_COUNT, SCORE_TOLERANCE, generate_inputs

ROW_COUNT, WIDTH, K = 40, 16, 3


def generate_search(distribution, value_scale):
    """Return an index and a query whose sessions have 1 to 12 nodes."""
    vectors, offset, query = generate_inputs(distribution, WIDTH, ROW_COUNT)
    offsets = torch.cat([torch.tensor([0]), (torch.arange(ROW_COUNT) % 12 + 1).cumsum(0)])
    keys, values = torch.randn(2, offsets[-1], WIDTH, generator=torch.Generator().manual_seed(0))
    attention = ops.TargetAttention(keys, value_scale * values, offsets, torch.arange(len(keys)) % 3 + 1.0)
    return ItemIndex(vectors, offset), query._replace(attention=attention)


@DISTRIBUTIONS
@pytest.mark.parametrize("value_scale", [0.1, 3])  # tight bounds, and bounds that leave most rows unproven
def test_search_with_attention_equals_full_topk(distribution, value_scale, monkeypatch):
    index, query = generate_search(distribution, value_scale)
    item_count, mask = ITEM_COUNT - 100, np.arange(ITEM_COUNT - 100) % 3 > 0
    clicks, starts = index.search(query, 2, item_count, mask)[0].flatten(), 2 * np.arange(ROW_COUNT)
    seen = Prefixes(clicks, None, starts, starts + 2, np.full(ROW_COUNT, -1), 0)
    searches = [(query, K, ITEM_COUNT, None), (query, K, item_count, mask, seen)]
    searches.append((select_rows(query, np.array([11])), K, ITEM_COUNT, None))
    expected = [index.search(*arguments) for arguments in searches]
    assert "quantized" not in vars(index)
    monkeypatch.setattr(item_index, "MIN_ATTENTION_ITEMS", 0)
    for arguments, (expected_items, expected_scores) in zip(searches, expected, strict=True):
        items, scores = index.search(*arguments)
        np.testing.assert_allclose(scores, expected_scores, rtol=0, atol=SCORE_TOLERANCE * np.abs(scores).max())
        if not SCORE_TOLERANCE:
            np.testing.assert_array_equal(items, expected_items)
    assert "quantized" in vars(index)


def test_find_candidates_cutoff_separates_top_k_from_other_items():
    index, query = generate_search("normal", 0.1)
    is_candidate, cutoffs = find_candidates(index.quantized, query, K, ITEM_COUNT, None, None)
    assert is_candidate.mean() < 0.2
    assert (index.search(query, K, ITEM_COUNT, is_candidate)[1][:, -1] > cutoffs).all()
    assert (index.search(query, 1, ITEM_COUNT, ~is_candidate)[1][:, 0] < cutoffs).all()


@pytest.mark.parametrize("operand", ["keys", "values"])
def test_search_with_attention_propagates_nan(operand, monkeypatch):
    monkeypatch.setattr(item_index, "MIN_ATTENTION_ITEMS", 0)
    index, query = generate_search("normal", 0.1)
    getattr(query.attention, operand)[2, 0] = torch.nan  # a node of row 1
    assert np.isnan(index.search(query, K, ITEM_COUNT, None)[1][:, 0]).nonzero()[0].tolist() == [1]
