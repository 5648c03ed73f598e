"""Training, cold items, saving and warm starts with numbers, text and pretrained vectors."""

import functools
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastsess
from fastsess.experiments.result_cache import compute_digest
from fastsess.nn.attribute_content import ContentProjection
from fastsess.serialization import storage
from tests.fake_text_model import MODEL_NAME, install_fake_text_model
from tests.helpers import have_equal_weights, run_cli_json

GROUPS = "abcd"
ITEMS = [f"{group}-{n}" for group in GROUPS for n in [*range(6), "new"]]
SETTINGS = {"width": 16, "epochs": 3, "batch_size": 32}


def generate_sessions(count=300):
    """Sessions stay within a group."""
    rng = np.random.default_rng(0)
    return [[f"{group}-{n}" for n in rng.permutation(6)[:3]] for group in rng.choice([*GROUPS], count)]


def build_attributes(*kinds):
    """Only content identifies an item's group: all prices share one bin, and every title is unique."""
    rng, groups = np.random.default_rng(0), np.array([GROUPS.index(item[0]) for item in ITEMS])
    rows = {item: {} for item in ITEMS}
    for index, item in enumerate(ITEMS):
        if "numbers" in kinds:
            rows[item]["price"] = 100 + 10 * groups[index] + (0.5 if "new" in item else rng.random())
        if "words" in kinds:
            rows[item]["title"] = f"the {item[0] * 5} number{index}"
    vectors = (ITEMS, 3 + np.eye(8)[groups] + 0.1 * rng.normal(size=(len(ITEMS), 8))) if "vectors" in kinds else None
    return fastsess.read_attributes(None if kinds == ("vectors",) else rows, vectors=vectors)


def fit_model(attributes, **options):
    return fastsess.Recommender(attributes=attributes, **SETTINGS).fit(generate_sessions(), progress=False, **options)


@functools.cache
def get_cached_model(*kinds):
    return fit_model(build_attributes(*kinds))


@pytest.mark.parametrize("kind", ["numbers", "words", "vectors"])
def test_content_alone_ranks_the_cold_item_of_the_session_group_first(kind):
    model = get_cached_model(kind)
    result = model.recommend([[f"{group}-0"] for group in GROUPS], k=1, cold=True, allow=model.cold_item_ids)
    assert result.items == [[f"{group}-new"] for group in GROUPS]


def test_cold_features_equal_training_features():
    content = build_attributes("numbers", "words", "vectors").content
    projection, rows = ContentProjection(content, 4), [9, 2, 9]
    torch.nn.init.normal_(projection.weight)
    expected = projection()[rows]
    torch.testing.assert_close(projection(torch.tensor(rows)), expected)
    parts = [projection.encode_cold_items({key: array[rows]}, len(rows)) for key, array in content.items()]
    assert all(part.any() for part in parts)
    torch.testing.assert_close(sum(parts), expected)


def test_missing_content_projects_to_zero():
    attributes = build_attributes("numbers", "words", "vectors").for_items(["undescribed", *ITEMS])
    projection = ContentProjection(attributes.content, 4)
    torch.nn.init.normal_(projection.weight)
    assert projection().any(1).tolist() == [False] + [True] * len(ITEMS)


@pytest.mark.parametrize("kinds", [("vectors",), ("numbers", "words", "vectors")])
def test_saved_model_gives_equal_scores(tmp_path, kinds):
    model = get_cached_model(*kinds)
    model.save(tmp_path)
    expected, actual = (m.recommend([["a-1", "b-new"]], k=99, cold=True) for m in (model, fastsess.load(tmp_path)))
    assert (actual.items, actual.scores) == (expected.items, expected.scores)


def test_text_model_is_needed_only_for_new_text(tmp_path, monkeypatch):
    encoded_texts = install_fake_text_model(monkeypatch)
    titles = {item: {"title": f"the {item[0] * 5} no{index}"} for index, item in enumerate(ITEMS)}
    fit_model(fastsess.read_attributes(titles, text_model=MODEL_NAME), out=tmp_path)
    with monkeypatch.context() as context:
        context.setitem(sys.modules, "sentence_transformers", None)
        loaded = fastsess.load(tmp_path)
        assert loaded.recommend([["c-new"]], k=1).items[0][0][0] == "c"
    encoded_texts.clear()
    loaded.add_cold_items({"fresh": {"Title": "ddddddd"}})  # an unknown word, which only the text model can encode
    assert encoded_texts == ["ddddddd"] and loaded.recommend([["fresh"]], k=1).items[0][0][0] == "d"


