"""The quantized search returns the result of `ops.topk`."""

import numba
import numpy as np
import pytest
import torch

from fastsess import ops
from fastsess.data.prefixes import Prefixes
from fastsess.inference import intrinsics, item_index, quantized_search
from fastsess.inference.host_query import select_rows, to_host_query
from fastsess.inference.item_index import ItemIndex
from fastsess.nn.next_item import Query
from fastsess.ops.runtime import native
from tests.helpers import get_dataset, get_fitted_model

ITEM_COUNT = 8192 + 37
SCORE_TOLERANCE = 0 if "avx2" in native.get_instruction_sets() else 2e-6  # other backends round differently
DISTRIBUTIONS = pytest.mark.parametrize("distribution", ["normal", "clustered", "duplicated", "heavy_tailed"])


def generate_inputs(distribution, width, row_count):
    generator = torch.Generator().manual_seed(width + row_count)
    vectors, x = (torch.randn(rows, width, generator=generator) for rows in (ITEM_COUNT, row_count))
    offset = torch.randn(ITEM_COUNT, generator=generator)
    if distribution == "clustered":  # differences within a cluster are smaller than the quantization error
        vectors, offset = vectors[torch.arange(ITEM_COUNT) % 50] + 1e-3 * vectors, torch.zeros(ITEM_COUNT)
    elif distribution == "duplicated":
        vectors, offset = vectors[torch.arange(ITEM_COUNT) % 500], torch.zeros(ITEM_COUNT)
    elif distribution == "heavy_tailed":
        vectors, x = vectors**5, x**3
        vectors[::7] = 0
    # The pairs remove or lower each row's best items, and raise its worst.
    ranking = (x @ vectors.T + offset).argsort(descending=True)
    items = torch.cat([ranking[:, :30], ranking[:, -3:]], 1)
    values = torch.tensor([-torch.inf, -50.0] * 15 + [90.0] * 3).repeat(row_count)
    return vectors, offset, Query(x, ops.Pairs(torch.arange(row_count + 1) * 33, items.flatten(), values), None)


def compute_bounds(bound_block, vectors, offset, x):
    """[rows, items]"""
    quantized = quantized_search.QuantizedVectors(vectors.numpy(), offset.numpy())
    queries = quantized_search._quantize_queries(x.numpy(), quantized.max_code_error)
    bounds = np.empty((len(x), len(quantized.tables[0]), intrinsics.BLOCK_SIZE), np.float32)
    for row, block in np.ndindex(bounds.shape[:2]):
        assert bound_block(quantized.tables, block, queries, row, bounds[row, block]) == bounds[row, block].max()
    return bounds.reshape(len(x), -1)[:, : len(vectors)]


@pytest.fixture(scope="module", params=["native", "portable"])
def bound_block(request):
    def call_intrinsic(tables, block, queries, row, bounds):
        return intrinsics.bound_block(tables, block, (0,), queries, (row,), (0, 0), bounds)[0]

    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "portable":
            monkeypatch.setattr(intrinsics, "_has_avx2", lambda _context: False)
        compute_bounds(function := numba.njit(call_intrinsic), torch.ones(1, 2), torch.ones(1), torch.ones(1, 2))
    return function


@DISTRIBUTIONS
@pytest.mark.parametrize("width", [1, 7, 100, 600])
def test_bound_is_close_above_score(distribution, width, bound_block):
    vectors, offset, (x, _, _) = generate_inputs(distribution, width, 2)
    x = torch.cat([x, vectors[1:3], -vectors[1:3]])  # parallel vectors have the largest integer sums
    slack = compute_bounds(bound_block, vectors, offset, x) - (x.double() @ vectors.double().T + offset).numpy()
    norm_products = (x.norm(dim=1)[:, None] * vectors.norm(dim=1)).numpy()
    rounding = np.spacing(offset.abs().numpy())
    assert (slack >= -rounding).all() and (slack <= 0.2 * norm_products + rounding).all()


