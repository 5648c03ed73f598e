import json
import sys

import pytest

from fastsess.cli import main

pytest.importorskip("duckdb")

LOG = """who;what;time;event;colour
1;a;2024-01-01 10:00;view;red
1;b;2024-01-01 10:01;view;blue
1;b;2024-01-01 10:02;cart;blue
2;a;2024-01-02 10:00;view;red
3;a;2024-01-20 10:00;view;red
3;c;2024-01-20 10:01;view;red
"""


@pytest.fixture
def run_inspect(monkeypatch, capsys):
    def run_inspect(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastsess", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run_inspect


def test_inspect_counts_every_event(write, run_inspect):
    path = write(LOG)
    options = ["--session", "who", "--item", "what", "--events", "view", "--test", "7d", "--items", path, "--json"]
    status, out, _ = run_inspect(path, *options)
    report = json.loads(out)
    assert (status, report["events"], report["sessions"], report["items"]) == (0, 6, 3, 3)
    assert {step["step"]: step["events"] for step in report["removed"]} == {
        "other event types": 1,
        "one-click sessions": 1,
    }
    assert (report["train"]["events"], report["test"]["events"], report["test"]["unknown_items"]) == (2, 2, 1)
    assert report["attributes"]["fields"] == ["colour"]


def test_inspect_accepts_test_file_and_attribute_options(write, run_inspect):
    path, items = write("session,item\n1,a\n1,b\n"), write("code,x,y\na,1,2\n", "items.csv")
    _, out, _ = run_inspect(
        path, "--test", path, "--items", items, "--items-id", "code", "--items-columns", "y", "--json"
    )
    assert (json.loads(out)["test"]["examples"], json.loads(out)["attributes"]["fields"]) == (1, ["y"])


def test_inspect_escapes_terminal_control_characters(write, run_inspect):
    status, out, _ = run_inspect(write("session,\x1b[2Jitem\n1,a\n"), "--item", "\x1b[2Jitem")
    assert status == 0 and "\x1b" not in out
    assert r"\x1b[2Jitem" in out and "nothing to train on" in out


def test_inspect_accepts_collapse_repeats_and_composite_keys(write, run_inspect):
    path = write("who,nth,item\nu,1,a\nu,1,a\nu,1,b\nv,1,b\nv,1,c\n")
    _, out, _ = run_inspect(path, "--user", "who", "--session", "nth", "--collapse-repeats", "--json")
    assert [json.loads(out)["train"][count] for count in ("events", "sessions")] == [4, 2]


def test_inspect_reports_input_error_once(write, run_inspect):
    status, out, error = run_inspect(write(LOG))
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert "--item" in error
