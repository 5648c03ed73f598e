"""Known column names and dataset layouts. Column names are normalized with `to_column_key`."""

import re
from dataclasses import dataclass, field

MAX_HEADER_LINE = 60
# For each role, the standard names and then the fallbacks. Two columns from one tier are ambiguous.
ALIASES = {
    "session": ("session sessionid sessionkey sessid sid visit visitid usersession sessionuuid", ""),
    "user": ("user userid uid visitor visitorid customer customerid clientid cookieid userpseudoid anonymousid", ""),
    "item": (
        "item itemid iid aid product productid sku skuid article articleid asin movieid trackid songid videoid",
        "stockcode productcode itemcode contentid pageid url",
    ),
    "time": (
        "time timestamp ts datetime eventtime eventtimestamp clicktime unixtime timems timestampms tsms epoch",
        "date eventdate day createdat occurredat clickedat viewedat",
    ),
    "order": (
        "order step position sequence seq clickorder",
        "hitnumber stepnumber sequencenumber seqno seqnum eventindex",
    ),
    "event": (
        "event eventtype eventname action actiontype behavior behaviortype",
        "type behaviour behaviourtype interaction interactiontype activity activitytype eventaction",
    ),
    "parent": ("parent parentid field attribute attributename property feature featurecategoryid key", ""),
    "leaf": ("leaf leafid value attributevalue featurevalue featurevalueid", ""),
}
# Patterns for column names that are not recognized, but are suggested in error messages.
ROLE_STEMS = {
    "session": "sess|sitzung|visit(?!or)|user|visitor|customer|client|cookie",
    "item": "item|produ[ck]t|sku|arti[ck]|content|movie|video|track|song|url",
    "time": "time|stamp|date|zeit",
    "event": "event|action|type",
}
# Columns that hold all items of a session, the items before a target, and that target.
ITEM_LIST_KEYS = frozenset(
    {"items", "itemids", "itemlist", "itemidlist", "itemseq", "itemidseq", "itemsequence", "products", "productids"}
    | {"productlist", "productidlist", "productidseq", "skus", "clicks", "sequence", "history", "previtems", "prefix"}
)
PREFIX_KEYS = frozenset(
    {"itemidlist", "itemidseq", "itemseq", "history", "itemhistory", "previtems", "prefix", "sequence"}
)
TARGET_KEYS = frozenset({"target", "targetitem", "targetitemid", "nextitem", "nextitemid"})
# Attribute columns whose cells may separate values with commas or semicolons.
MULTI_VALUE_KEYS = frozenset({"tags", "keywords", "labels", "genres", "categories", "colors", "colours"})
MAPPING_KEY_COLUMN = "(key)"  # holds the keys of a JSON object from item ids to fields

# How exports write a missing value. `NULL_WORDS` could also be the name of an item.
NULL_MARKERS = (
    "NULL",
    "\\N",
    "NaN",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "(null)",
    "(not set)",
    "undefined",
    "#REF!",
    "#VALUE!",
)
NULL_WORDS = ("NA", "null", "Null", "nan", "None", "none", "-")
ANONYMOUS_IDS = (
    *(spelling for word in ("anonymous", "unknown", "guest") for spelling in (word, word.title(), word.upper())),
    *("NONE", "(none)", "nil", "00000000-0000-0000-0000-000000000000"),
)
MISSING_VALUES = frozenset(
    {*NULL_MARKERS, "NA", "null", "nan", "NaT", "inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"}
    | {"-", "--", "\u2014", "?", "n.a.", "N.A."}
    | {"#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!", "#NV", "#WERT!", "#BEZUG!"}
)


def to_column_key(name: str) -> str:
    """Normalize a column name: "Item ID", "itemId", "item_id:token" and "item id (SKU)" all give "itemid"."""
    return re.sub(r":(token|float)(_seq)?\s*$|\s\(.*\)\s*$|[\W_]", "", str(name).casefold())


def get_role_keys(*roles: str) -> frozenset[str]:
    return frozenset(key for role in roles for tier in ALIASES[role] for key in tier.split())


ITEM_KEYS = get_role_keys("item") | {"id"}


@dataclass(frozen=True)
class Format:
    """A layout that aliases alone cannot read. In its SQL, {key} stands for the column with that key."""

    signature: str  # the keys that identify it
    query: str = "SELECT * FROM source"
    roles: dict[str, str] = field(default_factory=dict)
    elapsed_ms: str | None = None  # a column of milliseconds since the session's earliest time
    nested: str | None = None  # a column that must hold lists of records
    first_line: str | None = None  # for a file without a header: a pattern; the signature names its columns
    is_detected: bool = True


FORMATS = {
    "yoochoose": Format(
        "session timestamp item category", first_line=r"\d+,\d{4}-\d\d-\d\dT[\d:.]+Z,\d+,\w*", is_detected=False
    ),
    "movielens": Format(
        "user item rating timestamp", first_line=r"\d+(::|\t)\d+\1\d(\.\d)?\1\d{9,10}", is_detected=False
    ),
    "diginetica": Format("timeframe eventdate", roles={"time": "eventdate"}, elapsed_ms="timeframe"),
    "eshop": Format(
        "year month day order page2",
        "SELECT * EXCLUDE ({year}, {month}, {day}), concat_ws('-', {year}, {month}, {day}) AS date FROM source",
        {"item": "page2"},
    ),
    "otto": Format(
        "events",
        "SELECT * EXCLUDE ({events}), unnest(coalesce({events}, [NULL]), max_depth := 2) FROM source",
        nested="events",
    ),
    # Values change over time, and the latest is used. A number is written as n12.000.
    "retailrocket-properties": Format(
        "timestamp itemid property value",
        r"""SELECT * EXCLUDE ({timestamp})
            REPLACE (regexp_replace({value}::VARCHAR, '^n(-?\d+\.\d+)$', '\1') AS {value})
        FROM source QUALIFY rank() OVER (PARTITION BY {itemid}, {property}
            ORDER BY try_cast({timestamp}::VARCHAR AS DOUBLE) DESC, {timestamp} DESC) = 1""",
    ),
    # A session id and then its items on each line, separated by spaces, tabs, commas or semicolons.
    "sequences": Format(
        "line",
        r"""SELECT * EXCLUDE ({line}, tokens), rtrim(tokens[1], ':') AS session, tokens[2:] AS items
        FROM (SELECT *, regexp_extract_all({line}, '[^\s,;]+') AS tokens FROM source)""",
        is_detected=False,
    ),
    "plain": Format(""),
}
