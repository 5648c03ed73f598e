"""Reading numbers, text and pretrained vectors as item content."""

import io
import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from fastsess.data import read_attributes
from fastsess.data.content import (
    MAX_VOCABULARY,
    MAX_WORDS,
    NUMBERS,
    SUPPLIED_VECTORS,
    VECTORS,
    WORDS,
    ContentKey,
    hash_words,
    select_vocabulary,
    split_words,
)
from fastsess.errors import InputError
from tests.fake_text_model import MODEL_NAME, install_fake_text_model

needs_duckdb = pytest.mark.skipif(find_spec("duckdb") is None, reason="files need DuckDB")
IDS = ["b", "007", "a"]
MATRIX = np.random.default_rng(0).normal(size=(3, 16)).round(4)
COLORS = {item: {"color": "red"} for item in IDS}


def assert_vectors_match(attributes, expected=MATRIX):
    actual = attributes.for_items(IDS).content[SUPPLIED_VECTORS]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=2**-11)


def write_lines(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def test_numeric_field_keeps_its_bins_and_gains_exact_values():
    attributes = read_attributes({"a": {"price": "$12.50"}, "b": {"price": [10, 14]}, "c": {"price": "on request"}})
    assert attributes.leaves == [("price", "10 to 15"), ("price", "on request")]
    np.testing.assert_array_equal(attributes.content[NUMBERS, "price"], [[12.5], [12], [np.nan]])


def test_integer_field_is_a_number_only_on_request():
    years = {"a": {"year": 1995}, "b": {"year": 1950}}
    assert read_attributes(years).content == {}
    assert read_attributes(years, numeric="year").content[NUMBERS, "year"].tolist() == [[1995], [1950]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Red <b>WOOL</b>&nbsp;hat, red_2", ["red", "wool", "hat", "2"]),
        ("Gro\u0308ße ＸＬ", ["grösse", "xl"]),
        ("USB充电器 新", ["usb", "充电", "电器", "新"]),
        ("हिन्दी किताब", ["हिन्दी", "किताब"]),
        (" ".join(map(str, range(99))), list(map(str, range(MAX_WORDS)))),
    ],
)
def test_split_words_normalizes_text(text, expected):
    assert split_words(text) == expected


def test_word_hashes_equal_those_in_saved_models():
    assert hash_words(["123456789 a", ""]).tolist() == [[0xCBF43926 >> 1, 0xE8B7BE43 >> 1], [0, 0]]  # CRC-32


def test_vocabulary_keeps_the_most_frequent_words():
    words = np.stack([np.arange(1, MAX_VOCABULARY + 11), np.full(MAX_VOCABULARY + 10, 10**6)], 1)
    vocabulary, counts = select_vocabulary(words)
    assert (len(vocabulary), vocabulary[-1], counts[-1]) == (MAX_VOCABULARY, 10**6, len(words))


def test_text_detection_selects_phrases_and_changes_no_leaf():
    source = {
        n: {
            "blurb": f"warm hat {n}",
            "product name": f"wool hat {n % 3}",
            "brand": f"house of {n % 3}",
            "url": f"https://shop.example/warm-hat-{n}",
            "added": f"2024-01-{n + 1:02} 10:00",
        }
        for n in range(30)
    }
    detected, disabled = read_attributes(source), read_attributes(source, text="none")
    assert list(detected.content) == [(WORDS, "blurb"), (WORDS, "product name")] and disabled.content == {}
    assert detected.leaves == disabled.leaves and detected.parents == ["brand", "product name"]
    assert detected.detected_schema["left out as unique to each item"] == "added, url"
    assert list(read_attributes(source, columns="brand", text="url").content) == [(WORDS, "url")]


@needs_duckdb
def test_named_text_column_is_selected_and_not_split(tmp_path, monkeypatch):
    texts = install_fake_text_model(monkeypatch)
    path = write_lines(tmp_path / "items.csv", "item,Notes,title,size", "a,soft | a warm wool,hat,1", "b,,,2")
    attributes = read_attributes(path, columns="size", text="notes,title", text_model=MODEL_NAME)
    assert texts == ["hat. soft | a warm wool", ""]
    assert attributes.content[VECTORS, MODEL_NAME].any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "titel"}, "names 'titel', but only these have values"),
        ({"text": "year", "numeric": "year"}, "both name 'year'"),
        ({"text_model": MODEL_NAME, "text": "none"}, "found no text field"),
        ({"text_model": "missing"}, "cannot load the text model 'missing': no such model$"),
        ({"text_model": ""}, "must be a model name"),
    ],
)
def test_invalid_text_options_raise(monkeypatch, options, message):
    install_fake_text_model(monkeypatch)
    with pytest.raises(InputError, match=message):
        read_attributes({"a": {"title": "red hat", "year": 1}}, **options)


def test_text_model_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"fastsess\[text\]"):
        read_attributes({"a": {"title": "red hat"}}, text_model=MODEL_NAME)


def test_vectors_are_read_from_arrays_mappings_and_numpy_files(tmp_path):
    np.savez_compressed(tmp_path / "named.npz", embeddings=MATRIX[::-1], sku=np.array(IDS[::-1], "S"))
    np.save(tmp_path / "rows.npy", MATRIX)
    sources = [dict(zip(IDS, MATRIX.tolist(), strict=True)), (IDS, MATRIX), tmp_path / "named.npz"]
    for source in sources:
        assert_vectors_match(read_attributes(vectors=source))
    for source in [*sources, MATRIX, tmp_path / "rows.npy"]:
        assert_vectors_match(read_attributes(COLORS, vectors=source))
    assert_vectors_match(read_attributes(tmp_path / "named.npz"))


