"""Attribute filters, caps, re-ranking, similar items and explanations, against the unfiltered ranking."""

import functools
import json
from collections import Counter

import numpy as np
import pytest

import fastsess
from fastsess.inference import item_index, streaming
from tests.helpers import get_dataset, get_fitted_model, get_scores_by_item, run_cli, run_cli_json, write_log

ROUNDING = 4e-6  # four float32 ulps of a score near 12; BLAS rounds a subset of the rows differently
ARCHITECTURES = pytest.mark.parametrize("name", ["srgnn", "tagnn"])  # without and with target attention


@functools.cache
def get_item_values():
    attributes, values = get_dataset()[2], {}
    for item, _, leaf in attributes.triples:
        values.setdefault(attributes.item_ids[item], {}).update([attributes.leaves[leaf]])
    return values


def get_sessions():
    return [*get_dataset()[1].to_lists()[:7], []]


def rank_all(model, **options):
    return model.recommend(get_sessions(), k=999, **options)


def apply_caps(items, caps, item_values):
    counts, selected = Counter(), []
    for item in items:
        leaves = [(field, value) for field in caps for value in np.ravel(item_values.get(item, {}).get(field, []))]
        if all(counts[leaf] < caps[leaf[0]] for leaf in leaves):
            selected.append(item)
            counts.update(leaves)
    return selected


@pytest.fixture(params=["quantized", "masked", "gathered"])
def search_strategy(request, monkeypatch):
    if request.param != "quantized":
        monkeypatch.setattr(item_index, "ROWS_PER_SCAN", 0)
        monkeypatch.setattr(item_index, "MAX_GATHER_FRACTION", request.param == "gathered")


@pytest.fixture
def model_directory(tmp_path):
    get_fitted_model(attributes=True).save(tmp_path / "model")
    return tmp_path / "model"


@ARCHITECTURES
@pytest.mark.usefixtures("search_strategy")
def test_filters_per_session_apply_before_top_k(name):
    model, values = get_fitted_model(name, attributes=True), get_item_values()
    first = values[model.item_ids[0]]
    where = [{"colour": ["red", "blue"]}, None, {"colour": "no such value"}, {key: first[key] for key in first}] * 2
    where_not = {"brand": values[model.item_ids[-1]]["brand"]}
    unfiltered = rank_all(model, exclude_seen=True)
    result = model.recommend(get_sessions(), 5, where=where, where_not=where_not, exclude_seen=True)
    for row, condition in enumerate(where):
        expected = [
            item
            for item in unfiltered.items[row]
            if all(values[item][field] in np.ravel(allowed) for field, allowed in (condition or {}).items())
            and values[item]["brand"] != where_not["brand"]
        ][:5]
        assert result.items[row] == expected
        assert result.scores[row] == pytest.approx(
            [get_scores_by_item(unfiltered, row)[item] for item in expected], abs=ROUNDING
        )
    assert [len(row) for row in result.items[:3]] == [5, 5, 0]


@ARCHITECTURES
@pytest.mark.parametrize(("k", "caps"), [(6, {"colour": 1}), (3, {"category": 1}), (9, {"colour": 2, "brand": 3})])
def test_max_per_equals_greedy_selection_from_full_ranking(name, k, caps, monkeypatch):
    monkeypatch.setattr("fastsess.inference.caps.CAPPED_SEARCH_FACTOR", 1)  # forces repeated searches
    model = get_fitted_model(name, attributes=True)
    unfiltered = rank_all(model, exclude_seen=True, deny=model.item_ids[-3:]).items
    result = model.recommend(get_sessions(), k, max_per=caps, exclude_seen=True, deny=model.item_ids[-3:])
    assert result.items == [apply_caps(row, caps, get_item_values())[:k] for row in unfiltered]
    assert result.items != [row[:k] for row in unfiltered]


def test_filter_attributes_support_multiple_and_missing_values(tmp_path):
    get_fitted_model().save(tmp_path)
    model = fastsess.load(tmp_path)
    with pytest.raises(fastsess.InputError, match="set_filter_attributes"):
        rank_all(model, where={"tag": "a"})
    tags = {item: {"tag": [["a"], ["a", "b"], ["c"]][index % 3]} for index, item in enumerate(model.item_ids[5:])}
    unfiltered = rank_all(model)
    assert rank_all(model.set_filter_attributes(tags)).scores == unfiltered.scores
    assert rank_all(model, max_per={"tag": 2}).items == [apply_caps(row, {"tag": 2}, tags) for row in unfiltered.items]
    assert set(rank_all(model, where={"tag": " B"}).items[0]) == {item for item in tags if "b" in tags[item]["tag"]}
    assert set(rank_all(model, where_not={"tag": ["a", "c"]}).items[0]) == set(model.item_ids[:5])


