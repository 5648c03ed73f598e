"""Reading options of one log as the defaults of another."""

import json
from datetime import timedelta

import pytest

import fastsess

pytest.importorskip("duckdb")


@pytest.fixture
def read_text(tmp_path):
    def read(text, file_encoding="utf-8", **options):
        (tmp_path / "log.csv").write_text(text, file_encoding)
        return fastsess.read_sessions(tmp_path / "log.csv", **options)

    return read


def test_options_are_recorded_as_json_values(read_text):
    text = "who,what,date,event\n1,a,01/02/2024,view\n"
    options = {"user": "who", "item": "what", "date_order": "dmy"}
    recorded = read_text(text, events=("view",), gap=timedelta(hours=1), **options).reading.options
    assert json.loads(json.dumps(recorded)) == options | {"events": ["view"], "gap": "3600.0s", "time": "date"}


@pytest.mark.parametrize(
    ("text", "defaults", "expected"),
    [
        ("session,item,event\n1,a,view\n1,b,cart\n1,c,view\n", {"events": "view"}, [["a", "c"]]),
        ("session,item\n1,a\n1,b\n", {"events": "view", "gap": "1m"}, [["a", "b"]]),
        ("session,item,event\n1,a,view\n1,b,like\n", {"events": "view,cart"}, [["a"]]),
        ("session,item,page\n1,a,x\n1,b,y\n", {"item": "page"}, [["x", "y"]]),
        ("session,item\n1,a\n1,b\n", {"item": "page", "user": "who"}, [["a", "b"]]),
        ("user,item,ts\n1,a,1700000000\n1,b,1700000100\n", {"gap": "1m"}, [["a"], ["b"]]),
        ("user,item,ts\n1,a,1700000000\n1,b,1700009000\n", {"time": "at", "time_unit": "ms"}, [["a"], ["b"]]),
        ("user,item,at\n1,a,1700000000\n1,b,1700009000\n", {"time": "at", "time_unit": "ms"}, [["a", "b"]]),
        ("1,a\n1,b\n", {"header": "session,item"}, [["a", "b"]]),
        ("item,session\na,1\nb,1\n", {"header": "session,item"}, [["a", "b"]]),
        ('session,item\n1,"a\n1,b"\n', {"quoting": "none"}, [['"a', 'b"']]),
        ("session~item\n1~a\n1~b\n", {"delimiter": "~"}, [["a", "b"]]),
        ("session,item\n1,é\n1,b\n", {"delimiter": "~", "encoding": "cp1251"}, [["é", "b"]]),
    ],
)
def test_defaults_apply_where_the_log_has_their_columns(text, defaults, expected, read_text):
    assert read_text(text, defaults=defaults).to_lists() == expected


def test_default_encoding_applies_to_text_that_is_not_utf8(read_text):
    assert read_text("session,item\n1,шарф\n", "cp1251", defaults={"encoding": "cp1251"}).to_lists() == [["шарф"]]


def test_explicit_option_overrides_default(read_text):
    sessions = read_text("session,item,event\n1,a,view\n1,b,cart\n", defaults={"events": "view"}, events="cart")
    assert (sessions.to_lists(), sessions.reading.options) == ([["b"]], {"events": "cart"})


def test_series_index_becomes_session_ids():
    pd = pytest.importorskip("pandas")
    clicks = pd.Series({"s7": ["a", "b"], "s9": ["c"]})
    assert fastsess.read_sessions(clicks).session_ids.tolist() == ["s7", "s9"]
    keyed = clicks.set_axis(pd.MultiIndex.from_tuples([("ann", 1), ("bob", 1)]))
    assert fastsess.read_sessions(keyed).session_ids.tolist() == ["ann/1", "bob/1"]
    with pytest.raises(fastsess.InputError, match="same index"):
        fastsess.read_sessions(clicks, times=pd.Series({"s9": [1, 2], "s7": [3]}))
