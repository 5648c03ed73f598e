import itertools

import numpy as np
import torch

from fastsess.data.cooccurrence import NEXT, backfill_rows, build_cooccurrence_table, cooccurring_items
from fastsess.models import Batch
from fastsess.nn.dropout import Dropout


def test_session_graphs_match_their_definition():
    rng = np.random.default_rng(0)
    sessions = [rng.integers(5, size=length).tolist() for length in [1, 1, 2, 3, 7, 30, *rng.integers(1, 9, 40)]]
    batch = Batch.from_lists(sessions)
    graph = batch.graph.to_dense()
    for session, clicks in enumerate(sessions):
        items, edges = list(dict.fromkeys(clicks)), set(itertools.pairwise(clicks))
        first = int(batch.node_offsets[session])
        nodes = slice(first, int(batch.node_offsets[session + 1]))
        assert batch.node_item[nodes].tolist() == items
        assert batch.node_count[nodes].tolist() == [clicks.count(item) for item in items]
        assert batch.node_age[nodes].tolist() == [clicks[::-1].index(item) for item in items]
        assert batch.at_clicks(batch.node_item)[batch.click_session == session].tolist() == clicks
        assert batch.at_last_click(batch.node_item)[session] == clicks[-1]
        for node, item in enumerate(items, first):
            for row, linked in enumerate([[a for a, b in edges if b == item], [b for a, b in edges if a == item]]):
                expected = torch.zeros(graph.shape[1])
                expected[[first + items.index(other) for other in linked]] = 1 / max(1, len(linked))
                assert torch.equal(graph[2 * node + row], expected)


def test_gaps_exclude_the_target_and_other_sessions():
    times = np.array([0.0, 10, 13, 500, 1000, 1001])
    batch = Batch.build(np.arange(6), np.array([0, 4]), np.array([3, 5]), times)
    torch.testing.assert_close(batch.gaps.expm1(), torch.tensor([0.0, 10, 3, 0]))


def test_cooccurrences_stay_within_sessions_and_sort_by_count():
    clicks, offsets = np.array([0, 1, 0, 2, 0, 2, 3, 3, 1]), np.array([0, 2, 4, 6, 9])
    assert build_cooccurrence_table(clicks, offsets, 4, 2, NEXT).items.tolist() == [[2, 1], [-1, -1], [-1, -1], [3, 1]]
    assert cooccurring_items(clicks, offsets, 4, 2).tolist() == [[2, 1], [3, 0], [0, -1], [1, -1]]
    assert backfill_rows(np.array([[2, -1], [-1, -1]]), np.array([2, 5, 7]), 3).tolist() == [[2, 5, 7], [2, 5, 7]]


def test_dropout_has_the_given_rate_and_preserves_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(1001, 333))
    assert abs((dropped == 0).float().mean() - 0.3) < 0.005
    assert abs(dropped.mean() - 1) < 0.005
    assert Dropout(0.3).eval()(torch.ones(5)).tolist() == [1] * 5