@DISTRIBUTIONS
@pytest.mark.parametrize(
    ("width", "row_count", "k", "thread_count"), [(100, 1, 20, 1), (7, 70, 5, 2), (600, 2, 20, 3), (16, 3, 700, 1)]
)
def test_search_equals_full_topk(distribution, width, row_count, k, thread_count, monkeypatch):
    vectors, offset, query = generate_inputs(distribution, width, row_count)
    index, masks = ItemIndex(vectors, offset), [None, np.arange(ITEM_COUNT) % 3 > 0, np.arange(ITEM_COUNT) // 900 == 4]
    for mask in masks:
        masked_offset = offset if mask is None else offset.masked_fill(torch.from_numpy(~mask), -torch.inf)
        expected_scores, expected_items = ops.topk(query.x, vectors, k, item_offset=masked_offset, pairs=query.pairs)
        with monkeypatch.context() as patch:
            patch.setattr(quantized_search, "MIN_PRODUCTS_PER_THREAD", 1)
            patch.setattr(torch, "get_num_threads", lambda: thread_count)
            patch.delattr(ItemIndex, "_search_with_topk")
            items, scores = index.search(query, k, ITEM_COUNT, mask)
        tolerance = SCORE_TOLERANCE * np.abs(scores).max()
        np.testing.assert_allclose(scores, expected_scores, rtol=0, atol=tolerance)
        if tolerance:  # nearly equal scores may be reordered
            pair_items, pair_values = (values.view(row_count, -1) for values in query.pairs[1:])
            all_scores = (query.x @ vectors.T + masked_offset).scatter_add(1, pair_items, pair_values)
            np.testing.assert_allclose(scores, np.take_along_axis(all_scores.numpy(), items, 1), atol=tolerance)
        else:
            np.testing.assert_array_equal(items, expected_items)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_search_with_masks_equals_one_search_per_row(thread_count, monkeypatch):
    monkeypatch.setattr(quantized_search, "MIN_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    vectors, offset, query = generate_inputs("normal", 16, 71)
    index, query, items = ItemIndex(vectors, offset), to_host_query(query), np.arange(ITEM_COUNT)
    masks = [(ITEM_COUNT, None), (ITEM_COUNT, items % 999 == 0), (100, None), (5000, items[:5000] % 2 == 0)]
    row_masks = np.random.default_rng(0).integers(len(masks), size=71)
    seen = Prefixes(items, None, items[:71], 2 * items[:71], items[:71], 0)
    actual = index.quantized.search_with_masks(query, 20, masks, row_masks, seen)
    for row in items[:71, None]:
        expected = index.search(select_rows(query, row), 20, *masks[row_masks[row[0]]], seen.take(row))
        np.testing.assert_array_equal([array[row] for array in actual], expected)


def test_search_breaks_ties_by_index_and_omits_seen_items():
    index, query = ItemIndex(torch.ones(ITEM_COUNT, 4), torch.zeros(ITEM_COUNT)), Query(torch.ones(2, 4), None, None)
    seen = Prefixes(np.array([1, 1, 0, 4000]), None, np.array([0, 2]), np.array([2, 4]), np.array([-1, -1]), 0)
    assert index.search(query, 3, ITEM_COUNT, None, seen)[0].tolist() == [[0, 2, 3], [1, 2, 3]]
    assert index.search(query, 3, 3, None, seen)[0].tolist() == [[0, 2, -1], [1, 2, -1]]


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("operand", ["vectors", "offset", "query", "pairs"])
def test_nan_reaches_the_result(operand, thread_count, monkeypatch):
    monkeypatch.setattr(quantized_search, "MIN_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    vectors, offset, query = generate_inputs("normal", 8, 1)
    operands = {"vectors": vectors[5000], "offset": offset[5000:], "query": query.x[0], "pairs": query.pairs.values}
    operands[operand][0] = torch.nan
    assert np.isnan(ItemIndex(vectors, offset).search(query, 3, ITEM_COUNT, None)[1][0, 0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model would be on the GPU, which uses `ops.topk`")
def test_recommend_is_unchanged_by_quantized_search(monkeypatch):
    model, sessions = get_fitted_model(attributes=True), get_dataset()[1].to_lists()[:9]
    actual = model.recommend(sessions, 5, exclude_seen=True)
    assert "quantized" in vars(model.fitted_model.item_index)
    monkeypatch.setattr(item_index, "ROWS_PER_SCAN", 0)
    monkeypatch.delattr(quantized_search.QuantizedVectors, "search")
    expected = model.recommend(sessions, 5, exclude_seen=True)
    assert actual.items == expected.items
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=SCORE_TOLERANCE)
