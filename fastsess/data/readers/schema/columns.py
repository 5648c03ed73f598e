"""Assignment of a table's columns to roles such as session, item and time."""

import re
from dataclasses import dataclass, field
from typing import Any

from fastsess.data.formats import ALIASES, FORMATS, NULL_MARKERS, NULL_WORDS, ROLE_STEMS, Format, to_column_key
from fastsess.data.readers.database import FLOAT_TYPES, INTEGER_TYPES, quote_list, quote_name
from fastsess.data.readers.options import LogOptions
from fastsess.data.readers.sources.tables import Table
from fastsess.errors import InputError

SAMPLE_ROWS = 2_000
_ID_ROLES = ("session", "user", "item")


@dataclass
class Columns:
    """A table in its named format, if any. Its rows are the view `records`, and the first ones the table `head`."""

    table: Table
    options: LogOptions
    format: Format
    detected_schema: dict[str, str]
    query: str = ""  # makes `records` of `source`
    types: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, str | None] = field(default_factory=dict)  # decided by the layout; None means that there is none
    nested_keys: dict[str, set[str]] = field(default_factory=dict)  # "a.b.c" also has the keys "bc" and "c"
    list_columns: set[str] = field(default_factory=set)  # expanded from lists, so they have a value for each click
    _samples: dict[str, list[str]] = field(default_factory=dict)  # by query

    def set_query(self, query: str) -> None:
        """Redefines `records`. Records nested in a column become columns with dotted names."""
        database = self.table.database
        self.query, self.types = query, database.get_column_types(query)
        while structs := [name for name, type_ in self.types.items() if type_.id == "struct"]:
            selected = [f"* EXCLUDE ({', '.join(map(quote_name, structs))})"]
            for parent in structs:
                for child, _ in self.types[parent].children:
                    name = f"{parent}.{child}"
                    selected.append(f"{quote_name(parent)}.{quote_name(child)} AS {quote_name(name)}")
                    parent_keys = {"", *self.nested_keys.get(parent, ())}
                    self.nested_keys[name] = {key + to_column_key(child) for key in parent_keys}
                    if parent in self.list_columns:
                        self.list_columns.add(name)
            self.query = f"SELECT {', '.join(selected)} FROM ({self.query})"
            self.types = database.get_column_types(self.query)
        self._samples.clear()
        database.execute(
            f"CREATE OR REPLACE VIEW records AS {self.query}; "
            f"CREATE OR REPLACE TABLE head AS FROM records LIMIT {SAMPLE_ROWS}"
        )
        if not database.fetch_rows("SELECT 1 FROM head LIMIT 1"):
            raise InputError(f"{self.table.name} has no rows")

    def resolve_name(self, name: str, role: str) -> str:
        """Return the column that matches the user-supplied `name`."""
        keys = [to_column_key(name)]
        matches = [name] if name in self.types else self.match_keys(keys) or self.match_nested_keys(keys)
        if len(matches) != 1:
            problem = "more than one column" if matches else "no column"
            raise InputError(
                f"{self.table.name} has {problem} {name!r} for {self.options.format_option(role)}; "
                f"{self.format_names()}"
            )
        return matches[0]

    def match_keys(self, keys: Any) -> list[str]:
        return [name for name in self.types if to_column_key(name) in keys]

    def match_nested_keys(self, keys: Any) -> list[str]:
        return [name for name in self.types if not self.nested_keys.get(name, set()).isdisjoint(keys)]

    def is_disabled(self, role: str) -> bool:
        return getattr(self.options, role) == "none" and "none" not in self.types

    def list_candidates(self, role: str) -> list[str]:
        """Return the column named by the option `role`, or else the best tier of alias matches that have values."""
        specified = getattr(self.options, role)
        if role in self.roles:
            return list(filter(None, [self.roles[role]]))
        if self.is_disabled(role):
            return []
        if specified is not None or role in self.format.roles:
            return [self.resolve_name(self.format.roles[role] if specified is None else str(specified), role)]
        assigned_keys = {to_column_key(name) for other in ALIASES if (name := getattr(self.options, other, None))}
        for tier in ALIASES[role]:
            keys = set(tier.split()) - assigned_keys
            nested = self.match_nested_keys(keys)
            if role == "session" and nested and self.list_candidates("user"):  # a record that only some events have
                nested = [name for name in nested if not self.sample_values(f"{quote_name(name)} IS NULL OR NULL")]
            per_click = [name for name in nested if name in self.list_columns and role in ("item", "time")]
            for matches in (per_click, self.match_keys(keys), nested):
                if matches := [name for name in matches if role not in _ID_ROLES or not self.is_empty(name)]:
                    return matches
        return []

    def find_column(self, role: str) -> str | None:
        matches = self.list_candidates(role)
        if len(matches) > 1:
            raise self.build_ambiguity_error(role, matches)
        return self.assign_role(role, matches[0]) if matches else None

    def assign_role(self, role: str, name: str) -> str:
        for other in ALIASES:
            if other != role and self.detected_schema.get(other) == name:
                raise InputError(f"column {name!r} of {self.table.name} cannot be both the {other} and the {role}")
        self.detected_schema[role] = name
        return name

    def build_ambiguity_error(self, role: str, names: list[str]) -> InputError:
        return InputError(
            f"in {self.table.name}, {' and '.join(map(repr, names))} could each be the {role}; "
            f"choose one with {self.options.format_option(role)}"
        )

    def build_missing_error(self, *roles: str) -> InputError:
        """Return one error for all missing `roles`, which suggests candidate columns for each."""
        format_option = self.options.format_option
        missing = " and ".join(f"no {role} column" for role in roles)
        sentences = [f"found {missing} in {self.table.name}; {self.format_names()}"]
        for role in roles:
            similar = [name for name in self.types if re.search(ROLE_STEMS.get(role, role), to_column_key(name))][:30]
            candidates = [name for name in similar if not self.is_empty(name)]
            sentences += [f"{name!r} is empty or NULL in every row" for name in similar if name not in candidates][:3]
            users = f", or a column of users with {format_option('user')}" if role == "session" else ""
            suggestion = f"; likely candidates are {', '.join(map(repr, candidates[:5]))}" if candidates else ""
            sentences.append(f"Name the {role} column with {format_option(role)}{users}{suggestion}")
        if self.table.parts and self.table.parts[0].dialect:
            sentences.append(f"If the file has no header, give one with {format_option('header')}")
        return InputError(". ".join(sentences))

    def format_names(self) -> str:
        names = [repr(name[:40]) for name in self.types]
        return f"its columns are {', '.join(names[:30])}{', …' if len(names) > 30 else ''}"

    def is_number(self, name: str) -> bool:
        return self.types[name].id in INTEGER_TYPES or self.types[name].id in FLOAT_TYPES

    def is_list(self, name: str) -> bool:
        return self.types[name].id in ("list", "array")

    def is_empty(self, name: str) -> bool:
        markers = quote_list(("", *NULL_MARKERS, *NULL_WORDS))
        return not self.sample_values(f"NOT list_contains({markers}, {quote_name(name)}::VARCHAR) OR NULL")

    def sample_values(self, sql: str, *, head_only: bool = False) -> list[str]:
        """The non-null values of `sql` in the first rows, as text. If there are none, the first ones after that."""
        for relation in ("head",) if head_only else ("head", "records"):
            query = f"FROM (SELECT ({sql})::VARCHAR AS v FROM {relation}) WHERE v NOT NULL LIMIT {SAMPLE_ROWS}"
            if query not in self._samples:
                self._samples[query] = [value for (value,) in self.table.database.fetch_rows(query)]
            if self._samples[query]:
                return self._samples[query]
        return []

    def find_first_row(self, condition: str, values: str) -> tuple[str, tuple[Any, ...]]:
        """(location, values) of the first record that meets `condition`. IdMap rows is slow, so only errors do."""
        numbered = "SELECT *, row_number() OVER () - 1 AS fastsess_row FROM memory.main.source"
        row, *result = self.table.database.fetch_row(
            f"WITH source AS ({numbered}) SELECT fastsess_row, {values} "
            f"FROM ({self.query}) WHERE {condition} ORDER BY 1 LIMIT 1"
        )
        return self.table.locate_row(row), tuple(result)


def find_columns(table: Table, options: LogOptions) -> Columns:
    types = table.database.get_column_types("FROM source")
    by_key = {to_column_key(name): name for name in types}

    def matches_table(layout: Format) -> bool:
        if not set(layout.signature.split()) <= by_key.keys():
            return False
        return layout.nested is None or str(types[by_key[layout.nested]]).endswith(")[]")

    dialect = table.parts[0].dialect if table.parts else None
    name = options.format or (dialect.format if dialect else None)
    name = name or next(name for name, layout in FORMATS.items() if layout.is_detected and matches_table(layout))
    if not matches_table(FORMATS[name]):
        raise InputError(f"{table.name} lacks columns of the {name} format: {FORMATS[name].signature}")
    columns = Columns(table, options, FORMATS[name], table.describe() | ({} if name == "plain" else {"layout": name}))
    columns.set_query(FORMATS[name].query.format_map({key: quote_name(column) for key, column in by_key.items()}))
    return columns
