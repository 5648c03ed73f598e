import csv

import numpy as np
import pytest

from fastsess.errors import InputError

duckdb = pytest.importorskip("duckdb")
write_table = pytest.importorskip("fastsess.data.writing").write_table

IDS = ["=1+1", "@a", "'=b", "-1+1", "\tc", -5, "007", 2**63, 'größe, "38"\n', None]


def make_table():
    return {"item": np.array(IDS, object), "score": np.arange(20, dtype=np.float32)[::2]}


def test_write_table_escapes_formulas(tmp_path):
    write_table(make_table(), tmp_path / "it's.csv")
    with (tmp_path / "it's.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["item", "score"]
    assert [item for item, _ in rows] == [*(f"'{item}" for item in IDS[:5]), *map(str, IDS[5:-1]), ""]
    assert [float(score) for _, score in rows] == list(range(0, 20, 2))


def test_parquet_keeps_ids_as_text(tmp_path):
    write_table(make_table(), tmp_path / "out.parquet")
    rows = duckdb.read_parquet(str(tmp_path / "out.parquet")).fetchall()
    assert [item for item, _ in rows] == [*map(str, IDS[:-1]), None]


def test_write_table_writes_header_of_empty_table(tmp_path):
    write_table({name: values[:0] for name, values in make_table().items()}, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "item,score\n"


def test_write_table_is_atomic(write, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    path = write("old", "out.csv")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_table(make_table(), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize(("name", "message"), [("out.xlsx", "end its name"), ("absent/out.csv", "does not exist")])
def test_write_table_rejects_invalid_paths(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_table(make_table(), tmp_path / name)
