"""Category trees: an item in a category is also in each of that category's ancestors."""

from dataclasses import replace

import numpy as np

from fastsess.data.attributes import Attributes
from fastsess.data.formats import to_column_key
from fastsess.data.packing import concatenate_ranges, lengths_to_offsets
from fastsess.data.readers.options import AttributeOptions
from fastsess.data.readers.schema.columns import find_columns
from fastsess.data.readers.schema.fields import build_id_field
from fastsess.data.readers.sources.tables import open_table
from fastsess.errors import InputError

MAX_TREE_DEPTH = 32


def add_ancestors(attributes: Attributes, options: AttributeOptions) -> Attributes:
    """The tree's first column names the field that it extends, and its second holds each value's parent."""
    tree_options = AttributeOptions(encoding=options.encoding)
    with open_table(options.tree, tree_options) as table:
        columns = find_columns(table, tree_options)
        if len(columns.types) != 2:
            raise InputError(
                f"{options.format_option('tree')} needs a category and a parent column; {columns.format_names()}"
            )
        child, parent = columns.types
        child_sql, parent_sql = (build_id_field(columns, name, "category").sql for name in (child, parent))
        edges = table.database.fetch_rows(
            f"SELECT DISTINCT ({child_sql})::VARCHAR, ({parent_sql})::VARCHAR FROM records"
        )
    parent_by_category = dict(edges)
    if attributes.unfiltered is not None:  # a category that is unique to its item still has shared ancestors
        tree_fields = {field for field in attributes.unfiltered.parents if _get_stem(field) == _get_stem(child)}
        selected = attributes.unfiltered.select_fields({*attributes.parents, *tree_fields})
        attributes = replace(selected, detected_schema=attributes.detected_schema, content=attributes.content)
    if len(parent_by_category) < len(edges):
        raise InputError(f"{table.name} gives a category more than one parent")
    leaves, counts = list(attributes.leaves), []
    for field, value in attributes.leaves:
        ancestors = _list_ancestors(value, parent_by_category) if _get_stem(field) == _get_stem(child) else []
        leaves += [(f"{field} level {level}", ancestor) for level, ancestor in enumerate(ancestors, 1)]
        counts.append(len(ancestors))
    if not any(counts):
        raise InputError(f"no value of an attribute called {child!r} has a parent in {table.name}")
    items, _, item_leaves = attributes.triples.T
    added = np.array(counts)[item_leaves]
    added_leaves = concatenate_ranges(len(counts) + lengths_to_offsets(np.array(counts))[item_leaves], added)
    extended = Attributes.from_pairs(
        attributes.item_ids, leaves, np.append(items, np.repeat(items, added)), np.append(item_leaves, added_leaves)
    )
    detected_schema = attributes.detected_schema | {"tree": f"{max(counts)} levels above {child}"}
    return replace(extended, detected_schema=detected_schema, content=attributes.content)


def _get_stem(name: str) -> str:
    return to_column_key(name).removesuffix("id")


def _list_ancestors(category: str, parent_by_category: dict[str, str | None]) -> list[str]:
    """Return the ancestors of `category`, root first."""
    path = [category]
    while (parent := parent_by_category.get(path[-1])) not in (None, path[-1]):
        path.append(str(parent))
        if len(path) > MAX_TREE_DEPTH:
            raise InputError(f"category {category!r} lies on a cycle, or over {MAX_TREE_DEPTH} levels deep")
    return path[:0:-1]
