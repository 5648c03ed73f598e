"""What commands print. Results go to standard output, everything else to standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def escape_text(text: object) -> str:
    """Users' text with control characters escaped, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def log_message(message: str) -> None:
    print("\n".join(map(escape_text, message.split("\n"))), file=sys.stderr)


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, and indents continuation lines so that an id cannot imitate a record."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(escape_text, super().format(record).split("\n")))


def configure_logging() -> None:
    """Write the package's log records, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fastsess").setLevel(logging.INFO)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is aligned left and the others right. No cell is ever cut."""
    cells = [[escape_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())
