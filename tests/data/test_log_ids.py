"""Missing ids, the key of a session, and repeated clicks."""

import pytest

from fastsess.data import read_sessions
from fastsess.data.summaries import FilterStatistics
from fastsess.errors import InputError

pytest.importorskip("duckdb")


@pytest.mark.parametrize("marker", ["NULL", "null", "\\N", "NaN", "nan", "None", "NA", "(not set)", "undefined"])
def test_null_markers_are_not_ids(write, marker):
    path = write(f"session,item\n1,p1\n1,{marker}\n1,p2\n{marker},p3\n{marker},p4\n")
    with pytest.raises(InputError, match=r"line 3: .* There are 3 bad rows"):
        read_sessions(path)
    assert read_sessions(path, skip_bad_rows=True).to_lists() == [["p1", "p2"]]
    assert read_sessions(path, null_ids="").to_lists() == [["p1", marker, "p2"], ["p3", "p4"]]


@pytest.mark.parametrize(
    ("visitor", "other", "is_missing"),
    [("-1", "7", True), ("0", "81c4e2f", True), ("Guest", "7", True), ("0", "7", False)],
)
def test_unknown_visitors_are_not_one_session(write, visitor, other, is_missing):
    path = write(f"session,item\n{other},a\n{visitor},b\n{visitor},c\n")
    assert read_sessions(path, skip_bad_rows=True).to_lists() == [["a"]] + [["b", "c"]] * (not is_missing)


def test_frequent_null_word_is_not_an_item(write):
    path = write("session,item\n1,a\n1,null\n1,b\n1,null\n")
    assert read_sessions(path, skip_bad_rows=True).to_lists() == [["a", "b"]]


@pytest.mark.parametrize(
    ("items", "expected"),
    [("7.0 7 8.0", "7 7 8"), ("7.00 8.00", "7 8"), ("1.0 1.5", "1.0 1.5"), ("v1.0 v2.0", "v1.0 v2.0")],
)
def test_float_formatted_ids_become_integers(write, items, expected):
    rows = "".join(f"{'1.0' if index else '1'},{item}\n" for index, item in enumerate(items.split()))
    assert read_sessions(write("session,item\n" + rows)).to_lists() == [expected.split()]


@pytest.mark.parametrize("options", [{}, {"skip_bad_rows": True}])
def test_one_error_names_every_missing_column(write, options):
    path = write("user_id,domain_sessionid,page_sku,collector_tstamp\nNULL,s,a,2024-03-01 10:00\n")
    with pytest.raises(InputError) as error:
        read_sessions(path, **options)
    assert "no item column and no session column and no time column" in str(error.value)
    assert "'user_id' is empty or NULL in every row" in str(error.value)
    assert all(f"are {name!r}." in str(error.value) for name in ("domain_sessionid", "page_sku", "collector_tstamp"))
    assert "skip" not in str(error.value)


def test_error_omits_skip_hint_if_no_row_is_valid(write):
    with pytest.raises(InputError, match="No row is valid"):
        read_sessions(write("session,item,time\n1,a,soon\n"), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("u,1,a,0 u,1,b,1 v,1,c,2 v,1,d,3", {"u/1": "ab", "v/1": "cd"}),
        ("u,70,a,0 v,70,c,1 u,70,b,2 ,71,d,3 v,71,e,4", {"u/70": "ab", "v/70": "c", "v/71": "de"}),
        ("u,70,a,0 v,70,b,9000", {"u/70": "a", "v/70": "b"}),
        ("NULL,x,a,0 u,x,b,1 ,y,c,2", {"x": "ab", "y": "c"}),
        ("cookie7,x,a,0 u,x,b,60", {"x": "ab"}),
    ],
)
def test_shared_session_ids_are_keyed_by_user(write, rows, expected):
    sessions = read_sessions(write("user,session,item,time\n" + rows.replace(" ", "\n")), time_unit="s")
    assert dict(zip(sessions.session_ids, map("".join, sessions.to_lists()), strict=True)) == expected


def test_user_none_keys_on_the_session_alone(write):
    path = write("user,session,item\nu,1,a\nv,1,b\n")
    assert read_sessions(path).to_lists() == [["a"], ["b"]]
    assert read_sessions(path, user="none").to_lists() == [["a", "b"]]


def test_composite_keys_do_not_collide(write):
    assert len(read_sessions(write("user,session,item\na/b,c,x\na,b/c,y\n"), user="user", session="session")) == 2


@pytest.mark.parametrize(
    ("events", "options", "expected"),
    [
        ("a,view a,cart a,buy b,view", {}, "ab"),
        ("a,view a,View a,cart a,cart b,cart", {}, "aab"),
        ("a,view b,view a,cart", {}, "aba"),
        ("a,view b,like a,cart", {"events": "view,cart"}, "a"),
        ("a,view a,cart", {"events": "cart"}, "a"),
        ("a,view a,cart", {"event": "none"}, "aa"),
        ("a,view a,view b,view a,view", {"collapse_repeats": True}, "aba"),
    ],
)
def test_type_changes_are_not_clicks(write, events, options, expected):
    rows = [f"1,{event}\n" for event in events.split()]
    sessions = read_sessions(write("session,item,event\n" + "".join(rows) + "2,a,cart\n"), **options)
    assert sessions.to_lists() == [list(expected), ["a"]]
    assert sum(removal.events for removal in sessions.removals) == len(rows) - len(expected)


def test_collapse_repeats_applies_to_lists():
    sessions = read_sessions([[1, 1, 2, 2], [], [2, 1]], times=[[1, 2, 3, 4], [], [5, 6]], collapse_repeats=True)
    assert (sessions.to_lists(), sessions.times.tolist()) == ([[1, 2], [], [2, 1]], [1, 3, 5, 6])
    assert sessions.removals == (FilterStatistics("consecutive repeats", 2, 0, 0),)
