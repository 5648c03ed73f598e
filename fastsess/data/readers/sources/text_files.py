"""Normalized UTF-8 copies of text files.

DuckDB supports few encodings, no mixed line endings and no whitespace-only lines. The copy removes all three
problems, preserves line numbers, and lets a pipe be read more than once.
"""

import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastsess.data.readers.options import LogOptions
from fastsess.errors import InputError

# Rows of bare separators, header rules and row counts as SQL clients print them, and Markdown code fences.
_EMPTY_ROW = re.compile(
    r'\n(?=[-+( \t,;|"`])(?:(?:[ \t,;|]|"")++|```\w*|(?=[^\n]*---)[-+: \t,;|]++|\(\d+ rows?(?: affected)?\))(?=\n)'
)
_STARTS_EMPTY_ROW = np.isin(np.arange(256), list(b'-+( \t,;|"`'))  # by byte
_JSON_START = re.compile(r"\s*(\[\s*)?\{|\s*\[\s*\[")
_XML_START = re.compile(r"\s*<(\?xml|rss\b|feed\b)")
_CHUNK_SIZE = 1 << 17  # characters; several passes over this much stay in the cache
_ALL_BUT_QUOTE_AND_NEWLINE = bytes(set(range(256)) - set(b'"\n'))


@dataclass
class TextSummary:
    is_json: bool = False
    has_quotes: bool = False
    has_unpaired_quotes: bool = False  # a line has an odd number of them
    has_backslash_quotes: bool = False


def is_xml(header: bytes, name: str) -> bool:
    return name.lower().endswith(".xml") or bool(_XML_START.match(header.decode("utf-8-sig", "ignore")))


def copy_as_utf8(stream: io.BufferedReader, name: str, output_path: Path, options: LogOptions) -> TextSummary:
    """Writes the text of `stream` to `output_path`. Unless it is JSON, rows of bare separators become empty lines."""
    encoding = options.encoding or json.detect_encoding(stream.peek(4)[:4])  # UTF-8, UTF-16 or UTF-32
    problem = f"is not {encoding} text; {options.format_encoding_hint()}"
    summary = TextSummary()
    try:
        # An undecodable byte passes as a surrogate and fails on the way out, where its line is known.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as source, output_path.open("wb") as target:
            text = source.read(_CHUNK_SIZE).removeprefix("\ufeff")
            summary.is_json = bool(_JSON_START.match(text)) or name.lower().endswith((".json", ".jsonl", ".ndjson"))
            while text := text + source.readline():
                if "\0" in text:
                    raise InputError(f"{name} holds NUL bytes, so it is damaged or {problem}")
                chunk = text.encode()
                if not summary.is_json and _may_have_empty_rows(chunk):
                    chunk = _EMPTY_ROW.sub("\n", f"\n{text}\n")[1:-1].encode()
                target.write(chunk)
                if not summary.is_json and b'"' in chunk:
                    summary.has_quotes = True
                    summary.has_backslash_quotes |= b"\\" in chunk and b'\\"' in chunk
                    quotes = chunk.translate(None, _ALL_BUT_QUOTE_AND_NEWLINE)
                    summary.has_unpaired_quotes |= quotes.count(b'"') != 2 * quotes.count(b'""')
                text = source.read(_CHUNK_SIZE)
    except UnicodeEncodeError as error:
        with output_path.open("rb") as written:
            line = sum(1 for _ in written) + error.object.count("\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line} {problem}") from None
    except UnicodeError:
        raise InputError(f"{name} {problem}") from None
    except LookupError:
        raise InputError(f"{options.format_option('encoding')} names no known text encoding: {encoding!r}") from None
    return summary


def _may_have_empty_rows(chunk: bytes) -> bool:
    """Prefilter on the first byte of each line, which is several times faster than matching `_EMPTY_ROW`."""
    codes = np.frombuffer(chunk, np.uint8)
    return bool(_STARTS_EMPTY_ROW[codes[0]] or _STARTS_EMPTY_ROW[codes[1:][codes[:-1] == ord("\n")]].any())
