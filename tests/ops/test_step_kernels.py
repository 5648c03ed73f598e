"""The C++ kernels of the training step, at sizes that span several tiles and threads, and on invalid input."""

import pytest
import torch
from torch.nn import functional

from fastsess import ops
from fastsess.models import Batch
from fastsess.nn.dropout import Dropout
from fastsess.ops import repeat_rows, table_rows
from fastsess.ops.feature_head import feature_head
from fastsess.ops.gather_dropout import gather_dropout
from fastsess.ops.position_pool import position_pool
from fastsess.ops.sampled_softmax import UNSAMPLED_LOG_WEIGHT, sampled_cross_entropy
from tests.ops import inputs, tolerance
from tests.ops.backends import require_backend
from tests.ops.test_threads import set_thread_count

pytestmark = require_backend(lambda backend: backend.name.startswith("cpp"))


def make_batch(session_count, item_count=9):
    lengths = torch.randint(1, 12, (session_count,)).tolist()
    return Batch.from_lists([torch.randint(item_count, (length,)).tolist() for length in lengths])


def assert_matches_on_any_thread_count(function, reference, **arguments):
    expected = tolerance.compute_reference_results(reference, arguments, "cpu")
    for thread_count in (1, 3):
        with set_thread_count(thread_count):
            results, repeated = (tolerance.compute_value_and_gradients(function, arguments) for _ in range(2))
        tolerance.assert_all_within_tolerance(results, *expected, torch.float32)
        tolerance.assert_identical(repeated, results)


@pytest.mark.parametrize(("row_count", "width"), [(1, 1), (700, 64), (900, 101)])
def test_gather_dropout_matches_reference(backend, row_count, width):
    rows, levels = torch.randint(50, (row_count,)), torch.randint(-9, 9, (row_count, width), dtype=torch.int16)
    assert_matches_on_any_thread_count(
        lambda x: gather_dropout(x, rows, levels, -3, 1.5),
        lambda x: 1.5 * x[rows] * (levels >= -3),
        x=inputs.make_floats(60, width),
    )


@pytest.mark.parametrize(("session_count", "width", "position_count"), [(1, 3, 40), (200, 101, 5), (200, 64, 1)])
def test_position_pool_matches_reference(backend, session_count, width, position_count):
    batch = make_batch(session_count)
    layout = batch.click_node, batch.click_age, batch.click_session, batch.click_offsets

    def reference(states, positions):
        terms = states[batch.click_node] * positions[batch.click_age.clamp_max(position_count - 1)]
        return torch.stack([part.sum(0) for part in terms.split(batch.lengths.tolist())])

    assert_matches_on_any_thread_count(
        lambda states, positions: position_pool(states, positions, *layout),
        reference,
        states=inputs.make_floats(len(batch.node_item), width),
        positions=inputs.make_floats(position_count, width),
    )


@pytest.mark.parametrize(
    ("row_count", "candidate_count", "width", "sampled_fraction"),
    [(1, 9, 1, 1), (5, 40, 7, 0), (301, 192, 64, 1), (301, 1100, 100, 0.4)],
)
def test_sampled_cross_entropy_skips_unsampled_candidates(backend, row_count, candidate_count, width, sampled_fraction):
    batch, targets = make_batch(row_count, candidate_count), torch.randint(candidate_count, (row_count,))
    targets[::3] = batch.at_last_click(batch.node_item)[::3]
    is_sampled = torch.rand(candidate_count) < sampled_fraction
    log_weights = (3 * torch.rand(candidate_count)).where(is_sampled, UNSAMPLED_LOG_WEIGHT)

    def compute(x, candidates, pair_values):
        pairs = ops.Pairs(batch.node_offsets, batch.node_item, pair_values)
        return sampled_cross_entropy(x, candidates, targets, log_weights, pairs, None, row_count)

    def reference(x, candidates, pair_values):
        addends = log_weights.to(x).where(is_sampled, -torch.inf).repeat(row_count, 1).scatter(1, targets[:, None], 0)
        addends = addends.index_put((batch.node_session, batch.node_item), pair_values)
        return functional.cross_entropy(x @ candidates.T + addends, targets)

    assert_matches_on_any_thread_count(
        compute,
        reference,
        x=inputs.make_floats(row_count, width, scale=0.3),
        candidates=inputs.make_floats(candidate_count, width),
        pair_values=inputs.make_floats(len(batch.node_item)),
    )


