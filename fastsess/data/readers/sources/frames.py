"""pandas, polars and Arrow frames as objects that DuckDB can scan repeatedly. None of the three is imported here."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_NATIVE_KINDS = "biufMm"


def is_frame(source: Any) -> bool:
    """Return whether `source` is a data frame or an Arrow table. A pandas Series is neither."""
    return any(hasattr(type(source), attribute) for attribute in ("columns", "schema"))


def prepare_frame(frame: Any) -> Any:
    if hasattr(frame, "read_all"):  # an Arrow stream
        return frame.read_all()
    if hasattr(frame, "reset_index"):
        return _prepare_pandas(frame)
    if hasattr(frame, "collect_schema"):  # polars
        frame = frame if hasattr(frame, "height") else frame.collect()
        unsupported = {name: str for name, dtype in frame.schema.items() if str(dtype).endswith(("Int128", "Null"))}
        objects = [name for name, dtype in frame.schema.items() if dtype.is_object()]
        return _ArrowStream(frame.drop(objects).cast(unsupported))
    return frame


@dataclass(frozen=True)
class _ArrowStream:
    """Exposes only the Arrow C stream interface, since DuckDB's own route for polars needs pyarrow."""

    frame: Any

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.frame.__arrow_c_stream__(requested_schema)


def _prepare_pandas(frame: Any) -> Any:
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame.copy(deep=False)
    for index in range(frame.shape[1]):
        column = frame.iloc[:, index]
        if (converted := _convert_column(column)) is not column:
            frame.isetitem(index, converted)
    return frame


def _convert_column(column: Any) -> Any:
    """Cast to a dtype that DuckDB supports. It rejects a frame for one unsupported column."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(dtype, pandas.SparseDtype):
        return _convert_column(column.sparse.to_dense())
    if isinstance(dtype, pandas.CategoricalDtype):
        is_text = pandas.api.types.infer_dtype(dtype.categories) == "string"
        return column if is_text else _convert_column(column.astype(object))
    if isinstance(dtype, pandas.StringDtype | pandas.ArrowDtype) or dtype.kind in _NATIVE_KINDS:
        return column
    inferred_type, values = pandas.api.types.infer_dtype(column), column.dropna()
    if inferred_type == "integer" and -(2**63) <= values.min() <= values.max() < 2**63:
        return column.astype("Int64")
    if inferred_type in ("string", "empty"):
        return column.astype("string")
    is_nested = all(isinstance(value, list | tuple | dict | np.ndarray) for value in values)
    if is_nested or inferred_type in ("floating", "decimal", "boolean", "datetime", "date", "time"):
        return column
    return column.astype(object).map(_format_value, na_action="ignore").astype("string")


def _format_value(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)
