"""Attributes from Python mappings and (item, parent, leaf) tuples."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from fastsess.data.attributes import Attributes, Leaf
from fastsess.data.ids import factorize_ids
from fastsess.data.readers.attributes.leaves import build_attributes
from fastsess.data.readers.options import AttributeOptions
from fastsess.errors import InputError


def read_attribute_values(source: Any, options: AttributeOptions) -> Attributes:
    items: list[object] = []
    item_leaves: list[int] = []
    leaves: dict[Leaf, int] = {}
    for item, field, values in _iterate_triples(source):
        for value in values if isinstance(values, list | tuple | set | frozenset | np.ndarray) else [values]:
            if text := _format_value(value):
                items.append(item)
                item_leaves.append(leaves.setdefault((str(field), text), len(leaves)))
    indices, item_ids = factorize_ids(items)
    return build_attributes(item_ids, list(leaves), indices, np.array(item_leaves, np.int64), options)


def _iterate_triples(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping):
        for item, fields in source.items():
            if not isinstance(fields, Mapping):
                raise InputError(f"the attributes of item {item!r} must be a mapping such as {{'colour': 'red'}}")
            yield from ((item, field, values) for field, values in fields.items())
    elif isinstance(source, Iterable):
        for index, row in enumerate(source):
            if isinstance(row, str | bytes | Mapping) or not isinstance(row, Sized) or len(row) != 3:
                raise InputError(f"attribute row {index} is not an (item, parent, leaf) tuple")
            yield row
    else:
        raise InputError(f"cannot read attributes from {type(source).__name__}")


def _format_value(value: object) -> str:
    """Return `value` as text, or "" if it is missing."""
    if isinstance(value, Mapping | list | tuple):
        raise InputError(f"an attribute value must be text, a number or a flat list of them, not {value!r:.60}")
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return "" if value is None else str(value).strip()
