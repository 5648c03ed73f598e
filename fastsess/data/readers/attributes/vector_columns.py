"""Pretrained item vectors in a table: a column of lists, or a column for each dimension."""

import re
from collections import Counter, defaultdict

import numpy as np

from fastsess.data.content import SUPPLIED_VECTORS, normalize_vectors, scatter_content
from fastsess.data.formats import MISSING_VALUES
from fastsess.data.ids import factorize_ids
from fastsess.data.readers.attributes.vectors import VectorTable, build_vector_table
from fastsess.data.readers.database import quote_list, quote_name, quote_text
from fastsess.data.readers.schema.columns import Columns
from fastsess.data.readers.sources.paths import compute_natural_key

MIN_DETECTED_DIMENSIONS = 16  # a shorter list of numbers, such as shoe sizes, is a multi-valued attribute
_BRACKETS, _SEPARATOR = "[]{}() \n", r"[\s,;|]+"
_ELEMENT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|null)|\.\.\.", re.IGNORECASE)


def detect_vector_columns(columns: Columns, names: list[str]) -> list[str]:
    """Return those of `names` whose cells are long lists of fractions, nearly all of one length."""
    names = [name for name in names if not columns.is_number(name)]
    if not names:
        return []
    selected = ", ".join(
        f"arg_max({text}, strlen({text}))" for text in (f"{quote_name(name)}::VARCHAR" for name in names)
    )
    longest_values = columns.table.database.fetch_row(f"SELECT {selected} FROM head")

    def has_constant_length(name: str) -> bool:
        lengths = columns.sample_values(f"nullif(len({build_list_sql(columns, name, quote_name(name))}), 0)")
        return Counter(lengths).most_common(1)[0][1] >= 0.9 * len(lengths)

    return [
        name
        for name, text in zip(names, longest_values, strict=True)
        if text and _is_vector_text(text) and has_constant_length(name)
    ]


def select_dimension_columns(names: list[str]) -> list[str]:
    """Return the largest numbered series, such as d0, d1, …, or else all `names`. Column order does not matter."""
    series = defaultdict(list)
    for name in names:
        series[re.sub(r"\d+", "0", name)].append(name)
    largest = max(series.values(), key=len, default=[])
    return sorted(largest if len(largest) > 1 else names, key=compute_natural_key)


def build_list_sql(columns: Columns, name: str, column: str) -> str:
    """Return SQL for a cell of the column `name` as FLOAT[], with NaN for an invalid element. `column` is its SQL."""
    if not columns.is_list(name):  # JSON, PostgreSQL or NumPy notation
        text = f"trim({column}::VARCHAR, {quote_text(_BRACKETS)})"
        is_missing = f"list_contains({quote_list(['', *sorted(MISSING_VALUES)])}, {text})"
        column = f"CASE WHEN NOT {is_missing} THEN regexp_split_to_array({text}, {quote_text(_SEPARATOR)}) END"
    return f"list_transform({column}, lambda element: {build_element_sql('element')})"


def build_element_sql(value: str) -> str:
    return f"coalesce(try_cast({value} AS FLOAT), 'NaN'::FLOAT)"


def fetch_vectors(columns: Columns, rows: str, lists: dict[str, str]) -> VectorTable:
    """Concatenate vectors in the order of their names. `lists` maps each name to SQL over the query `rows`."""
    tables = []
    for name in sorted(lists):
        arrays = columns.table.database.fetch_arrays(
            f"FROM (SELECT item, {lists[name]} AS vector FROM ({rows})) WHERE len(vector) > 0"
        )
        source_name = f"column {name!r} of {columns.table.name}" if name else columns.table.name
        tables.append(build_vector_table(arrays["item"].tolist(), arrays["vector"], source_name))
    if len(tables) == 1:
        return tables[0]
    indices, item_ids = factorize_ids([item for table in tables for item in table.item_ids])
    table_indices = np.split(indices, np.cumsum([len(table.item_ids) for table in tables])[:-1])
    aligned = [
        scatter_content([({SUPPLIED_VECTORS: table.vectors}, row_indices)], len(item_ids))[SUPPLIED_VECTORS]
        for table, row_indices in zip(tables, table_indices, strict=True)
    ]
    return VectorTable(item_ids, normalize_vectors(np.hstack(aligned)))


def _is_vector_text(text: str) -> bool:
    elements = [element.strip("'\"") for element in re.split(_SEPARATOR, text.strip(_BRACKETS))]
    is_long = len(elements) >= MIN_DETECTED_DIMENSIONS or ("..." in elements and len(elements) > 1)  # NumPy abbreviates
    return is_long and "." in text and all(map(_ELEMENT.fullmatch, elements))
