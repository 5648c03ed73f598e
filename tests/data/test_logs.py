import gzip
import pickle
import random
import subprocess
import sys

import pytest

from fastsess.data import read_sessions
from fastsess.data.summaries import FilterStatistics
from fastsess.errors import InputError

pytest.importorskip("duckdb")

LOG = "session_id,item_id,time\n1,größe,1700000002.5\n2,7,1700000009\n1,007,1700000001\n2,NA,1700000010\n"
CLEAN = [["007", "größe"], ["7", "NA"]]
USERS = "user,item,ts,event\nu,a,1700000000,view\nu,b,1700001800,cart\nu,c,1700003601,View\nv,a,1700003602,view\n"


@pytest.mark.parametrize(
    "saved",
    [
        LOG,
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace("\n", "\r\n", 2),
        LOG.replace("\n", "\r"),
        LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", "\t"),
        LOG.replace(",", " , "),
        LOG.replace("\n", ",\n"),
        LOG.replace("\n", "\n\n  \n,,\n"),
        'Clicks, 15" screens\nUser,Ann\n\n' + LOG,
        '"Unclosed title\n' + LOG,
        LOG.encode("utf-16"),
        LOG.replace(",", "::"),
        LOG.replace(",", " "),
        LOG + "Total,,\n",
        f"```csv\n{LOG}```\n",
        LOG.replace("session_id,item_id", '"Session\nID","Item\nID\n(SKU)"'),
        "sep=;\n" + LOG.replace(",", ";"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in LOG.splitlines()),
        LOG.replace("session_id,item_id,time", "Session ID,ItemId,TIMESTAMP"),
        LOG.replace("session_id,item_id,time", "session_id:token,item_id:token,timestamp:float"),
    ],
)
def test_read_sessions_accepts_csv_dialects(write, saved):
    sessions = read_sessions(write(saved))
    assert sessions.to_lists() == CLEAN
    assert sessions.times.tolist() == [1700000001, 1700000002.5, 1700000009, 1700000010]


def test_read_sessions_accepts_special_characters_in_names(write):
    assert read_sessions(write(gzip.compress(LOG.encode()), "it's [1]/a*.CSV.gz")).to_lists() == CLEAN
    name = 'x\'); {a} "b" FROM source --'
    assert read_sessions(write(LOG.replace("item_id", name)), item=name).to_lists() == CLEAN


def test_patterns_join_files_in_natural_order(write, tmp_path):
    write("session,item\n1,a\n", "day-9.csv")
    write("Title\nitem;session\nb;1\n;2\n", "day-10.csv")
    assert read_sessions(tmp_path / "day-*.csv", skip_bad_rows=True).to_lists() == [["a", "b"]]
    with pytest.raises(InputError, match=r"day-10.csv, line 4: 'item' is empty"):
        read_sessions(tmp_path / "day-*.csv")


def test_ids_stay_text(write):
    ids = ["007", "7", "0", "9223372036854775807", "Kleid-größe 38", "1e3", "null"]
    assert read_sessions(write("session,item\n" + "".join(f"1,{item}\n" for item in ids))).to_lists() == [ids]


def test_shuffled_rows_give_the_same_sessions(write):
    rows = [f"s{n // 3},{n % 7},{1700000000 + n % 3 + n // 12}\n" for n in range(60)]
    before = read_sessions(write("session,item,time\n" + "".join(rows)))
    random.Random(0).shuffle(rows)
    after = read_sessions(write("session,item,time\n" + "".join(rows)))
    assert before.to_lists() == after.to_lists() == [[str(n % 7) for n in range(s, s + 3)] for s in range(0, 60, 3)]
    assert before.item_ids.tolist() == after.item_ids.tolist()


def test_parallel_scan_keeps_file_order_of_ties(write):
    items = [str(n * 7919 % 1000) for n in range(300_000)]
    rows = "".join(f"{n % 2},{item},1700000000,{'x' * 60}\n" for n, item in enumerate(items))
    assert read_sessions(write("session,item,time,note\n" + rows)).to_lists() == [items[::2], items[1::2]]


def test_log_without_times_uses_file_order(write):
    sessions = read_sessions(write("session,item\nz,9\na,1\nz,3\nz,7\n"))
    assert (sessions.to_lists(), sessions.times) == ([["9", "3", "7"], ["1"]], None)


def test_users_are_split_at_time_gaps(write):
    path = write(USERS)
    sessions = read_sessions(path)
    assert sessions.to_lists() == [["a", "b"], ["c"], ["a"]]
    assert sessions.session_ids.tolist() == ["u#1", "u#2", "v#1"]
    assert read_sessions(path, gap="6h").to_lists() == [["a", "b", "c"], ["a"]]


def test_named_user_and_session_form_composite_key(write):
    path = write("user,session,item\nu,1,a\nv,1,b\nu,2,c\n")
    assert read_sessions(path, user="user").to_lists() == [["a", "c"], ["b"]]
    assert read_sessions(path, user="user", session="session").to_lists() == [["a"], ["b"], ["c"]]


