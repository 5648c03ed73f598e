"""An inverted index from attribute values to items, for filters and caps."""

from typing import Any

import numpy as np

from fastsess.data.attributes import Attributes, compute_leaf_key
from fastsess.data.catalogue import IdMap
from fastsess.data.ids import Indices, format_id
from fastsess.data.packing import lengths_to_offsets
from fastsess.errors import InputError


class AttributeIndex:
    """A leaf is a (field, value) pair. Items are indices of `id_map`; the attributes of other items are ignored."""

    def __init__(self, attributes: Attributes, id_map: IdMap) -> None:
        attributes = attributes.unfiltered or attributes
        if not attributes.leaves:
            raise InputError(
                f"filters need categorical attributes, and there are only {attributes.list_fields()}: "
                "pass --filter-attributes FILE, or call set_filter_attributes()"
            )
        items = id_map.get_indices(attributes.item_ids)[attributes.triples[:, 0]]
        is_known = items >= 0
        if not is_known.any():
            raise InputError(
                f"no attribute row matches an item of the model: the attributes have ids such as "
                f"{attributes.item_ids[:3].tolist()}, and the model has {id_map.ids[:3].tolist()}"
            )
        self.fields = attributes.parents
        parent_by_field = {field: parent for parent, field in enumerate(self.fields)}
        self.leaf_parents = np.array([parent_by_field[field] for field, _ in attributes.leaves])
        self._leaf_by_key = {compute_leaf_key(leaf): index for index, leaf in enumerate(attributes.leaves)}
        canonical_leaves = np.array([self._leaf_by_key[compute_leaf_key(leaf)] for leaf in attributes.leaves])
        keys = items[is_known] * len(canonical_leaves) + canonical_leaves[attributes.triples[is_known, 2]]
        keys.sort()
        items, leaves = np.divmod(keys[np.diff(keys, prepend=-1) != 0], len(canonical_leaves))  # each pair once
        self._leaf_items, self._leaf_offsets = _group_by(items, leaves, len(attributes.leaves))
        self.item_leaves, self.item_offsets = _group_by(leaves, items, len(id_map))

    def check_field(self, parameter: str, field: Any) -> None:
        if field not in self.fields:
            raise InputError(f"{parameter} names the unknown attribute field {field!r}; the fields are {self.fields}")

    def find_item_sets(self, field: str, values: list[Any]) -> list[Indices]:
        """Return the items of each distinct known value. Case and spacing are ignored as in `read_attributes`."""
        texts = [str(value) if isinstance(value, bool) else format_id(value) for value in values]
        keys = {compute_leaf_key((field, text)) for text in texts}
        return [self.get_items(self._leaf_by_key[key]) for key in keys if key in self._leaf_by_key]

    def get_items(self, leaf: int) -> Indices:
        return self._leaf_items[self._leaf_offsets[leaf] : self._leaf_offsets[leaf + 1]]


def _group_by(values: Indices, keys: Indices, key_count: int) -> tuple[Indices, Indices]:
    """Return `values` sorted by key, and the offsets [key_count + 1] of each key's segment."""
    return values[np.argsort(keys, kind="stable")], lengths_to_offsets(np.bincount(keys, minlength=key_count))
