"""`write_recommendations` writes in chunks, and atomically."""

import re
import tracemalloc

import pytest

from fastsess.inference import streaming
from tests.helpers import get_dataset, get_fitted_model, run_cli

duckdb = pytest.importorskip("duckdb")


@pytest.mark.parametrize("suffix", ["parquet", "csv", "csv.gz", "tsv"])
def test_chunked_file_equals_single_table(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_ROW_COUNT", 6)
    model, sessions = get_fitted_model(), [*get_dataset()[1].to_lists()[:4], ["unknown"]]
    candidates = [[], [], model.item_ids[:2], None, None]  # the first chunk has no rows
    directory = tmp_path / "day=1"
    directory.mkdir()
    actual, expected = directory / f"actual.{suffix}", tmp_path / f"expected.{suffix}"
    assert model.write_recommendations(sessions, actual, 3, candidates=candidates, explain=True) == (5, 1)
    model.recommend(sessions, 3, candidates=candidates, explain=True).write(expected)
    assert list(directory.iterdir()) == [actual]
    actual_rows, expected_rows = (
        duckdb.sql(f"FROM '{path}'").fetchall() for path in (actual.rename(tmp_path / actual.name), expected)
    )
    assert len(actual_rows) == 8 and actual_rows == [pytest.approx(row, abs=1e-5) for row in expected_rows]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_log_read_in_chunks_gives_same_rows_and_messages(suffix, tmp_path, monkeypatch):
    get_fitted_model().save(tmp_path / "model")
    ids = get_fitted_model().item_ids
    # Users 0 and 1, the first chunk, have no view. Each user has two sessions, and the rows are interleaved.
    rows = [
        f"u{row % 7},{ids[row]},{1_700_000_000 + row + 9000 * (row > 20)},{'view' if row % 7 > 1 else 'cart'}"
        for row in range(42)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time,event", *rows, "u3,,1700000000,view"]))
    output_path = tmp_path / f"next.{suffix}"
    arguments = ["--sessions", tmp_path / "log.csv", "--events", "view", "--skip-bad-rows", "--out", output_path]

    def run_command():
        status, _, stderr = run_cli("recommend", tmp_path / "model", *arguments, "-k", 3)
        assert status == 0, stderr
        return duckdb.sql(f"SELECT session, rank, item FROM '{output_path}' ORDER BY ALL").fetchall(), {
            *stderr.split("\n")
        }

    expected = run_command()
    monkeypatch.setattr(streaming, "CHUNK_SESSION_COUNT", 2)
    chunks = streaming.iter_input_chunks(tmp_path / "log.csv", {}, None, skip_bad_rows=True)
    assert [len(sessions) for sessions, _ in chunks] == [4, 4, 4, 2]
    assert run_command() == expected and len(expected[0]) == 30


def test_reduced_memory_limit_spills_and_grows_only_if_needed():
    from fastsess.data.readers.database import open_database

    with open_database() as database:
        database.reduce_memory(32)
        database.execute("CREATE TABLE numbers AS SELECT hash(range) AS number FROM range(6_000_000)")  # 48 MB
        query = "SELECT sum(memory_usage_bytes), current_setting('memory_limit') FROM duckdb_memory()"
        used_bytes, limit = database.fetch_row(query)
        assert used_bytes <= 32e6 and limit == "30.5 MiB"
        assert database.fetch_row("SELECT len(list(number)) FROM numbers") == (6_000_000,)  # a list cannot spill
        assert database.fetch_row(query)[1] != limit


def test_interruption_preserves_previous_file(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_ROW_COUNT", 20)
    run_requests = streaming.run_requests

    def interrupt_second_chunk(model, requests):
        if requests[0].session_ids[0] > 0:
            raise KeyboardInterrupt
        return run_requests(model, requests)

    monkeypatch.setattr(streaming, "run_requests", interrupt_second_chunk)
    (path := tmp_path / "next.parquet").write_text("previous")
    with pytest.raises(KeyboardInterrupt):
        get_fitted_model().write_recommendations([["item-1"]] * 2, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


def test_result_memory_is_independent_of_session_count(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_ROW_COUNT", 20_000)

    def measure_peak_bytes(session_count):
        tracemalloc.start()
        try:
            get_fitted_model().write_recommendations([["item-1"]] * session_count, tmp_path / "next.parquet", 50)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    get_fitted_model().write_recommendations([["item-1"]], tmp_path / "next.parquet")  # imports and caches
    assert measure_peak_bytes(4000) < 1.5 * measure_peak_bytes(800)


def test_progress_bar_is_shown_on_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    get_fitted_model().write_recommendations([["item-1"]] * 3, tmp_path / "next.csv")
    assert re.search("3 sessions.*100%", capsys.readouterr().err)
