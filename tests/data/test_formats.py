"""Published layouts: on made-up rows, and on the real files where a copy lies beside the checkout."""

from pathlib import Path

import pytest

from fastsess.data import read_attributes, read_sessions

pytest.importorskip("duckdb")

REAL = Path(__file__).parents[3] / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL.is_dir(), reason="no copy of the public data sets")
LOGS = {
    "yoochoose": "1,2020-01-01T00:00:02.000Z,22,S\n1,2020-01-01T00:00:01.500Z,11,0\n",
    "diginetica": "sessionId;userId;itemId;timeframe;eventdate\n1;NA;22;1000;2020-01-01\n1;NA;11;999;2020-01-01\n",
    "eshop": "year;month;day;order;session ID;page 1 (main category);page 2 (clothing model);page\n"
    "2020;1;1;10;1;3;22;1\n2020;1;1;9;1;3;11;1\n",
    "otto": '{"session":1,"events":[{"aid":22,"ts":1577836800002,"type":"a"},{"aid":11,"ts":1577836800001}]}\n',
    "retailrocket": "timestamp,visitorid,event,itemid,transactionid\n"
    "1577836800002,1,transaction,22,5\n1577836800001,1,view,11,\n",
    "tmall": "UserId\tItemId\tSessionId\tTime\n7\t22\t1\t1577836801.0\n7\t11\t1\t1577836800.0\n",
    "recbole": "user_id:token\titem_id:token\ttimestamp:float\n1\t22\t1577836801\n1\t11\t1577836800\n",
    "movielens": "1::22::5::1577836801\n1::11::3::1577836800\n",
    "json array": '[{"session":1,"item":11,"time":"2020-01-01"}\n,\n{"session":"1","item":"22","time":"2020-01-02"}]',
}


@pytest.mark.parametrize("name", LOGS)
def test_named_formats_need_no_options(write, name):
    sessions = read_sessions(write(LOGS[name], "download.dat"))
    assert sessions.to_lists() == [["11", "22"]]
    assert 0 <= sessions.times[0] - 1577836800 < 2


@needs_real_data
@pytest.mark.parametrize(
    ("name", "counts", "items", "parents"),
    [
        ("dressipi/views.csv.gz", (359_279, 81_618), "dressipi/item_features.csv.gz", 73),
        ("eshop/clicks.csv.gz", (165_474, 24_026), "eshop/clicks.csv.gz", 7),
        ("raw/diginetica-views.csv", (12_391, 2_986), "raw/diginetica-categories.csv.gz", 1),
        ("raw/dressipi-sessions.csv", (894, 200), None, 0),
        ("raw/otto.jsonl", (862, 20), None, 0),
        ("raw/retailrocket-sessions.tsv", (10_080, 2_950), None, 0),
        ("raw/yoochoose-clicks.dat", (1_913, 461), None, 0),
        ("raw/yoochoose-train.tsv", (70_278, 17_794), None, 0),
    ],
)
def test_read_sessions_reads_public_logs(name, counts, items, parents):
    sessions = read_sessions(REAL / name)
    assert (sessions.reading.events, len(sessions)) == counts
    assert sessions.times is not None
    if items:
        assert len(read_attributes(REAL / items).parents) == parents


@needs_real_data
@pytest.mark.parametrize(
    ("name", "counts"), [("diginetica", (43_097, 719_470, 60_858)), ("yoochoose1_64", (17_376, 369_859, 55_898))]
)
def test_read_sessions_reads_public_splits(name, counts):
    train, test = read_sessions(REAL / name).split()
    assert (len(train.item_ids), train.n_examples, test.n_examples) == counts
