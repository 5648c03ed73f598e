"""A private DuckDB connection, and SQL quoting of user-supplied names and values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import duckdb

from fastsess.data.readers.scratch import Scratch, open_scratch
from fastsess.errors import InputError

MEMORY_LIMIT = "2GB"  # beyond this DuckDB spills to the scratch directory
MAX_THREADS = 8  # per-thread buffers count toward MEMORY_LIMIT
MAX_REDUCED_MEGABYTES, MAX_REDUCED_THREADS = 1024, 2  # under `Database.reduce_memory`
INTEGER_TYPES = {
    f"{sign}{size}" for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")
}
FLOAT_TYPES = {"float": 2**24, "double": 2**53, "decimal": 2**63 - 1}  # the largest integer that each holds exactly


@dataclass
class Database:
    connection: duckdb.DuckDBPyConnection
    scratch: Scratch  # removed when the database closes
    _reduced_megabytes: int | None = None

    def reduce_memory(self, megabytes: int) -> None:
        """Spill beyond `megabytes`. A statement that cannot run within them doubles them, up to `MEMORY_LIMIT`."""
        self.execute(
            f"SET threads = {min(self.get_thread_count(), MAX_REDUCED_THREADS)}; "
            "SET enable_external_file_cache = false; "
            # The limit does not cover freed memory that the allocator retains.
            "SET allocator_flush_threshold = '16MB'; SET allocator_bulk_deallocation_flush_threshold = '16MB'"
        )
        self._set_memory_limit(megabytes)

    def get_thread_count(self) -> int:
        return self.fetch_row("SELECT current_setting('threads')")[0]

    def execute(self, statements: str) -> None:
        self._run(lambda: self.connection.execute(statements))

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self._run(lambda: self.connection.execute(query).fetchall())

    def fetch_row(self, query: str) -> tuple[Any, ...]:
        return self.fetch_rows(query)[0]

    def fetch_arrays(self, query: str) -> dict[str, Any]:
        return self._run(lambda: self.connection.execute(query).fetchnumpy())

    def get_column_types(self, query: str) -> dict[str, Any]:
        relation = self.connection.sql(query)
        return dict(zip(relation.columns, relation.types, strict=True))

    def _run[Result](self, run_statement: Callable[[], Result]) -> Result:
        while self._reduced_megabytes is not None:
            with suppress(duckdb.OutOfMemoryException):
                return run_statement()
            self._set_memory_limit(2 * self._reduced_megabytes)
        return run_statement()

    def _set_memory_limit(self, megabytes: int) -> None:
        self._reduced_megabytes = megabytes if megabytes <= MAX_REDUCED_MEGABYTES else None
        limit = MEMORY_LIMIT if self._reduced_megabytes is None else f"{megabytes}MB"
        with suppress(duckdb.OutOfMemoryException):  # if pinned blocks exceed it, the previous limit stays
            self.connection.execute(f"SET memory_limit = '{limit}'")


@contextmanager
def open_database() -> Iterator[Database]:
    with open_scratch() as scratch:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            # Joins are written with the small table on the right; estimates after a filter would swap them.
            # in_clause would turn a test against a list into a join, which does not keep the rows in file order.
            "disabled_optimizers": "join_order,build_side_probe_side,in_clause",
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": str(scratch.directory / "spill"),
        }
        with duckdb.connect(config=settings) as connection:
            database = Database(connection, scratch)
            threads = min(database.get_thread_count(), MAX_THREADS)
            connection.execute(f"SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET threads = {threads}")
            try:
                yield database
            except RuntimeError as error:
                if str(error) != "Query interrupted":  # which is how DuckDB reports Ctrl-C
                    raise
                connection.interrupt()
                raise KeyboardInterrupt from None


def quote_name(name: str) -> str:
    return '"' + _validate_text(name).replace('"', '""') + '"'


def quote_text(text: object) -> str:
    return "'" + _validate_text(str(text)).replace("'", "''") + "'"


def quote_list(texts: Any) -> str:
    return f"[{', '.join(map(quote_text, texts))}]"


def build_integer_sql(column: str, type_id: str) -> str:
    """A column of one of `FLOAT_TYPES` as BIGINT, or NULL where that would not be exact."""
    return f"CASE WHEN {column} = trunc({column}) AND abs({column}) <= {FLOAT_TYPES[type_id]} THEN {column}::BIGINT END"


def build_trim_sql(text: str) -> str:
    """`trim(text)`. Skipping the call for ASCII text with no padding makes it several times faster."""
    is_trimmed = f"{text} >= '!' AND NOT ends_with({text}, ' ') AND strlen({text}) = length({text})"
    return f"CASE WHEN {is_trimmed} THEN {text} ELSE trim({text}) END"


def format_cause(error: duckdb.Error) -> str:
    """Return the first line of DuckDB's message, without hints about settings that fastsess does not expose."""
    return str(error).split("\n")[0].split(" Try ")[0].strip()[:300]


def _validate_text(text: str) -> str:
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise InputError(f"{text!r} is not valid text")
    return text
