"""Conversion of raw (field, value) pairs to leaves: field selection, missing values, binning and normalization."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from unicodedata import normalize

import numpy as np

from fastsess.data.attributes import Attributes, Leaf, compute_leaf_key
from fastsess.data.content import NUMBERS, VECTORS, WORDS, Content, ContentKey, average_numbers
from fastsess.data.formats import MISSING_VALUES, to_column_key
from fastsess.data.ids import Ids, Indices
from fastsess.data.readers.attributes.binning import compute_bin, extract_number_texts, parse_amounts
from fastsess.data.readers.attributes.text_fields import detect_text_fields
from fastsess.data.readers.numbers import infer_decimal_mark
from fastsess.data.readers.options import AttributeOptions, parse_name_list
from fastsess.errors import InputError

# A field identifies items, rather than describing them, if this fraction of its values belongs to one item each.
UNIQUE_FRACTION = 0.9
MIN_ITEMS_FOR_UNIQUENESS = 20
_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")
_FLOAT_INTEGER = re.compile(r"(-?\d+)\.0+")


def build_attributes(
    item_ids: Ids,
    raw_leaves: list[Leaf],
    items: Indices,
    pairs: Indices,
    options: AttributeOptions,
    *,
    are_fields_selected: bool = False,
) -> Attributes:
    """Item `items[n]` has `raw_leaves[pairs[n]]`. With `are_fields_selected`, `options.columns` is already applied."""
    fields = {field for field, _ in raw_leaves}
    text = set() if options.text == "none" and "none" not in fields else _resolve_fields(fields, "text", options)
    selected = fields if are_fields_selected else (_resolve_fields(fields, "columns", options) or fields) | text
    numeric, categorical = (_resolve_fields(fields, option, options) for option in ("numeric", "categorical"))
    if conflicts := sorted(text & numeric):
        raise InputError(
            f"{options.format_option('text')} and {options.format_option('numeric')} both name {conflicts[0]!r}"
        )
    is_selected = np.array([field in selected for field, _ in raw_leaves], bool)[pairs]
    is_missing = np.array([value in MISSING_VALUES for _, value in raw_leaves], bool)[pairs] & is_selected
    keep = is_selected & ~is_missing
    if not keep.any():
        raise InputError("the attributes hold no values")

    values: dict[str, list[str]] = defaultdict(list)
    for field, value in raw_leaves:
        if value not in MISSING_VALUES:
            values[field].append(value)
    number_texts = {
        field: extract_number_texts(field, values[field], field in numeric)
        for field in sorted(selected - categorical - text)
    }
    marks = {infer_decimal_mark(texts.values()) for texts in number_texts.values()} - {None}
    table_mark = marks.pop() if len(marks) == 1 else None
    amounts = {
        field: numbers
        for field, texts in number_texts.items()
        if (numbers := parse_amounts(field, texts, field in numeric, table_mark, options))
    }
    leaf_amounts = [amounts.get(field, {}).get(value) for field, value in raw_leaves]
    leaves = [
        (_RECBOLE_TYPE.sub("", field), _normalize_value(value) if amount is None else compute_bin(amount))
        for (field, value), amount in zip(raw_leaves, leaf_amounts, strict=True)
    ]
    leaves = _merge_spellings(leaves, np.bincount(pairs, minlength=len(leaves)))
    attributes = Attributes.from_pairs(item_ids, leaves, items[keep], pairs[keep])

    named = {_RECBOLE_TYPE.sub("", field) for field in numeric | categorical}
    text = {_RECBOLE_TYPE.sub("", field) for field in text}
    unique_fields = [
        field
        for field in _find_unique_fields(attributes)
        if field not in named and (field in text or not options.columns)
    ]
    if options.text is None:
        text = detect_text_fields(attributes, unique_fields) - named
    content = _encode_text_fields(attributes, text, options)
    pair_amounts = np.array(leaf_amounts, np.float64)[pairs]
    field_indices = {field: index for index, field in enumerate(amounts)}
    pair_fields = np.array([field_indices.get(field, -1) for field, _ in raw_leaves])[pairs]
    for field, index in field_indices.items():
        in_field = pair_fields == index
        key = ContentKey(NUMBERS, _RECBOLE_TYPE.sub("", field))
        content[key] = average_numbers(items[in_field], pair_amounts[in_field], len(item_ids))
    detected_schema = {
        "binned": ", ".join(amounts),
        "text": ", ".join(sorted(text)),
        "text model": options.text_model or "",
        "missing values": f"{is_missing.sum():,} marked NA, NULL or the like" if is_missing.any() else "",
        "left out as unique to each item": ", ".join(field for field in unique_fields if field not in text),
    }
    if unique_fields:
        remaining = attributes.select_fields(set(attributes.parents) - set(unique_fields))
        attributes = replace(remaining, unfiltered=attributes)
    detected_schema = {name: description for name, description in detected_schema.items() if description}
    return replace(attributes, detected_schema=detected_schema, content=dict(sorted(content.items())))


def _encode_text_fields(attributes: Attributes, fields: Collection[str], options: AttributeOptions) -> Content:
    keys = [ContentKey(WORDS, field) for field in fields]
    if options.text_model is not None:
        if not fields:
            raise InputError(
                f"{options.format_option('text_model')} found no text field; "
                f"name one of {attributes.parents[:30]} with {options.format_option('text')}"
            )
        keys.append(ContentKey(VECTORS, options.text_model))
    return attributes.derive_content(keys)


def _normalize_value(value: str) -> str:
    if match := _FLOAT_INTEGER.fullmatch(value):  # pandas writes an integer column with nulls as 12.0
        return match[1]
    return value.lower() if value in ("TRUE", "FALSE", "True", "False") else normalize("NFC", value)


def _merge_spellings(leaves: list[Leaf], counts: Indices) -> list[Leaf]:
    """Replace each leaf with the most frequent spelling of its key. Ties resolve in sorted order."""
    keys = list(map(compute_leaf_key, leaves))
    best: dict[Leaf, tuple[int, Leaf]] = {}
    for key, leaf, count in zip(keys, leaves, counts.tolist(), strict=True):
        best[key] = min(best.get(key, (0, leaf)), (-count, leaf))
    return [best[key][1] for key in keys]


def _find_unique_fields(attributes: Attributes) -> list[str]:
    """Return the fields, such as titles and URLs, whose values are almost never shared between items."""
    if len(attributes.item_ids) < MIN_ITEMS_FOR_UNIQUENESS:
        return []
    _, parents, leaves = attributes.triples.T
    is_unique = np.bincount(leaves)[leaves] == 1
    counts, unique_counts = np.bincount(parents), np.bincount(parents, is_unique)
    is_identifier = (counts >= MIN_ITEMS_FOR_UNIQUENESS / 2) & (unique_counts >= UNIQUE_FRACTION * counts)
    return [attributes.parents[parent] for parent in np.flatnonzero(is_identifier)]


def _resolve_fields(fields: Collection[str], option: str, options: AttributeOptions) -> set[str]:
    resolved: set[str] = set()
    for name in parse_name_list(getattr(options, option)):
        matches = (
            {name} if name in fields else {field for field in fields if to_column_key(field) == to_column_key(name)}
        )
        if not matches:
            raise InputError(
                f"{options.format_option(option)} names {name!r}, but only these have values: {sorted(fields)[:30]}"
            )
        resolved |= matches
    return resolved
