"""DuckDB's scan of delimited text, and the quoting convention under which that scan loses no rows."""

from dataclasses import replace

import duckdb

from fastsess.data.readers.database import Database, quote_list, quote_text
from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.sources.containers import TableFile
from fastsess.data.readers.sources.delimited import MAX_LINE_LENGTH, CsvDialect
from fastsess.errors import InputError

_QUOTE_AND_ESCAPE = {"double": ('"', '"'), "backslash": ('"', "\\"), "none": ("", "")}


def build_csv_scan(dialect: CsvDialect, paths: list[str]) -> str:
    """Return a `read_csv` call whose columns are VARCHAR and named c0, c1, ..."""
    types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(dialect.names)))
    quote, escape = map(quote_text, _QUOTE_AND_ESCAPE[dialect.quoting])
    return (
        f"read_csv({quote_list(paths)}, auto_detect = false, header = false, columns = {{{types}}}, "
        f"skip = {dialect.skipped_lines}, delim = {quote_text(dialect.delimiter)}, quote = {quote}, escape = {escape}, "
        f"new_line = '\\n', max_line_size = {MAX_LINE_LENGTH}, hive_partitioning = false)"
    )


def resolve_quoting(database: Database, file: TableFile, dialect: CsvDialect, options: LogOptions) -> CsvDialect:
    """Scans the file under each convention that its quotes allow. Files with regular quotes are not scanned."""
    if options.quoting and file.format != "workbook":
        return replace(dialect, quoting=options.quoting)
    allows_literal_quotes = dialect.delimiter not in (",", ";")  # TSV and its like are often written with no quoting
    is_irregular = file.text.has_unpaired_quotes or file.text.has_backslash_quotes
    if dialect.quoting == "none" or not (is_irregular or (allows_literal_quotes and file.text.has_quotes)):
        return dialect
    conventions = ["double", *["backslash"] * file.text.has_backslash_quotes, *["none"] * allows_literal_quotes]
    merges_rows = False
    for quoting in conventions:
        candidate = replace(dialect, quoting=quoting)
        try:
            if not _merges_rows(database, file, candidate):
                return candidate
            merges_rows = True
        except duckdb.InvalidInputException:
            continue
    if merges_rows:
        lines = (line for line, fields in dialect.iterate_records(file.path) if not fields or "\n" in "".join(fields))
        raise InputError(
            f"{file.name}, line {next(lines, 1)}: a quote opens a field that encloses lines shaped like rows; set "
            f"{options.format_option('quoting')} to none if they are rows, or to double if they are one field's text"
        )
    # No convention fits. The scan will fail and name the line, which should be the first that every one rejects.
    return replace(dialect, quoting="backslash") if file.text.has_backslash_quotes else dialect


def _merges_rows(database: Database, file: TableFile, dialect: CsvDialect) -> bool:
    """Whether most fields with line breaks consist of complete rows, as between two stray quotes."""
    width, delimiter = len(dialect.names), quote_text(dialect.delimiter)
    fields = ", ".join(
        f"CASE WHEN contains(c{index}, chr(10)) "
        f"THEN repeat({delimiter}, {index}) || c{index} || repeat({delimiter}, {width - 1 - index}) END"
        for index in range(width)
    )
    # A comma before a space is prose, unless the file puts a space after its delimiters too.
    separators = "replace(line, ', ', '')" if dialect.delimiter == "," and not dialect.is_spaced else "line"
    is_row = f"len(string_split({separators}, {delimiter})) BETWEEN {width} AND {width + 1}"
    (fraction,) = database.fetch_row(
        f"SELECT avg(list_bool_and(list_transform(lines, lambda line: {is_row}))::INTEGER) "
        rf"FROM (SELECT regexp_split_to_array(coalesce({fields}), '\n+') AS lines "
        f"FROM {build_csv_scan(dialect, [str(file.path)])}) WHERE lines NOT NULL"
    )
    return fraction is not None and fraction >= 0.5
