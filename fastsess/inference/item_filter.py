"""Restrictions on the items that are ranked, shared by recommending and evaluating."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastsess import data
from fastsess.data.ids import Indices
from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.utils.arguments import validate_integer

_TABLE_SYNTAX = re.compile(r"""[,;|"'\s\[\]{}<>\0]""")


class Condition(NamedTuple):
    """An item satisfies it if its membership in the union of `item_sets` equals `is_required`."""

    item_sets: list[Indices]
    is_required: bool


@dataclass(frozen=True)
class ItemFilter:
    candidate_count: int  # only the first items of `FittedModel.item_id_map` are candidates
    exclude_seen: bool = False
    allowed: NDArray[np.bool_] | None = None  # [candidate_count]; None allows all
    conditions: tuple[Condition, ...] = ()  # sparse, so that a filter per session needs no mask per session
    caps: tuple[tuple[str, int], ...] = ()  # (attribute field, maximum number of results per value)

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for filters that share their arrays, and whose rows can therefore be searched together."""
        return self.candidate_count, self.exclude_seen, id(self.allowed), id(self.conditions), id(self.caps)

    def build_mask(self) -> NDArray[np.bool_] | None:
        """Return the mask [candidate_count] of `allowed` and all conditions, or None if every item is admitted."""
        mask = self.allowed
        for item_sets, is_required in self.conditions:
            is_satisfied = np.full(self.candidate_count, not is_required)
            for items in item_sets:
                is_satisfied[items[items < self.candidate_count]] = is_required
            mask = is_satisfied if mask is None else mask & is_satisfied
        return mask

    @classmethod
    def from_arguments(cls, model: FittedModel, cold: bool, exclude_seen: bool, allow: Any, deny: Any) -> Self:
        """`allow` and `deny` are None, or anything that `read_item_ids` accepts."""
        count, allowed = model.count_candidates(cold), None
        if allow is not None:
            ids, is_listed = _read_item_mask(model, "allow", allow)
            allowed = is_listed[:count]
            if ids and not allowed.any():
                raise InputError(
                    f"allow holds no item that the model knows{'' if cold else ' from clicks'}: it has ids such as "
                    f"{ids[:3]}, and the model {model.catalogue.ids[:3].tolist()}"
                )
        if deny is not None:
            is_permitted = ~_read_item_mask(model, "deny", deny)[1][:count]
            allowed = is_permitted if allowed is None else allowed & is_permitted
        return cls(count, exclude_seen, allowed)


def build_filters(
    model: FittedModel,
    session_count: int,
    *,
    cold: bool = False,
    exclude_seen: bool = False,
    allow: Any = None,
    deny: Any = None,
    where: Any = None,
    where_not: Any = None,
    max_per: Any = None,
    candidates: Any = None,
) -> ItemFilter | list[ItemFilter]:
    """Validate the filters of `Recommender.recommend`. Return one per session only if an argument is per session."""
    shared = ItemFilter.from_arguments(model, cold, exclude_seen, allow, deny)
    if max_per is not None:
        shared = replace(shared, caps=tuple(_parse_caps(model, max_per)))
    if where is None and where_not is None and candidates is None:
        return shared
    per_session: dict[str, Sequence[Any]] = {}
    for name, value in (("where", where), ("where_not", where_not), ("candidates", candidates)):
        if isinstance(value, Mapping) and name != "candidates":
            shared = replace(shared, conditions=(*shared.conditions, *_parse_conditions(model, name, value)))
        elif value is not None:
            per_session[name] = entries = validate_list(name, value, "a list with one entry per session")
            if len(entries) != session_count:
                raise InputError(f"{name} has {len(entries):,} entries for {session_count:,} sessions")
    if not per_session:
        return shared
    filters, cache = [], dict[object, ItemFilter]()  # by the identities of a session's entries, and by their text
    for row, values in enumerate(zip(*per_session.values(), strict=True)):
        if (identities := tuple(map(id, values))) in cache:
            filters.append(cache[identities])
            continue
        arguments = {name: entry for name, entry in zip(per_session, values, strict=True) if entry is not None}
        for name, entry in arguments.items():
            arguments[name] = _normalize_entry(name, entry, row)
        if (key := repr(arguments)) not in cache:
            conditions = [part for name, entry in arguments.items() for part in _parse_conditions(model, name, entry)]
            cache[key] = replace(shared, conditions=(*shared.conditions, *conditions))
        cache[identities] = cache[key]
        filters.append(cache[key])
    return filters


def _normalize_entry(name: str, entry: Any, row: int) -> Any:
    """Convert arrays to lists, whose `repr` is not abbreviated."""
    if name == "candidates":
        return validate_list(f"candidates[{row}]", entry, "a list of item ids")
    if not isinstance(entry, Mapping):
        raise InputError(f"{name}[{row}] must map attribute fields to values, not be a {type(entry).__name__}")
    return {field: _list_values(values) for field, values in entry.items()}


def _parse_conditions(model: FittedModel, name: str, value: Any) -> list[Condition]:
    if name == "candidates":
        indices = model.item_id_map.get_indices(value)
        return [Condition([indices[indices >= 0]], True)]
    conditions = []
    for field, values in value.items():
        model.attribute_index.check_field(name, field)
        conditions.append(Condition(model.attribute_index.find_item_sets(field, _list_values(values)), name == "where"))
    return conditions


def _parse_caps(model: FittedModel, max_per: Any) -> Iterable[tuple[str, int]]:
    if not isinstance(max_per, Mapping):
        raise InputError(f"max_per must map attribute fields to integers, as in {{'brand': 2}}, not {max_per!r}")
    for field, cap in max_per.items():
        model.attribute_index.check_field("max_per", field)
        yield field, validate_integer(f"max_per[{field!r}]", cap, 1)


def _list_values(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def validate_list(name: str, value: Any, description: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be {description}, not a {type(value).__name__}")
    return list(value)


def _read_item_mask(model: FittedModel, name: str, source: Any) -> tuple[list[str], NDArray[np.bool_]]:
    """Return the listed ids, and their mask over the known items."""
    if isinstance(source, str) and not Path(source).expanduser().exists():
        raise InputError(f"{name} must be a list of item ids or the path of an existing file, not {source!r}")
    ids = data.read_item_ids(source, known_ids=model.item_id_map.ids)
    indices, mask = model.item_id_map.get_indices(ids), np.zeros(len(model.item_id_map), bool)
    mask[indices[indices >= 0]] = True
    if not mask.any():
        _check_no_embedded_ids(model, os.fspath(source) if isinstance(source, str | os.PathLike) else name, ids)
    return ids, mask


def _check_no_embedded_ids(model: FittedModel, name: str, ids: list[str]) -> None:
    """A list may hold only items that the model never saw, but not known ids inside unparsed rows."""
    id_characters: set[str] = set()
    for text in ids:
        tokens = [token for token in _TABLE_SYNTAX.split(text) if token]
        if len(known := np.flatnonzero(model.item_id_map.get_indices(tokens) >= 0)):
            id_characters = id_characters or set("".join(map(str, model.item_id_map.ids)))
            if id_characters.issuperset(_TABLE_SYNTAX.findall(text)):  # as in titles: "red shirt" and "shirt"
                continue
            raise InputError(
                f"{name} matches no item, but its entry {text[:80]!r} contains the item id {tokens[known[0]]!r}; "
                "give one id per entry, or a table with a column named item"
            )
