"""Logs that are not one row for each click, and quoting conventions."""

import json

import pytest

from fastsess.data import read_attributes, read_sessions
from fastsess.errors import InputError

pytest.importorskip("duckdb")

EXPECTED = [["a", "b"], ["c", "d"]]
ROWS = [{"session": session, "item": item} for session, item in zip("1122", "abcd", strict=True)]


def format_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


@pytest.mark.parametrize(
    "content",
    [
        'session,item\n1,"[""a"",""b""]"\n2,"[""c"", ""d""]"\n',
        "session,item\n1,['a' 'b']\n2,['c' 'd']\n",
        'session,item\n1,"{a,b}"\n2,"{c,d}"\n',
        "session,items\n1,a b\n2,c d\n",
        'user,item_ids\n1,"a, b"\n1,"c, d"\n',
        "session_id:token\titem_id:token_seq\n1\ta b\n2\tc d\n",
        "items\na|b\nc|d\n",
        format_lines(
            {"user": 1, "items": ["b", "a"], "timestamps": [2, 1]},
            {"user": 2, "items": ["c", "d"], "timestamps": [3, 4]},
        ),
        format_lines(*({"session": row["session"], "ecommerce": {"products": [{"id": row["item"]}]}} for row in ROWS)),
        format_lines(*({"context": {"session": {"id": row["session"]}}, "data": {"sku": row["item"]}} for row in ROWS)),
        format_lines(*({"clicks": [{"sku": b, "ts": 2}, {"sku": a, "ts": 1}]} for a, b in EXPECTED)),
        format_lines(*({"hits": [{"product": [{"sku": item}]} for item in session]} for session in EXPECTED)),
        format_lines(
            *({"user": row["session"], "item": row["item"], "app": {"sid": row["item"] == "a" or None}} for row in ROWS)
        ),
        "session,item,history\n1,a,very old\n1,b,new\n2,c,new\n2,d,new\n",
        json.dumps(EXPECTED),
        json.dumps(EXPECTED, indent=2),
        json.dumps(dict(zip("xy", EXPECTED, strict=True))),
        json.dumps({"count": 4, "data": ROWS}, indent=2),
        json.dumps({"session": list("1122"), "item": list("abcd")}),
        json.dumps({"session": dict(enumerate("1122")), "item": dict(enumerate("abcd"))}),
        json.dumps(dict(enumerate(ROWS))),
        json.dumps({"columns": ["session", "item"], "data": [list(row.values()) for row in ROWS]}),
        '<?xml version="1.0"?><log>'
        + "".join(f'<row session="{row["session"]}" item="{row["item"]}"/>' for row in ROWS)
        + "</log>",
    ],
)
def test_read_sessions_expands_layouts(write, content):
    assert read_sessions(write(content)).to_lists() == EXPECTED


def test_json_lines_of_lists_are_sessions(write):
    assert read_sessions(write(format_lines(*EXPECTED), "log.jsonl")).to_lists() == EXPECTED


def test_sequences_format_takes_any_separator(write):
    sessions = read_sessions(write("u: a, b\n\nv\tc d \n"), format="sequences")
    assert (sessions.to_lists(), sessions.session_ids.tolist()) == (EXPECTED, ["u", "v"])


def test_events_without_an_item_are_counted(write):
    path = write(format_lines({"user": 1, "data": {"sku": "a"}}, {"user": 1, "data": {"page": "home"}}))
    sessions = read_sessions(path, item="data.sku")
    assert (sessions.reading.events, sessions.removals[0].events, sessions.to_lists()) == (2, 1, [["a"]])


def test_bad_list_element_names_its_line(write):
    with pytest.raises(InputError, match="line 3: 'item' is empty"):
        read_sessions(write("session,item\n1,[1 2]\n2,[1 2 ... 9]\n"))


@pytest.mark.parametrize(
    "content",
    ["session,prev_items,next_item\nx,['a' 'b'],c\ny,['d'],e\n", "session,item_id_list,item_id\nx,a b,c\ny,d,e\n"],
)
def test_prefix_rows_give_one_example_each(write, content):
    sessions = read_sessions(write(content))
    assert (sessions.to_lists(), sessions.session_ids.tolist()) == ([["a", "b", "c"], ["d", "e"]], ["x", "y"])
    assert sessions.labelled and sessions.n_examples == sessions.prepared().n_examples == 2


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ('item,title\na,"24\\" TV, slim"\nb,"\\"Up\\""\n', ['"Up"', '24" TV, slim']),
        ('item,title\na,"C:\\"\nb,"24"" TV"\n', ['24" TV', "C:\\"]),
        ('item\ttitle\na\t"Slim\nb\tStand\nc\t24"\n', ['"Slim', '24"', "Stand"]),
        ('item\ttitle\na\t"Slim\nb\tStand\n', ['"Slim', "Stand"]),
        ('item\ttitle\na\t"Heroes" live\n', ['"Heroes" live']),
        ('item,title\na,"Soft\n"\n', ["Soft\n"]),
        ('item\ttitle\na\t"Soft\nand warm"\n', ["Soft\nand warm"]),
        ('item,title\na,"Soft\nwarm, red"\nb,24" TV\n', ['24" TV', "Soft\nwarm, red"]),
    ],
)
def test_quoting_convention_is_detected(write, content, titles):
    assert [value for _, value in read_attributes(write(content)).leaves] == titles


def test_brackets_in_a_title_are_not_a_list(write):
    assert read_sessions(write("session,item\n1,[Used] TV [4 K]\n")).to_lists() == [["[Used] TV [4 K]"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [("[]", "is empty"), ("5", "not a table"), ('{\n"a": {"x": 1},\n}', "line [23]: malformed JSON"), ("<?xml", "XML")],
)
def test_document_without_a_table_is_rejected(write, content, message):
    with pytest.raises(InputError, match=message):
        read_attributes(write(content, "items.json"))


@pytest.mark.parametrize("delimiter", [";", ",", ", "])
def test_quotes_around_rows_are_ambiguous(write, delimiter):
    path = write('session;title;item\n1;x;a\n1;"Slim;b\n2;y;c\n2;24";d\n'.replace(";", delimiter))
    with pytest.raises(InputError, match=r"line 3: a quote .*--quoting"):
        read_sessions(path)
    assert read_sessions(path, quoting="none").to_lists() == EXPECTED
    assert read_sessions(path, quoting="double").to_lists() == [["a", "d"]]