def test_add_cold_items_rejects_item_with_unknown_words():
    with pytest.raises(fastsess.InputError, match=r"no new item shares.*'stray'"):
        get_cached_model("words").add_cold_items({"stray": {"title": "unseen words"}})


def test_warm_start_keeps_content_weights_when_rows_move(tmp_path):
    base = get_cached_model("words")
    base.save(tmp_path)
    model = fastsess.load(tmp_path).configure(learning_rate=0)
    additions = fastsess.read_attributes({"e-0": {"title": "a new line", "price": 3.5}}, vectors={"e-0": [1, 2]})
    model.fit([["e-0", "a-0"], ["a-1", "e-0"]], attributes=additions, progress=False)
    before, after = (m.fitted_model.network.encoder.content for m in (base, model))
    rows = [after.row_names.index(name) for name in before.row_names]
    assert rows != list(range(len(rows))) and before.weight.any()
    assert torch.equal(after.weight[rows], before.weight)


def test_resume_equals_unbroken_run_and_rejects_changed_content(tmp_path):
    attributes = build_attributes("vectors")
    changed = fastsess.read_attributes(vectors=(ITEMS, np.eye(len(ITEMS))))
    fit_model(attributes, out=tmp_path, max_steps=5)
    with pytest.raises(fastsess.InputError, match="the data differs"):
        fit_model(changed, out=tmp_path, resume=True)
    assert have_equal_weights(fit_model(attributes, out=tmp_path, resume=True), get_cached_model("vectors"))
    assert compute_digest(attributes) != compute_digest(changed)


def test_checkpoint_of_older_release_resumes_without_content(tmp_path):
    attributes = build_attributes("numbers")
    fit_model(replace(attributes, content={}), out=tmp_path, max_steps=5)
    metadata, tensors = storage.read(tmp_path / storage.CHECKPOINT)
    del metadata["run"]["supports_content"]
    storage.write(tmp_path / storage.CHECKPOINT, metadata, tensors)
    model = fit_model(attributes, out=tmp_path, resume=True)
    assert model.run.finished and model.attributes.content == {}


@pytest.mark.parametrize(("recipe", "step_mode"), [("paper", "eager"), ("paper", "static"), ("fast", "static")])
def test_content_without_leaves_trains_in_every_mode(recipe, step_mode):
    attributes = build_attributes("words", "vectors")
    initial, trained = (
        fastsess.Recommender("srgnn", attributes, recipe, width=8, learning_rate=learning_rate)
        .fit(generate_sessions(40), max_steps=2, step_mode=step_mode, progress=False)
        .fitted_model.network.encoder.content.weight
        for learning_rate in (0, 0.01)
    )
    assert trained.isfinite().all() and not torch.equal(initial, trained)


def test_filters_use_leaves_and_not_content():
    model = get_cached_model("numbers", "words", "vectors")
    assert model.recommend([["a-0"]], where={"title": "the bbbbb number7"}).items == [["b-0"]]
    assert model.recommend([["a-0"]], where={"title": "bbbbb"}).items == [[]]
    assert len(model.recommend([["a-0"]], k=99, where={"price": "100 to 150"}).items[0]) == len(model.item_ids)
    with pytest.raises(fastsess.InputError, match=r"filters need categorical attributes.*vectors"):
        get_cached_model("vectors").recommend([["a-0"]], where={"color": "red"})


def test_commands_accept_text_and_vectors(tmp_path):
    pytest.importorskip("duckdb")
    log, items, model = tmp_path / "log.jsonl", tmp_path / "items.csv", tmp_path / "model"
    log.write_text("\n".join(json.dumps({"session": n, "items": s}) for n, s in enumerate(generate_sessions(40))))
    items.write_text("\n".join(["item,label", *(f"{item},{item}" for item in ITEMS)]))
    np.save(tmp_path / "rows.npy", np.eye(len(ITEMS)))
    np.savez(tmp_path / "new.npz", ids=["fresh"], vectors=np.eye(len(ITEMS))[:1])
    options = ["--items", items, "--items-text", "label", "--items-vectors", tmp_path / "rows.npy"]
    report = run_cli_json("inspect", log, *options)["attributes"]
    assert (report["content"], report["clicked_items_with_attributes"]) == (["vectors", "label (words)"], 24)
    run_cli_json("train", log, *options, "--out", model, "--set", "epochs=1")
    assert (
        "fresh" in run_cli_json("recommend", model, "a-0", "-k", 99, "--cold", "--items", tmp_path / "new.npz")["items"]
    )