def test_row_update_is_independent_of_the_thread_count(backend):
    rows, upstream = torch.randint(900, (3000,)).sort().values, torch.randn(3000, 50)
    initial_table, neighbours, tables = torch.randn(900, 50), torch.randint(-1, 900, (900, 4)).int(), []
    for thread_count in (1, 3):
        tables.append(initial_table.clone())
        with set_thread_count(thread_count):
            lookup = table_rows.RowLookup.create(tables[-1], neighbours, rows, normalize=True)
            lookup.vectors.backward(upstream)
            lookup.update_table(1, 0.01, tables[-1], torch.zeros(900), torch.zeros(900, dtype=torch.int64))
    assert torch.equal(*tables)
    assert torch.equal((tables[0] != initial_table).any(1).nonzero()[:, 0], rows.unique())


def test_repeat_rows_equal_those_of_pytorch(backend):
    batch = Batch.from_lists([torch.randint(1 + length % 7, (length,)).tolist() for length in range(1, 90)])
    actual = repeat_rows.compute_repeat_rows(torch.empty(len(batch.node_item), 1), vars(batch))
    assert torch.equal(actual, repeat_rows.get_repeat_rows(vars(batch)))


def test_gathering_dropout_keeps_the_masks_of_a_seed(backend):
    x, rows, dropout, results = torch.randn(9, 21), torch.randint(9, (50,)), Dropout(0.3), []
    for apply_dropout in (lambda: dropout(x[rows]), lambda: dropout.gather_rows(x, rows)):
        torch.manual_seed(0)
        results.append(apply_dropout())
    assert torch.equal(*results)


def test_sliding_masks_have_the_given_rate_in_every_column(backend):
    dropped = Dropout(0.3, sliding_masks=True).gather_rows(torch.ones(1, 20), torch.zeros(40_000, dtype=torch.int64))
    assert ((dropped == 0).float().mean(0) - 0.3).abs().max() < 0.01
    assert abs(dropped.mean() - 1) < 0.02
    assert len(dropped.unique(dim=0)) > 20_000


def test_index_out_of_range_raises(backend):
    x, valid, invalid, offsets = torch.ones(2, 4), torch.tensor([0, 1]), torch.tensor([0, 2]), torch.arange(3)
    calls = [
        lambda: gather_dropout(x, invalid, torch.zeros(2, 4, dtype=torch.int16), 0, 1.0),
        lambda: position_pool(x, x, invalid, valid, valid, offsets),
        lambda: feature_head(x, x, x[:1], x[0, :1], invalid[:, None]),
        lambda: table_rows.RowLookup.create(x, None, invalid, normalize=False),
        lambda: sampled_cross_entropy(x, x, invalid, x[:, 0], ops.Pairs(offsets, valid, x[:, 0]), None, 2),
        lambda: sampled_cross_entropy(x, x, valid, x[:, 0], ops.Pairs(offsets, invalid, x[:, 0]), None, 2),
    ]
    for call in calls:
        with pytest.raises(IndexError, match="index 2 is out of range for size 2"):
            call()


def test_mismatched_widths_raise(backend):
    x, narrow, indices, offsets = torch.ones(2, 4), torch.ones(2, 3), torch.arange(2), torch.arange(3)
    with pytest.raises(ValueError, match=r"positions \[P, D\]"):
        position_pool(x, narrow, indices, indices, indices, offsets)
    with pytest.raises(ValueError, match=r"candidates \[U, D\]"):
        sampled_cross_entropy(x, narrow, indices, x[:, 0], ops.Pairs(offsets, indices, x[:, 0]), None, 2)