def test_filtered_events_are_counted(write):
    sessions = read_sessions(write(USERS + "v,,1700003603,search\n"), events=["view"])
    assert sessions.to_lists() == [["a"], ["c"], ["a"]]
    assert (sessions.reading.events, sessions.reading.sessions, sessions.reading.items) == (5, 3, 3)
    assert sessions.removals[1] == FilterStatistics("other event types", 1, 0, 1)
    assert sum(removal.events for removal in sessions.removals) == 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LOG + "\n3,,1700000011\n", {}, "line 7: 'item_id' is empty"),
        ("Title\n" + LOG + '3,"a\nb",1700000011\n3,c,soon\n', {}, "line 9: 'soon' in 'time'"),
        (LOG + "3,c\n", {}, "line 6: expected 3 fields but found 2"),
        (LOG + "3,c,1700000011,d\n", {}, "line 6: expected 3 fields but found 4"),
        (LOG + '3,"c,1700000011\n3,d,1700000012\n', {}, "line 6"),
        ("session,item\n1,a\nsession,item\n", {}, "line 3: 'session' in 'session'"),
        ("user,item\nu,a\nNA,b\n", {}, "line 3: 'NA' in 'user'"),
        ("session,item_id,product_id\n1,a,b\n", {}, "'item_id' and 'product_id' could each be the item.*--item"),
        ("session,item,item\n1,a,b\n", {}, "could each be the item"),
        ("session,thing\n1,a\n", {}, "no item column.*'thing'.*--item"),
        ("who,item\n1,a\n", {}, "no session column.*--user"),
        ("1,a\n1,b\n", {}, "--header"),
        (LOG, {"item": "sku"}, "no column 'sku'"),
        (LOG, {"item": "session_id", "session": "session_id"}, "both"),
        (LOG.encode("cp1252"), {}, "line 2 is not utf-8.*--encoding"),
        (LOG.replace("7,", "7\0,"), {}, "NUL bytes"),
        (LOG + "3,NULL,1700000011\n", {}, "line 6: 'NULL' in 'item_id'"),
        ("session,item\n1,101\n1,1.23457E+12\n", {}, "line 3: '1.23457E.12' in 'item'.*rounded"),
        (LOG, {"encoding": "runes"}, "no known text encoding"),
        (LOG, {"gap": 30}, "such as 30m"),
        (LOG, {"format": "eshop"}, "lacks columns"),
        ("user,item\nu,a\n", {"gap": "30m"}, "needs click times"),
        (USERS, {"events": "view,buy"}, "'buy', but .* has only 'view' 3"),
        (LOG, {"events": "view"}, "no event column"),
        ('session,item\n1,a\n1,"b\n1,c\n', {}, "line 3: a quoted field"),
        ("session,item\n", {}, "no rows"),
        ("\n", {}, "is empty"),
        ('{"session":1,"item":"a"}\n\n{"session":1}\n', {}, "line 3: 'item' is empty"),
        ('{"session":1,"item":"a"}\n{"session":1,"item":"b"}\n{"session":\n', {}, "line 3"),
    ],
)
def test_read_errors_name_the_cause(write, content, options, message):
    with pytest.raises(InputError, match=message):
        read_sessions(write(content), **options)


def test_read_sessions_rejects_corrupt_and_missing_files(write, tmp_path):
    with pytest.raises(InputError, match="cut short"):
        read_sessions(write(gzip.compress(LOG.encode())[:-12], "log.csv.gz"))
    with pytest.raises(InputError, match=r"cannot read .*log\.parquet"):
        read_sessions(write(LOG, "log.parquet"))
    with pytest.raises(InputError, match="no such file"):
        read_sessions(tmp_path / "*.tsv")
    with pytest.raises(InputError, match="does not apply"):
        read_sessions(write(pickle.dumps([[1, 2]])), gap="1h")


def test_options_set_encoding_header_and_delimiter(write):
    for encoding in ("cp1252", "utf-16"):
        assert read_sessions(write(LOG.encode(encoding)), encoding=encoding).to_lists() == CLEAN
    rows = LOG.split("\n", 1)[1].replace(",", " ")
    assert read_sessions(write(rows), header="session,item,time", delimiter=" ").to_lists() == CLEAN


def test_readers_need_only_duckdb_and_remove_temporary_files(write, tmp_path):
    code = """import os, sys, tempfile
class Uninstalled:
    def find_spec(name, *_):
        if name in ("pandas", "pyarrow", "pytz", "polars", "torch"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Uninstalled)
from fastsess.data import read_attributes, read_sessions, writing
os.chdir(sys.argv[1])
tempfile.tempdir = sys.argv[1]
writing.write_table({"item": read_sessions("log.csv").item_ids}, "out.csv")
read_attributes("log.csv", columns="colour")"""
    write("session,item,time,colour\n1,a,2024-01-01T00:00:00+02:00,red\n")
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "out.csv"]


@pytest.mark.parametrize(
    "content",
    [
        " session | item\n---------+------\n 1 | 007\n 1 | b\n(2 rows)\n",
        "session,item\n-------,----\n1,007\n1,b\n\n(2 rows affected)\n",
        "| session | item |\n|:---|---|\n| 1 | 007 |\n| 1 | b |\n",
        'session,item\n1,="007"\n1,"=""b"""\n',
        "session,item,hit_number\n1,b,2\n1,007,1\n",
    ],
)
def test_read_sessions_accepts_sql_client_and_analytics_exports(write, content):
    assert read_sessions(write(content)).to_lists() == [["007", "b"]]
