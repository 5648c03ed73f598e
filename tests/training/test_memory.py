"""Training holds no second copy of an array whose size grows with the clicks or the items."""

import weakref
from unittest import mock

import numpy as np

from fastsess.data import read_sessions
from fastsess.data.click_counts import ClickCounts
from fastsess.data.prefixes import Prefixes
from tests.helpers import create_recommender, get_dataset


def test_fit_holds_one_set_of_count_tables_at_a_time():
    count_sessions, tables, live_counts = ClickCounts.from_sessions, [], []

    def record_tables(*arguments):
        live_counts.append(sum(table() is not None for table in tables))
        counts = count_sessions(*arguments)
        tables.append(weakref.ref(counts.cooccurrences.items))
        return counts

    with mock.patch.object(ClickCounts, "from_sessions", record_tables):
        model = create_recommender().fit(get_dataset()[0], progress=False)
    assert live_counts == [0, 0]
    assert model.fitted_model.catalogue.counts.cooccurrences.items is tables[-1]()


def test_prepared_shares_the_clicks_of_prepared_sessions():
    sessions = get_dataset()[0].prepared()
    assert np.shares_memory(sessions.prepared().clicks, sessions.clicks)


def test_restrict_to_items_copies_no_click_before_the_first_prefix():
    sessions = read_sessions([[0, 1, 2], [2, 1, 0, 2]], times=[[1, 2, 3], [4, 5, 6, 7]])
    examples = Prefixes.from_sessions(sessions, np.arange(3), *sessions.get_example_ranges()).take(slice(2, None))
    restricted = examples.restrict_to_items(np.array([True, False, True]))
    assert (restricted.clicks.tolist(), restricted.times.tolist()) == ([2, 0, 2], [4, 6, 7])
    assert (restricted.starts.tolist(), restricted.ends.tolist()) == ([0, 0, 0], [1, 1, 2])
    assert restricted.targets.tolist() == [-1, 0, 2]