@needs_duckdb
def test_vectors_without_ids_follow_the_rows_of_the_table(tmp_path):
    path = write_lines(tmp_path / "items.csv", "item,color", "b,red", "007,", "a,blue")
    assert_vectors_match(read_attributes(path, vectors=MATRIX))


@needs_duckdb
@pytest.mark.parametrize(
    "format_vector", [lambda row: json.dumps(row.tolist()), str, lambda row: " ".join(map(str, row))]
)
def test_vector_column_is_detected_in_text(tmp_path, format_vector):
    rows = [f'{item},"{format_vector(row)}",7.5|8' for item, row in zip(IDS, MATRIX, strict=True)]
    path = write_lines(tmp_path / "items.csv", "item,embedding,sizes", "unembedded,NA,9.5", *rows)
    attributes = read_attributes(path)
    assert attributes.parents == ["sizes"] and attributes.detected_schema["vectors"].endswith("3 of 4 items")
    assert_vectors_match(attributes)
    assert_vectors_match(read_attributes(vectors=path))


@needs_duckdb
def test_vectors_are_read_from_parquet_and_frames(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"item_id": IDS, "embedding": list(MATRIX)})
    frame.to_parquet(tmp_path / "vectors.parquet")
    by_dimension = pandas.DataFrame(MATRIX, pandas.Index(IDS, name="id"))
    by_dimension.iloc[:, ::-1].assign(price=9.5).to_csv(tmp_path / "vectors.csv", sep=";", decimal=",")
    assert_vectors_match(read_attributes(tmp_path / "vectors.parquet"))
    series = frame.set_index("item_id")["embedding"][::-1]
    for source in (tmp_path / "vectors.parquet", tmp_path / "vectors.csv", by_dimension, series, frame["embedding"]):
        assert_vectors_match(read_attributes(COLORS, vectors=source))
    assert_vectors_match(read_attributes(frame.assign(image=list(-9 * MATRIX))), np.hstack([MATRIX, -MATRIX]))


def serialize_arrays(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (MATRIX[:2], "has 2 rows and no item ids, but the attributes have 3 rows"),
        ((IDS[:2], MATRIX), "2 item ids and 3 vectors"),
        ({"a": [1, 2], "b": [3, 4], "007": [1]}, r"item '007' has a vector of shape \(1,\); expected \(2,\)"),
        ({"a": [1, 2], "b": [np.nan, 4]}, "the vector of item 'b' has a missing"),
        ({"a": ["x", "y"]}, "must hold numbers"),
        ({"a": np.ones(5000)}, "2 to 4096 dimensions"),
        ({"a": [0, 0]}, "every vector"),
        ({"z": [1, 2]}, "no vector matches an item"),
        ((["a", "a"], MATRIX[:2]), "more than one vector for item 'a'"),
        (7, "cannot read item vectors from int"),
        (serialize_arrays(ids=np.array(IDS, object), vectors=MATRIX), "holds pickled objects"),
        (serialize_arrays(a=MATRIX[0], b=MATRIX[1]), "must hold one matrix"),
        (np.lib.format.MAGIC_PREFIX + b"\1\0", "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_vectors_raise(tmp_path, vectors, message):
    if isinstance(vectors, bytes):
        (tmp_path / "vectors").write_bytes(vectors)
        vectors = tmp_path / "vectors"
    with pytest.raises(InputError, match=message):
        read_attributes(COLORS, vectors=vectors)


@needs_duckdb
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["item,vector", 'a,"[0.1, 0.2]"', 'b,"[0.1, oops]"'], "column 'vector' .* item 'b' has a missing"),
        (["item,vector", "a,[0.1 0.2 ... 0.3]"], "item 'a' has a missing"),
        (["item,x,y", "a,0.1,0.2", "b,0.3,"], "item 'b' has a missing"),
        (["key,x,y", "a,0.1,0.2"], "needs a column item_id"),
    ],
)
def test_invalid_vector_table_raises(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_attributes(vectors=write_lines(tmp_path / "vectors.csv", *lines))


def test_merge_replaces_given_content_and_keeps_the_rest():
    older = read_attributes({"a": {"title": "red wool hat", "rating": 4.5}}, vectors={"a": [3, 4]})
    merged = older.merge_with(read_attributes({"a": {"Title": "cap"}, "b": {"Rating": 3}}))
    assert merged.content[WORDS, "title"].tolist() == [[hash_words(["cap"])[0, 0], 0, 0], [0, 0, 0]]
    assert merged.content[ContentKey(NUMBERS, "rating")].tolist() == [[4.5], [3]]
    np.testing.assert_allclose(merged.content[SUPPLIED_VECTORS], [[0.6, 0.8], [0, 0]], atol=2**-11)
    with pytest.raises(InputError, match="have 3 dimensions, but the model's have 2"):
        older.merge_with(read_attributes(vectors={"b": [1, 2, 3]}))


@needs_duckdb
def test_category_tree_keeps_content(tmp_path):
    tree = write_lines(tmp_path / "tree.csv", "category,parent", "hats,clothes")
    attributes = read_attributes({"a": {"category": "hats", "price": 9.5}}, vectors={"a": [1, 0]}, tree=tree)
    assert attributes.list_fields() == ["category", "category level 1", "price", "price (numbers)", "vectors"]
