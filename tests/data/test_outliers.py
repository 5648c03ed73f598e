import pickle
from dataclasses import replace

import numpy as np
import pytest

from fastsess.data import read_sessions
from fastsess.data.synthetic import generate_shop

DAY = 86400
ROBOT = [index % 7 for index in range(100_000)]


@pytest.fixture(scope="module")
def sessions():
    return generate_shop(2_000, 100)[0]


@pytest.mark.parametrize(
    "delays", [[18 * 365], [5], [40, 400, 4_000, 2_000_000], [6_000] * 20, list(range(3_000, 3_200))]
)
def test_split_ignores_outlying_times(sessions, delays):
    _, expected = sessions.split("7d")
    times = sessions.times.copy()
    times[sessions.offsets[1 : len(delays) + 1] - 1] = times.max() + np.array(delays) * DAY
    _, test = replace(sessions, times=times).split("7d")
    assert test.to_lists()[: len(expected)] == expected.to_lists()
    assert len(test) <= len(expected) + len(delays)


def test_split_keeps_a_dense_period_after_a_time_gap():
    starts = [*range(0, 60 * DAY, 3_600), *range(90 * DAY, 91 * DAY, 3_600)]
    sessions = read_sessions([[1, 2]] * len(starts), times=[[start, start + 1] for start in starts])
    assert len(sessions.split("1d")[1]) == 24


@pytest.mark.parametrize(("session_count", "limit"), [(500, 50), (3_000, 120), (50_000, 200)])
def test_prepared_truncates_a_robot_session(session_count, limit):
    train = read_sessions([[1, 2, 3, 4]] * session_count + [ROBOT]).prepared()
    assert train.to_lists()[-1] == ROBOT[-limit:]
    assert [removal.events for removal in train.removals] == [len(ROBOT) - limit]
    assert train.hold_out()[1].n_examples > 3 * limit
    assert train.prepared().removals == train.removals


def test_split_truncates_a_robot_in_the_test_set():
    train, test = read_sessions([[1, 2, 3, 4]] * 1_000 + [ROBOT]).split(0.1)
    assert (train.removals, test.lengths.max(), test.removals[0].events) == ((), 50, len(ROBOT) - 50)


def test_prepared_keeps_sessions_that_are_all_long():
    assert read_sessions([ROBOT[:1_000]] * 20 + [ROBOT[:3_000]]).prepared().removals == ()


def test_prepared_keeps_a_standard_split_unchanged(write):
    lists = [[1, 2]] * 100 + [ROBOT[:1_000]]
    assert read_sessions(write(pickle.dumps(lists), "all_train_seq.txt").parent).prepared().to_lists() == lists
