import bz2
import gzip
import importlib
import io
import lzma
import os
import signal
import subprocess
import sys
import tarfile
import zipfile

import pytest

from fastsess.data import read_attributes, read_sessions
from fastsess.data.readers.scratch import MAX_UNLINKED_FILES
from fastsess.errors import InputError

duckdb = pytest.importorskip("duckdb")

LOG = b"session,item\n1,a\n1,b\n"


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_tar(content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("./export/log.csv")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_workbook(sheets):
    """The smallest OpenDocument spreadsheet."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    def format_sheet(name, rows):
        content = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}">{content}</table:table>'

    tables = "".join(format_sheet(*sheet) for sheet in sheets.items())
    return make_zip(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f"<office:document-content>{tables}</office:document-content>",
        }
    )


COMPRESSORS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: importlib.import_module("compression.zstd").compress(content),
    "zip": lambda content: make_zip({"README.txt": "Clicks", "export/log.csv.gz": gzip.compress(content)}),
    "tar": make_tar,
}


@pytest.fixture
def parquet(tmp_path):
    duckdb.sql("SELECT 1 AS session, unnest(['a', 'b']) AS item").write_parquet(str(tmp_path / "source"))
    return (tmp_path / "source").read_bytes()


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compression_is_identified_by_content(write, parquet, name):
    for content in (LOG, parquet):
        assert read_sessions(write(COMPRESSORS[name](content), "download")).to_lists() == [["a", "b"]]
    with pytest.raises(InputError, match="damaged or cut short"):
        read_sessions(write(COMPRESSORS[name](LOG)[:-25], "download"))


@pytest.mark.parametrize("name", ["000000_0", "x.parquet.gzip"])
def test_parquet_is_identified_by_content(write, parquet, name):
    assert read_sessions(write(parquet, name)).to_lists() == [["a", "b"]]


def test_archive_member_is_chosen_by_path(write):
    path = write(make_zip({"train.csv": LOG, "test.csv": "session,item\n2,c\n"}), "data.zip")
    with pytest.raises(InputError, match=r"holds 'test.csv', 'train.csv'; choose one, as in '.*data.zip/test.csv'"):
        read_sessions(path)
    assert read_sessions(path / "test.csv").to_lists() == [["c"]]
    with pytest.raises(InputError, match="no such file"):
        read_sessions(write(LOG) / "test.csv")


def test_archive_shards_are_joined(write):
    path = write(make_zip({"day-10.csv": "session,item\n1,c\n", "day-9.csv": LOG}), "data.zip")
    assert read_sessions(path).to_lists() == [["a", "b", "c"]]


def test_workbook_sheet_is_chosen_by_columns(write):
    pytest.importorskip("python_calamine")
    clicks = [["Export"], ["session", "item"], [1, "007"], [1, 8]]
    sheets = {"Notes": [["Read me"]], "Items": [["item", "brand"], ["007", "x"]], "March": clicks}
    path = write(make_workbook(sheets), "shop.ods")
    assert read_sessions(path).to_lists() == [["007", "8"]]
    assert read_attributes(path).leaves == [("brand", "x")]
    write(make_workbook(sheets | {"April": [*clicks, [1, 12345678901234567]]}), "shop.ods")
    with pytest.raises(InputError, match=r"choose one, as in '.*shop.ods/March'"):
        read_sessions(path)
    with pytest.raises(InputError, match=r"shop.ods/April, row 5: .*rounded"):
        read_sessions(path / "April")


@pytest.mark.parametrize("template", ["dt=2024-03-{day:02}", "year=2024/month=3/day={day}"])
@pytest.mark.parametrize("pattern", ["", "**/*.csv"])
def test_partition_directories_give_the_date(write, tmp_path, template, pattern):
    for day in (20, 1):
        write(f"session,item\n{day},a\n{day},b\n", f"log/{template.format(day=day)}/part-0.csv")
    write("", "log/_SUCCESS")
    assert read_sessions(tmp_path / "log" / pattern).times.tolist() == [1709251200] * 2 + [1710892800] * 2


def test_directory_of_different_tables_is_rejected(write, tmp_path):
    write(LOG, "train.csv")
    write(LOG, "test.csv")
    with pytest.raises(InputError, match="give a file or a pattern"):
        read_sessions(tmp_path)


def test_pattern_may_match_more_files_than_stay_open(write, tmp_path):
    items = list(map(str, range(MAX_UNLINKED_FILES + 2)))
    for item in items:
        write(f"session,item\n1,{item}\n", f"{item}.csv")
    assert read_sessions(tmp_path / "*.csv").to_lists() == [items]


@pytest.mark.skipif(sys.platform != "linux", reason="copies are unlinked only on Linux")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_terminated_reader_leaves_no_copy(write, tmp_path, signal_name):
    code = f"""import signal, sys
from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.sources.tables import open_table
with open_table(sys.argv[1], LogOptions()):
    signal.raise_signal(signal.{signal_name})"""
    (scratch := tmp_path / "scratch").mkdir()
    result = subprocess.run([sys.executable, "-c", code, write(LOG)], env=os.environ | {"TMPDIR": str(scratch)})
    assert result.returncode == -getattr(signal, signal_name)
    assert [path for path in scratch.rglob("*") if path.is_file() or signal_name != "SIGKILL"] == []


def test_reading_restores_the_signal_handler(write):
    handler = signal.getsignal(signal.SIGTERM)
    read_sessions(write(LOG))
    assert signal.getsignal(signal.SIGTERM) == handler
