"""Which columns of a click log describe the item. The others may hold personal data, and must not reach a model."""

from collections import Counter

from fastsess.data.formats import MISSING_VALUES, to_column_key
from fastsess.data.readers.database import quote_name
from fastsess.data.readers.schema.columns import Columns
from fastsess.data.readers.schema.fields import Field, build_membership_sql

MIN_AGREEMENT = 0.9  # the fraction of items for which all sessions that give a value give the same one
_LOG_ROLES = ("session", "user", "time", "order", "event")


def is_click_log(columns: Columns, item: Field) -> bool:
    """Return whether the table has a session column, or a user column plus timestamps or repeated items."""
    if columns.list_candidates("session"):
        return True
    if not columns.list_candidates("user"):
        return False
    repeats_query = f"SELECT count(DISTINCT {item.sql}) < count({item.sql}) FROM records"
    return bool(columns.list_candidates("time") or columns.table.database.fetch_row(repeats_query)[0])


def build_value_sql(columns: Columns, name: str) -> str:
    """Return SQL for the column `name` as text, with NULL for a missing value."""
    text = f"{quote_name(name)}::VARCHAR"
    sample = Counter(columns.sample_values(text, head_only=True))
    return f"CASE WHEN NOT {build_membership_sql(text, ['', *sorted(MISSING_VALUES)], sample)} THEN {text} END"


def select_item_columns(columns: Columns, item: Field, names: list[str]) -> list[str]:
    """Those of `names` whose values vary between items, and are repeated in agreement for most items.

    Only different visitors count as repetition, since a visitor's own email address or device agrees with itself.
    """
    roles = {name for role in _LOG_ROLES for name in columns.list_candidates(role) if to_column_key(name) != "type"}
    names = [name for name in names if name not in roles]
    if not names:
        return []
    database = columns.table.database
    visitor = (
        f"hash({', '.join(map(quote_name, columns.list_candidates('user') + columns.list_candidates('session')))})"
    )
    values = ", ".join(f"{build_value_sql(columns, name)} AS value{index}" for index, name in enumerate(names))
    statistics = ", ".join(
        f"min(hash(value{index})) FILTER (value{index} NOT NULL) AS low{index}, "
        f"max(hash(value{index})) FILTER (value{index} NOT NULL) AS high{index}, "
        f"min(visitor) FILTER (value{index} NOT NULL) != max(visitor) FILTER (value{index} NOT NULL) AS repeats{index}"
        for index in range(len(names))
    )
    database.execute(
        f"CREATE TABLE by_item AS SELECT min(visitor) != max(visitor) AS has_several_visitors, {statistics} "
        f"FROM (SELECT {item.sql} AS item, {visitor} AS visitor, {values} FROM records) "
        "WHERE item NOT NULL GROUP BY item"
    )

    def describes_item(index: int) -> bool:
        low, high, repeats = (f"{statistic}{index}" for statistic in ("low", "high", "repeats"))
        agreement = f"avg(({low} = {high})::INTEGER)"
        # A nearly constant column, such as the visitor's country, agrees by chance, but not on its rare values.
        is_rare = f"({low} != {high} OR {low} != (SELECT mode({low}) FROM by_item))"
        (result,) = database.fetch_row(
            f"SELECT min({low}) != max({high}) AND count(*) FILTER ({repeats}) > count_if(has_several_visitors) / 2 "
            f"AND {agreement} FILTER ({repeats}) >= {MIN_AGREEMENT} "
            f"AND coalesce({agreement} FILTER ({repeats} AND {is_rare}), 1) >= 0.5 FROM by_item"
        )
        return bool(result)

    return [name for index, name in enumerate(names) if describes_item(index)]
