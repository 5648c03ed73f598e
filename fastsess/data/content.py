"""Item content that is not categorical: numbers, words and vectors, as arrays with one row per item."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from unicodedata import category, normalize

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Indices
from fastsess.errors import InputError

NUMBERS = "numbers"  # float64 [items, 1]; NaN is missing
WORDS = "words"  # int32 [items, at most MAX_WORDS] hashes of distinct words, padded with 0
VECTORS = "vectors"  # float16 [items, dimensions] unit rows; a zero row is missing
MAX_WORDS = 64  # per item and field
MAX_VOCABULARY = 8192  # per field; Adam updates every word's embedding in each step

# Chinese, Japanese and Thai have no spaces between words, so their character bigrams serve as words.
UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3041-\u30ff\u3400-\u9fff"
_COMBINING_MARKS = "".join(chr(code) for code in range(0x300, 0x1100) if category(chr(code))[0] == "M")  # not in \w
_WORD = re.compile(rf"([{UNSPACED_SCRIPTS}]+)|((?:[^\W_{UNSPACED_SCRIPTS}][{_COMBINING_MARKS}]*)+)")
_HTML_MARKUP = re.compile(r"</?[a-z][^<>]*>|&#?\w+;")


class ContentKey(NamedTuple):
    kind: str  # NUMBERS, WORDS or VECTORS
    name: str  # the field; for VECTORS, the text model, or "" if the user supplied them

    def describe(self) -> str:
        return f"{self.name} ({self.kind})" if self.name else self.kind


Content = dict[ContentKey, NDArray[Any]]
SUPPLIED_VECTORS = ContentKey(VECTORS, "")


def find_present_rows(key: ContentKey, array: NDArray[Any]) -> NDArray[np.bool_]:
    return ~np.isnan(array[:, 0]) if key.kind == NUMBERS else np.asarray(array.any(axis=1))


def scatter_content(sources: Sequence[tuple[Content, Indices]], item_count: int) -> Content:
    """Copy row n of each source to row `indices[n]`, unless that is -1. A later source's present rows take precedence.

    The result is sorted by key, and omits the keys that have no present row.
    """
    result: Content = {}
    for key in sorted({key for content, _ in sources for key in content}):
        parts = [(content[key], indices) for content, indices in sources if key in content]
        widths = [array.shape[1] for array, _ in parts]
        if key.kind == VECTORS and len(set(widths)) > 1:
            raise InputError(f"the new item vectors have {widths[-1]} dimensions, but the model's have {widths[0]}")
        merged = np.full((item_count, max(widths)), np.nan if key.kind == NUMBERS else 0, parts[0][0].dtype)
        for array, indices in parts:
            is_copied = (indices >= 0) & find_present_rows(key, array)
            merged[indices[is_copied], : array.shape[1]] = array[is_copied]
            merged[indices[is_copied], array.shape[1] :] = 0
        if find_present_rows(key, merged).any():
            result[key] = merged
    return result


def list_content_arrays(content: Content) -> list[NDArray[Any]]:
    """Return the keys and the values of `content` as arrays, for hashing and comparison."""
    return [array for key in sorted(content) for array in (np.array(key), content[key])]


def average_numbers(items: Indices, numbers: NDArray[np.float64], item_count: int) -> NDArray[np.float64]:
    """Return [item_count, 1] means, where item `items[n]` has `numbers[n]`. NaN entries are ignored."""
    is_number = ~np.isnan(numbers)
    counts = np.bincount(items[is_number], minlength=item_count)
    sums = np.bincount(items[is_number], numbers[is_number], item_count)
    return (sums / np.where(counts > 0, counts, np.nan))[:, None]


def split_words(text: str) -> list[str]:
    """Return the first `MAX_WORDS` distinct words, case-folded and without HTML markup."""
    words: list[str] = []
    for unspaced, word in _WORD.findall(_HTML_MARKUP.sub(" ", normalize("NFKC", text).casefold())):
        words += [word] if word else [unspaced[start : start + 2] for start in range(max(1, len(unspaced) - 1))]
    return list(dict.fromkeys(words))[:MAX_WORDS]


def hash_words(texts: Sequence[str]) -> NDArray[np.int32]:
    """Return a WORDS array. Saved models store these hashes, so the function must not change."""
    hashes = np.zeros((len(texts), MAX_WORDS), np.int32)
    for row, words in zip(hashes, map(split_words, texts), strict=True):
        row[: len(words)] = [zlib.crc32(word.encode(errors="replace")) >> 1 or 1 for word in words]
    return hashes[:, : max(1, np.count_nonzero(hashes.any(axis=0)))].copy()


def select_vocabulary(words: NDArray[np.int32]) -> tuple[NDArray[np.int32], Indices]:
    """Return the sorted hashes of the `MAX_VOCABULARY` most frequent words, and the number of items with each."""
    hashes, counts = np.unique(words[words != 0], return_counts=True)
    selected = np.sort(np.argsort(-counts, kind="stable")[:MAX_VOCABULARY])
    return hashes[selected], counts[selected]


def find_encodable_items(content: Content, reference: Content, item_count: int) -> NDArray[np.bool_]:
    """Return a mask of the items with a number, a word or a vector that a model trained on `reference` can encode."""
    is_encodable = np.zeros(item_count, bool)
    for key in content.keys() & reference.keys():
        array = content[key]
        known = np.isin(array, select_vocabulary(reference[key])[0]) if key.kind == WORDS else array
        is_encodable |= find_present_rows(key, known)
    return is_encodable


def normalize_vectors(vectors: NDArray[Any]) -> NDArray[np.float16]:
    """Return a VECTORS array. Chunks bound the memory of the float64 copy."""
    result = np.empty(vectors.shape, np.float16)
    for start in range(0, len(vectors), 4096):
        chunk = vectors[start : start + 4096].astype(np.float64)
        result[start : start + 4096] = chunk / np.linalg.norm(chunk, axis=1, keepdims=True).clip(1e-300)
    return result
