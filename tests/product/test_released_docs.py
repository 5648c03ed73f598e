"""The programs in the docs of release 0.1.0 still run.

released/docs-0.1.0 holds the Python blocks of each page verbatim. Never edit it: a failure here is a breaking change.
"""

import shlex
from pathlib import Path

import pytest

from tests.helpers import run_cli

pytest.importorskip("duckdb")
PROGRAMS = sorted((Path(__file__).parent / "released" / "docs-0.1.0").glob("*.py.txt"))
# The documented command lines, in an order in which each one's inputs exist. Study and tuning sizes are reduced.
COMMAND_LINES = """
inspect clicks.csv
train clicks.csv --items items.csv --test 7d --out model
recommend model a b
train clicks.csv --test 7d --out run --seed 0 --set epochs=3
train last-week.csv --from run --out run2
recommend run item-1 item-2 -k 5 --exclude-seen --deny sold-out.txt
recommend run --sessions today.csv --out next.parquet
evaluate run test.csv
evaluate run clicks.csv --test 7d
recommend model item-1 --cold --items arrivals.csv
study sparsity clicks.csv --items items.csv --test 7d --seeds 1 --out studies --set epochs=1
"""


def write_log(path, click_numbers):
    items = ["a", "b", "item-1", "item-2"]
    rows = (f"{n // 3},{items[n % 4]},{1_700_000_000 + n * 20_000}" for n in click_numbers)
    path.write_text("\n".join(["session,item,time", *rows]))


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """The files that the docs assume the reader has."""
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "clicks.csv", range(300))
    for name in ("last-week.csv", "today.csv", "test.csv"):
        write_log(tmp_path / name, range(300, 360))
    (tmp_path / "items.csv").write_text("item,colour\na,red\nb,blue\n")
    (tmp_path / "arrivals.csv").write_text("item,colour\nnew,red\n")
    (tmp_path / "sold-out.txt").write_text("a\nnever clicked\n")


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_released_program_runs(path):
    exec(compile(path.read_text(), path.name, "exec"), {"__name__": "example"})


def test_released_command_lines_succeed():
    for line in COMMAND_LINES.strip().splitlines():
        status, _, stderr = run_cli(*shlex.split(line))
        assert status == 0, f"{line}: {stderr}"


def test_released_tune_command_succeeds():
    pytest.importorskip("optuna")
    status, stdout, stderr = run_cli(*shlex.split("tune clicks.csv --test 7d --trials 1 --out tuning --set width=64"))
    assert status == 0, stderr
    assert "width=64" in stdout
