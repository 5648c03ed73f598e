"""Two-level item attributes: a parent is a field, and a leaf is a (field, value) pair."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from fastsess.data.content import (
    NUMBERS,
    VECTORS,
    WORDS,
    Content,
    ContentKey,
    average_numbers,
    find_encodable_items,
    find_present_rows,
    hash_words,
    scatter_content,
)
from fastsess.data.formats import to_column_key
from fastsess.data.ids import Ids, Indices, factorize_ids, format_id, to_id_array, to_python_id
from fastsess.data.text_models import encode_texts
from fastsess.errors import InputError

Leaf = tuple[str, str]
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_CASE_SENSITIVE_FIELD = re.compile(r"(?i:(^|[\W_])(id|code|key))$|[a-z](Id|ID|Code|Key)$")


def compute_leaf_key(leaf: Leaf) -> Leaf:
    """Return a key that ignores letter case, spacing, Unicode form and a final period, except in id fields."""
    parent, value = leaf
    if _CASE_SENSITIVE_FIELD.search(parent):
        return leaf
    return parent, " ".join(normalize("NFKC", value).casefold().split()).removesuffix(".")


@dataclass(frozen=True, eq=False, repr=False)
class Attributes:
    """Item attributes as (item, parent, leaf) triples, as `read_attributes` returns them.

    Attributes:
        item_ids: [items] original ids.
        parents: Sorted field names.
        leaves: Sorted (field, value) pairs.
        triples: [n, 3] int64 indices into `item_ids`, `parents` and `leaves`.
        content: Numbers, words and vectors: an array with one row per item for each (kind, name).

    Example:
        >>> read_attributes({"a": {"color": "red"}, "b": {"color": "blue"}}).triples.tolist()
        [[0, 0, 1], [1, 0, 0]]
    """

    item_ids: Ids  # [items] original ids, distinct as text
    parents: list[str]  # field names, sorted
    leaves: list[Leaf]  # sorted
    triples: Indices  # [n, 3] distinct (item, parent, leaf) indices, sorted
    detected_schema: dict[str, str] = field(default_factory=dict)  # how the source was read
    unfiltered: Attributes | None = None  # with the fields that were left out as unique to each item
    content: Content = field(default_factory=dict)

    def __repr__(self) -> str:
        counts = f"{len(self.item_ids):,} items, {len(self.parents):,} parents, {len(self.leaves):,} leaves"
        return f"Attributes({', '.join([counts, *map(ContentKey.describe, self.content)])})"

    def list_fields(self) -> list[str]:
        """Return the parents, followed by the content, such as "title (words)".

        Example:
            >>> read_attributes({"a": {"price": 9.5}}).list_fields()
            ['price', 'price (numbers)']
        """
        return [*self.parents, *map(ContentKey.describe, self.content)]

    def find_described_items(self) -> NDArray[np.bool_]:
        """Return a mask [items] of the items with a leaf or with content."""
        masks = [find_present_rows(key, array) for key, array in self.content.items()]
        return np.any([np.bincount(self.triples[:, 0], minlength=len(self.item_ids)) > 0, *masks], axis=0)

    @classmethod
    def from_pairs(cls, item_ids: Ids, leaves: Sequence[Leaf], items: Indices, item_leaves: Indices) -> Attributes:
        """Item `items[n]` has `leaves[item_leaves[n]]`. Duplicate pairs and unused leaves are dropped."""
        used_leaves = np.flatnonzero(np.bincount(item_leaves, minlength=len(leaves))).tolist()
        selected = sorted({leaves[index] for index in used_leaves})
        parents = sorted({parent for parent, _ in selected})
        leaf_indices = {leaf: index for index, leaf in enumerate(selected)}
        parent_indices = {parent: index for index, parent in enumerate(parents)}
        new_leaf = np.array([leaf_indices.get(leaf, -1) for leaf in leaves], np.int64)
        parent_of_leaf = np.array([parent_indices[parent] for parent, _ in selected], np.int64)
        item, leaf = np.divmod(np.unique(items * len(selected) + new_leaf[item_leaves]), max(len(selected), 1))
        return cls(item_ids, parents, selected, np.stack([item, parent_of_leaf[leaf], leaf], axis=1))

    def for_items(self, item_ids: Sequence[object] | Ids) -> Attributes:
        """Select and reorder items. Unused parents and leaves are dropped.

        Args:
            item_ids: The result's `item_ids`, distinct as text. An item without attributes gets no triples.

        Raises:
            InputError: If `item_ids` has duplicates, or none of them has an attribute.

        Example:
            >>> read_attributes({"a": {"color": "red"}, "b": {"color": "blue"}}).for_items(["b", "c"]).leaves
            [('color', 'blue')]
        """
        if self.unfiltered is not None and not self.leaves and not self.content:
            raise InputError(
                f"each of the attributes {self.unfiltered.parents} has a different value for nearly every item; "
                "to use one anyway, name it with --items-columns (columns= in Python)"
            )
        requested_ids = to_id_array([to_python_id(item) for item in item_ids])
        index_by_id = {format_id(item): index for index, item in enumerate(requested_ids)}
        if len(index_by_id) < len(requested_ids):
            raise InputError("the item ids must be distinct as text")
        indices = np.array([index_by_id.get(format_id(item), -1) for item in self.item_ids], np.int64)
        items, content = indices[self.triples[:, 0]], scatter_content([(self.content, indices)], len(requested_ids))
        matched = items >= 0
        if not matched.any() and not content:
            raise InputError(
                "no attribute row matches a clicked item: the attributes have ids such as "
                f"{self.item_ids[:3].tolist()} and the clicks have {requested_ids[:3].tolist()}"
            )
        selected = Attributes.from_pairs(requested_ids, self.leaves, items[matched], self.triples[matched, 2])
        return replace(selected, content=content)

    def select_fields(self, fields: Collection[str]) -> Attributes:
        items, _, leaves = self.triples[
            np.array([parent in fields for parent in self.parents], bool)[self.triples[:, 1]]
        ].T
        return replace(Attributes.from_pairs(self.item_ids, self.leaves, items, leaves), content=self.content)

    def derive_content(self, keys: Collection[ContentKey]) -> Content:
        """Compute `keys` from the leaves. A text model reads the fields of all WORDS keys.

        A key that no leaf gives a value for is omitted.
        """
        content: Content = {}
        text_fields = [key.name for key in keys if key.kind == WORDS and key.name in self.parents]
        for key in keys:
            if key in self.content:
                content[key] = self.content[key]
            elif key.kind == NUMBERS and key.name in self.parents:  # integers, which the reader took for codes
                numbers = [
                    float(value) if parent == key.name and _INTEGER.fullmatch(value) else np.nan
                    for parent, value in self.leaves
                ]
                items, _, leaves = self.triples.T
                content[key] = average_numbers(items, np.array(numbers)[leaves], len(self.item_ids))
            elif key.kind == WORDS and key.name in self.parents:
                content[key] = hash_words(self._join_values([key.name]))
            elif key.kind == VECTORS and key.name and text_fields:
                content[key] = encode_texts(key.name, self._join_values(text_fields))
        return content

    def _join_values(self, fields: Collection[str]) -> list[str]:
        """Return one text per item. Short values come first, so that truncation spares a title."""
        values: list[list[str]] = [[] for _ in self.item_ids]
        is_selected = np.array([parent in fields for parent in self.parents], bool)[self.triples[:, 1]]
        for item, _, leaf in self.triples[is_selected].tolist():
            values[item].append(self.leaves[leaf][1])
        return [". ".join(sorted(item_values, key=len)) for item_values in values]

    def align_with(self, reference: Attributes) -> Attributes:
        """These attributes with fields and values spelled as in `reference`, and with every field that it has.

        A batch of new items may have no two in one category, which must not make that field look like a title.
        Likewise, a field that is text or a number in `reference` is one here, and its text model encodes the text.
        """
        source = self.unfiltered or self
        content_fields = {key.name for key in reference.content if key.kind != VECTORS}
        reference_fields = [*sorted(content_fields), *reference.parents]
        by_key = {to_column_key(name): name for name in reference_fields}
        names = {
            name: name if name in reference_fields else by_key.get(to_column_key(name), name)
            for name in (*source.parents, *(key.name for key in self.content))
        }
        exact_leaves = set(reference.leaves)
        spellings = {compute_leaf_key(leaf): leaf for leaf in reference.leaves}
        renamed = [(names[parent], value) for parent, value in source.leaves]
        leaves = [leaf if leaf in exact_leaves else spellings.get(compute_leaf_key(leaf), leaf) for leaf in renamed]
        aligned = Attributes.from_pairs(source.item_ids, leaves, source.triples[:, 0], source.triples[:, 2])
        content = {
            key if key.kind == VECTORS else ContentKey(key.kind, names[key.name]): array
            for key, array in self.content.items()
        }
        content |= replace(aligned, content=content).derive_content(reference.content)
        new_fields = {names[parent] for parent in self.parents} - content_fields
        return replace(aligned, content=content).select_fields({*reference.parents, *new_fields})

    def select_cold_items(self, reference: Attributes) -> Attributes | None:
        """Return the items absent from `reference`, restricted to its leaves and content, or None.

        The triples use the indices of `reference`.
        """
        reference_ids, leaf_indices = (
            set(map(format_id, reference.item_ids)),
            {leaf: n for n, leaf in enumerate(reference.leaves)},
        )
        is_new = np.array([format_id(item) not in reference_ids for item in self.item_ids], bool)
        reference_leaf = np.array([leaf_indices.get(leaf, -1) for leaf in self.leaves], np.int64)
        item, leaf = self.triples[:, 0], reference_leaf[self.triples[:, 2]]
        selected = is_new[item] & (leaf >= 0)
        is_cold = is_new & find_encodable_items(self.content, reference.content, len(is_new))
        is_cold[item[selected]] = True
        if not is_cold.any():
            return None
        parent_of_leaf = np.zeros(len(reference.leaves), np.int64)
        parent_of_leaf[reference.triples[:, 2]] = reference.triples[:, 1]
        indices = np.where(is_cold, is_cold.cumsum() - 1, -1)
        triples = np.stack([indices[item[selected]], parent_of_leaf[leaf[selected]], leaf[selected]], axis=1)
        content = scatter_content([(self.content, indices)], int(is_cold.sum()))
        return Attributes(self.item_ids[is_cold], reference.parents, reference.leaves, triples, content=content)

    def merge_with(self, newer: Attributes) -> Attributes:
        """These items and then the new ones. An item with rows in `newer` loses all its older rows.

        It keeps a number, a text or a vector that `newer` does not replace.
        """
        newer = newer.align_with(self)
        indices, item_ids = factorize_ids([*self.item_ids, *newer.item_ids])
        older_indices, newer_indices = np.split(indices, [len(self.item_ids)])
        content = scatter_content([(self.content, older_indices), (newer.content, newer_indices)], len(item_ids))
        newer_items = newer_indices[newer.triples[:, 0]]
        older = self.triples[~np.isin(self.triples[:, 0], newer_items)]
        items = np.concatenate([older[:, 0], newer_items])
        leaves = np.concatenate([older[:, 2], newer.triples[:, 2] + len(self.leaves)])
        return replace(Attributes.from_pairs(item_ids, self.leaves + newer.leaves, items, leaves), content=content)
