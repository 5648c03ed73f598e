import subprocess
import sys

import pytest

from fastsess.data import read_attributes, read_sessions
from fastsess.errors import InputError

pytest.importorskip("duckdb")
pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))

KINDS = {
    "pandas": lambda frame: frame,
    "indexed": lambda frame: frame.set_index("item"),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "stream": lambda frame: pa.Table.from_pandas(frame).to_reader(),
}


def log(items):
    times = pd.to_datetime([1700000002, 1700000001, 1700000001], unit="s", utc=True).tz_convert("Asia/Tokyo")
    return pd.DataFrame({"session": [5, 5, 5], "item": items, "time": times})


@pytest.mark.parametrize("kind", [*KINDS, "parquet"])
@pytest.mark.parametrize("items", [[2**63 - 1, 9, 3], ["007", "7", "größe 38"]])
def test_ids_keep_their_type(tmp_path, kind, items):
    path = tmp_path / "item=[1]" / "log.parquet"
    path.parent.mkdir()
    log(items).to_parquet(path)
    sessions = read_sessions(path if kind == "parquet" else KINDS[kind](log(items)))
    assert sessions.to_lists() == [items[1:] + items[:1]]
    assert {type(item) for item in sessions.item_ids} == {type(items[0])}
    assert sessions.times.tolist() == [1700000001, 1700000001, 1700000002]
    assert sessions.session_ids.tolist() == [5]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([1.0, 2.0, 3.0], [2, 3, 1]),
        (pd.Categorical(["a", "c", "b"]), ["c", "b", "a"]),
        ([7, "x", "7"], ["x", "7", "7"]),
    ],
)
def test_frame_ids_accept_other_dtypes(items, expected):
    assert read_sessions(log(items)).to_lists() == [expected]


@pytest.mark.parametrize("bad", [None, 2.5, 2.0**60])
def test_frame_rejects_inexact_float_id(bad):
    with pytest.raises(InputError, match="row 1 "):
        read_sessions(log([1, bad, 3]))


def test_integer_sentinel_is_no_session_id():
    frame = log([1, 2, 3]).assign(session=[-1, 5, -1])
    assert read_sessions(frame, skip_bad_rows=True).session_ids.tolist() == [5]
    assert read_sessions(frame, null_ids="").session_ids.tolist() == [5, -1]


def test_read_sessions_accepts_series_of_lists():
    assert read_sessions(log([1, 2, 3]).groupby("session")["item"].apply(list)).to_lists() == [[1, 2, 3]]


@pytest.mark.parametrize("kind", KINDS)
def test_frame_attributes_accept_lists_and_nulls(kind):
    frame = pd.DataFrame({"item": [1, 2], "tags": [["a", "b"], None], "brand": [None, 7], "price": [9.5, None]})
    attributes = read_attributes(KINDS[kind](frame))
    assert attributes.item_ids.tolist() == [1, 2]
    assert attributes.leaves == [("brand", "7"), ("price", "7 to 10"), ("tags", "a"), ("tags", "b")]
    assert attributes.triples.tolist() == [[0, 1, 1], [0, 2, 2], [0, 2, 3], [1, 0, 0]]


@pytest.mark.parametrize("kind", [*KINDS, "parquet"])
def test_frame_accepts_zoned_nanosecond_times(tmp_path, kind):
    frame = log([1, 2, 3]).astype({"time": "datetime64[ns, Asia/Tokyo]"})
    frame.to_parquet(tmp_path / "log.parquet")
    sessions = read_sessions(tmp_path / "log.parquet" if kind == "parquet" else KINDS[kind](frame))
    assert sessions.times.tolist() == [1700000001, 1700000001, 1700000002]


@pytest.mark.parametrize(
    ("last_ids", "expected"), [(["007"], ["007"]), ([2.0, 2**60 + 1], ["2", str(2**60 + 1)]), ([2**70], [str(2**70)])]
)
def test_object_column_keeps_the_text_of_ids(last_ids, expected):
    frame = pd.DataFrame({"session": 1, "item": pd.Series([*range(5_000), *last_ids], dtype=object)})
    assert list(map(str, read_sessions(frame).to_lists()[0][5_000:])) == expected


def test_pattern_joins_float_and_text_ids(tmp_path):
    (tmp_path / "day-1.csv").write_text("Session ID,Item ID\n1,7\n1,a\n1,b\n1,c\n")
    pd.DataFrame({"session_id": [1.0], "item_id": [7.0]}).to_parquet(tmp_path / "day-2.parquet")
    pd.DataFrame({"session_id": [1], "item_id": [" d"]}).to_parquet(tmp_path / "day-3.parquet")
    assert read_sessions(tmp_path / "day-*").to_lists() == [["7", "a", "b", "c", "7", "d"]]


def test_unused_columns_may_have_any_dtype():
    frame = log([1, 2, 3]).assign(
        month=pd.period_range("2024-01", periods=3, freq="M"),
        band=pd.cut([1, 2, 3], 2),
        flag=pd.arrays.SparseArray([0, 0, 1]),
        phase=[1j, 2j, 3j],
        note=[object(), [1], None],
    )
    dtypes = frame.dtypes.tolist()
    assert read_sessions(frame).to_lists() == [[2, 3, 1]]
    assert frame.dtypes.tolist() == dtypes


def test_unused_polars_columns_may_have_any_dtype():
    unused = {"gap": [None], "hash": pl.Series([1], dtype=pl.Int128), "note": pl.Series([object()], dtype=pl.Object)}
    assert read_sessions(pl.DataFrame({"session": [1], "item": ["a"], **unused})).to_lists() == [["a"]]


def test_polars_needs_no_pyarrow():
    code = """import sys
class Uninstalled:
    def find_spec(name, *_):
        if name in ("pandas", "pyarrow"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Uninstalled)
import polars
from fastsess.data import read_sessions
print(read_sessions(polars.DataFrame({"session": [1, 1], "item": ["a", "b"]})).to_lists())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[['a', 'b']]"


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_frame_expands_parallel_list_columns(kind):
    frame = pd.DataFrame({"item_id-list": [[2, 1], [], [3]], "ts-list": [[1700000009, 1700000000], [], [1700000020]]})
    sessions = read_sessions(KINDS[kind](frame))
    assert (sessions.to_lists(), sessions.times.tolist()) == ([[1, 2], [3]], [1700000000, 1700000009, 1700000020])
