import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from fastsess.data import format_id, read_sessions
from fastsess.errors import InputError


def test_lists_keep_order_and_short_sessions():
    lists = [["b", "a"], [], ["c"], ["a", "a", "b"]]
    sessions = read_sessions(lists)
    assert sessions.to_lists() == lists
    assert [part.tolist() for part in sessions.get_example_ranges()] == [[0, 3, 3], [1, 4, 5]]
    assert read_sessions(sessions) is sessions


def test_ids_match_as_text_and_keep_their_type():
    sessions = read_sessions([[7, "007", "7", 0, 2**63 - 1, "Kleid-größe 38"]])
    assert sessions.item_ids.tolist() == [7, "007", 0, 2**63 - 1, "Kleid-größe 38"]
    assert sessions.clicks[0] == sessions.clicks[2]
    assert format_id(np.int32(7)) == format_id(7.0) == "7"


def test_numpy_ids_become_python_values():
    sessions = read_sessions(row for row in (np.array([1, 2]), np.array(["a"]), (3.0,)))
    assert [type(item) for item in sessions.item_ids] == [int, int, str, int]


@pytest.mark.parametrize("source", [["ab"], [1, 2], [[None]], [[1, True]], [[1.5]], [[2.0**60]], [[[1]]], [{1}], 5])
def test_read_sessions_rejects_invalid_lists(source):
    with pytest.raises(InputError, match="must be"):
        read_sessions(source)


def test_times_order_clicks_within_each_session():
    sessions = read_sessions([[1, 2, 3], [9, 3, 7]], times=[[1700000002, 1700000000, 1700000001], [5, 5, 5]])
    assert sessions.to_lists() == [[2, 3, 1], [9, 3, 7]]
    assert sessions.times.tolist() == [1700000000, 1700000001, 1700000002, 5, 5, 5]


def test_datetimes_without_a_zone_are_utc():
    timestamp = datetime(2024, 1, 1, tzinfo=UTC)
    times = [
        timestamp.replace(tzinfo=None),
        timestamp.astimezone(timezone(timedelta(hours=2))),
        np.datetime64("2024-01-01"),
    ]
    assert read_sessions([[1, 2, 3]], times=[times]).times.tolist() == [1704067200] * 3


@pytest.mark.parametrize("times", [[[1]], [[1, 2], [3]], [[1, float("nan")]], [[1, "x"]], [[1.7e12, 1.7e12]], [1, 2]])
def test_read_sessions_rejects_invalid_times(times):
    with pytest.raises(InputError, match="times"):
        read_sessions([[1, 2]], times=times)


def test_read_sessions_rejects_inapplicable_options():
    with pytest.raises(InputError, match=r"--events .* does not apply"):
        read_sessions([[1, 2]], events="view")
    with pytest.raises(InputError, match="no reading option 'sesion'"):
        read_sessions([[1, 2]], sesion="a")


def test_packing_memory_is_linear_in_clicks():
    lists = [[1, 2]] * 1_000_000 + [list(range(10_000))]
    tracemalloc.start()
    sessions = read_sessions(lists)
    assert sessions.prepared().n_examples == 1_000_199
    starts, _ = sessions.get_example_ranges()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(starts) == 1_009_999
    assert peak < 120 * 2_010_000


def test_lists_need_neither_duckdb_nor_torch():
    code = """import sys
sys.modules.update(duckdb=None, torch=None, pandas=None)
from fastsess.data import read_attributes, read_sessions, synthetic
read_sessions([[1, 2], [2, 3]]).split()[0].hold_out()
read_attributes({1: {"price": 2.5}})
synthetic.generate_shop(10, 6)"""
    subprocess.run([sys.executable, "-c", code], check=True)
