"""The reading options, declared once for Python's keywords and the command line's flags."""

# ruff: noqa: RUF009  (_declare_option is dataclasses.field)

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, ClassVar, Self

from fastsess.data.formats import FORMATS
from fastsess.data.split_spec import parse_duration
from fastsess.errors import InputError

Names = str | Sequence[str] | None  # a list, or one text with commas


def _declare_option(help: str, metavar: str = "", choices: Sequence[str] = (), default: Any = None) -> Any:
    metavar = metavar or "|".join(choices) or "COLUMN"
    return field(default=default, metadata={"help": help, "metavar": metavar, "choices": choices})


def parse_name_list(names: Names) -> list[str]:
    return [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names or [])]


@dataclass(frozen=True)
class LogOptions:
    is_log: ClassVar[bool] = True

    session: str | None = _declare_option("Column of session ids.")
    user: str | None = _declare_option("Column of user ids, whose clicks are split into sessions at --gap, or none.")
    item: str | None = _declare_option("Column of item ids.")
    time: str | None = _declare_option("Column of click times, or none.")
    order: str | None = _declare_option("Column of numbers that orders clicks whose times are equal or absent.")
    event: str | None = _declare_option("Column of event types, or none.")
    events: Names = _declare_option("Event types to keep, such as view,cart. Default: all.", "A,B")
    gap: str | timedelta | None = _declare_option(
        "A longer time gap starts a new session. Default for users: 30m.", "TIME"
    )
    date_order: str | None = _declare_option(
        "Order of day, month and year in dates such as 01/02/2024.", choices=("dmy", "mdy", "ymd")
    )
    time_unit: str | None = _declare_option("Unit of numeric times.", choices=("s", "ms", "us", "ns", "excel", "order"))
    time_format: str | None = _declare_option("A strptime pattern for times that are not recognized.", "PATTERN")
    time_zone: str | None = _declare_option(
        "Zone of times that have no offset, such as Europe/London. Default: UTC.", "NAME"
    )
    decimal: str | None = _declare_option("Decimal mark, where 1,234 is ambiguous.", choices=("point", "comma"))
    encoding: str | None = _declare_option("Text encoding, such as cp1252. Default: UTF-8 or UTF-16.", "NAME")
    delimiter: str | None = _declare_option("Field separator, if not a comma, semicolon, tab, bar or ::.", "TEXT")
    quoting: str | None = _declare_option("How a quote in a field is escaped.", choices=("double", "backslash", "none"))
    header: Names = _declare_option("Column names for a file that has none.", "A,B")
    format: str | None = _declare_option(f"A named layout: {', '.join(FORMATS)}.", "NAME", tuple(FORMATS))
    null_ids: Names = _declare_option("Texts that mark a missing id. Default: NULL, NaN, \\N and the like.", "A,B")
    collapse_repeats: bool = _declare_option("Keep only the first of consecutive clicks on one item.", default=False)
    skip_bad_rows: bool = _declare_option("Skip and count rows with a missing id or an invalid time.", default=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            if value is not None and choices and value not in choices:
                raise InputError(
                    f"{self.format_option(option.name)} must be one of {', '.join(choices)}, not {value!r}"
                )
        if self.gap is not None:
            parse_duration(self.gap, self.format_option("gap"))

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        names = [option.name for option in fields(cls)]
        if unknown := sorted(keywords.keys() - names):
            raise InputError(f"there is no reading option {unknown[0]!r}; the options are {', '.join(names)}")
        return cls(**keywords)

    @classmethod
    def get_flag(cls, name: str) -> str:
        return "--" + name.replace("_", "-")

    @classmethod
    def format_option(cls, name: str) -> str:
        """Return an option's name for error messages, as both a flag and a Python keyword."""
        return f"{cls.get_flag(name)} ({name}= in Python)"

    def format_encoding_hint(self) -> str:
        return f"name its encoding, such as cp1252, with {self.format_option('encoding')}"

    def reject_unsupported(self, allowed: Sequence[str], source: str) -> None:
        for option in fields(self):
            if option.name not in allowed and getattr(self, option.name) != option.default:
                raise InputError(f"{self.format_option(option.name)} does not apply to {source}")


@dataclass(frozen=True)
class AttributeOptions(LogOptions):
    """Options of `read_attributes`. They include the log options, since the source may be a click log."""

    is_log: ClassVar[bool] = False

    columns: Names = _declare_option(
        "Attributes to use. Default: all; in a log, the columns that describe the item.", "A,B"
    )
    parent: str | None = _declare_option("Column of field names, in (item, parent, leaf) rows.")
    leaf: str | None = _declare_option("Column of values, in (item, parent, leaf) rows.")
    separator: str | None = _declare_option("Separator of multiple values in one cell. Default: |.", "TEXT")
    numeric: Names = _declare_option("Attributes to treat as numbers.", "A,B")
    categorical: Names = _declare_option("Attributes never to bin.", "A,B")
    text: Names = _declare_option("Attributes that hold free text, or none. Default: titles and descriptions.", "A,B")
    text_model: str | None = _declare_option("A sentence-transformers model that encodes the text.", "NAME")
    vectors: Any = _declare_option("Pretrained item vectors: a NumPy file, or a table such as Parquet.", "FILE")
    tree: Any = _declare_option("A table of (category, parent category) rows; adds each category's ancestors.", "FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_model is not None and not (isinstance(self.text_model, str) and self.text_model):
            raise InputError(
                f"{self.format_option('text_model')} must be a model name or a directory, as a non-empty str; "
                f"got {self.text_model!r:.60}"
            )

    @classmethod
    def get_flag(cls, name: str) -> str:
        if name not in ATTRIBUTE_FLAGS:
            return super().get_flag(name)
        return f"--items-{'id' if name == 'item' else name.replace('_', '-')}"


# The options that the command line offers separately for the attribute table.
ATTRIBUTE_FLAGS = (
    *(
        "item",
        "columns",
        "parent",
        "leaf",
        "separator",
        "numeric",
        "categorical",
        "text",
        "text_model",
        "vectors",
        "tree",
    ),
    *("decimal", "encoding", "delimiter", "quoting", "header", "null_ids"),
)