@ARCHITECTURES
@pytest.mark.usefixtures("search_strategy")
def test_candidates_are_reranked_with_unchanged_scores(name):
    model = get_fitted_model(name, attributes=True)
    candidates = [[*model.item_ids[row::9], "unknown", model.item_ids[row]] for row in range(8)]
    candidates[1:3] = [], None
    unfiltered, result = rank_all(model), rank_all(model, candidates=candidates)
    for row, listed in enumerate(candidates):
        scores = get_scores_by_item(unfiltered, row)
        assert result.items[row] == [item for item in scores if listed is None or item in listed]
        assert result.scores[row] == pytest.approx([scores[item] for item in result.items[row]], abs=ROUNDING)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_similar_equals_cosine_ranking(recipe):
    model = get_fitted_model("srgnn", recipe, True)
    ids, vectors = model.item_ids, model.item_vectors()[:, :-1]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    result = model.similar([ids[3], "unknown"], k=5, where_not={"colour": "red"})
    cosines = {item: value for item, value in zip(ids, vectors @ vectors[3], strict=True) if item != ids[3]}
    expected = sorted((item for item in cosines if get_item_values()[item]["colour"] != "red"), key=cosines.get)[::-1]
    assert result.items[0] == expected[:5]
    assert result.scores[0] == pytest.approx([cosines[item] for item in expected[:5]], abs=1e-6)
    assert (result.fallback.tolist(), result.session_ids.tolist()) == ([False, True], [ids[3], "unknown"])
    with pytest.raises(fastsess.InputError, match="items must be a list"):
        model.similar(ids[3])


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_explanation_terms_match_independent_values(recipe):
    model, sessions = get_fitted_model("srgnn", recipe, True), get_sessions()
    result = rank_all(model, explain=True)
    terms = {name: np.array(values) for name, values in result.explanations.items()}
    np.testing.assert_allclose(sum(terms.values()), result.scores, atol=1e-5)
    vectors = model.item_vectors()[[[model.item_ids.index(item) for item in row] for row in result.items[:-1]]]
    products = np.einsum("bkd,bd->bk", vectors[:, :, :-1], model.session_vectors(sessions)[:-1, :-1])
    np.testing.assert_allclose(terms["network"][:-1], products, atol=1e-5)
    np.testing.assert_array_equal(terms["popularity"][:-1], vectors[:, :, -1])
    is_seen = np.array([np.isin(row, session) for row, session in zip(result.items, sessions, strict=True)])
    np.testing.assert_array_equal(terms["repeat"] != 0, is_seen & (recipe == "fast"))
    assert terms["cooccurrence"][~is_seen].any() == (recipe == "fast")
    assert terms["popularity"][-1].tolist() == result.scores[-1]
    assert result.columns()["repeat"].tolist() == terms["repeat"].ravel().tolist()
    assert rank_all(model).explanations is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"size": "S"}}, "unknown attribute field 'size'; the fields are"),
        ({"where": [None, None]}, "where has 2 entries for 1 sessions"),
        ({"where": "colour=red"}, "where must be a list"),
        ({"where_not": ["red"]}, r"where_not\[0\] must map"),
        ({"max_per": {"colour": 0}}, "at least 1"),
        ({"max_per": 2}, "max_per must map"),
        ({"candidates": ["item-1"]}, r"candidates\[0\] must be a list"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(fastsess.InputError, match=message):
        get_fitted_model(attributes=True).recommend([["item-1"]], **options)


def test_commands_equal_python_calls(model_directory, tmp_path):
    model = get_fitted_model(attributes=True)
    item, candidates = model.item_ids[0], model.item_ids[::2]
    (tmp_path / "candidates.txt").write_text("\n".join(candidates))
    flags = ["--where", "colour=red", "--where", "colour=blue", "--where-not", "colour=blue", "--max-per", "category=1"]
    options = {"where": {"colour": ["red", "blue"]}, "where_not": {"colour": "blue"}, "max_per": {"category": 1}}
    assert run_cli_json("similar", model_directory, item, *flags)["items"] == model.similar([item], **options).items[0]
    arguments = ["recommend", model_directory, item, *flags, "--candidates", tmp_path / "candidates.txt", "--explain"]
    actual, expected = (
        run_cli_json(*arguments),
        model.recommend([[item]], candidates=[candidates], explain=True, **options),
    )
    assert actual["items"] == expected.items[0] != []
    assert actual["explanations"] == {name: rows[0] for name, rows in expected.explanations.items()}
    assert "cooccurrence" in run_cli(*arguments)[1]
    assert "--max-per takes FIELD=N" in run_cli("similar", model_directory, item, "--max-per", "brand=x")[2]


@pytest.mark.parametrize("chunk_session_count", [2, 3])
def test_session_filters_file_overrides_options(chunk_session_count, model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_SESSION_COUNT", chunk_session_count)
    duckdb = pytest.importorskip("duckdb")
    model, sessions, path = (
        get_fitted_model(attributes=True),
        get_dataset()[1].take(slice(3)),
        tmp_path / "filters.jsonl",
    )
    ids, where = sessions.session_ids.tolist(), [{"colour": "red"}, {"colour": "blue"}, {"colour": "red"}]
    records = [{"session": ids[1], "where": where[1]}, {"session": ids[2], "candidates": model.item_ids[:30]}]
    path.write_text("\n".join(map(json.dumps, records)))
    arguments = ["recommend", model_directory, "--sessions", write_log(tmp_path / "log.csv", sessions)]
    arguments += ["--out", tmp_path / "next.parquet", "--where", "colour=red", "--session-filters", path]
    run_cli_json(*arguments)
    expected = model.recommend(sessions, where=where, candidates=[None, None, model.item_ids[:30]]).columns()["item"]
    assert duckdb.read_parquet(str(tmp_path / "next.parquet")).fetchnumpy()["item"].tolist() == expected.tolist()
    for text, message in [('{"session": "?"}', "not in --sessions"), ("[]", "must be an object"), ("{", "valid JSON")]:
        path.write_text(text)
        assert message in run_cli(*arguments)[2]
