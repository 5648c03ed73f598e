"""Training sessions are recognized: they are rejected as test data, and never validate a warm start."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastsess
from fastsess.data.session_hashes import find_trained_lengths, hash_sessions
from fastsess.data.splitting import keep_clicks
from fastsess.data.synthetic import generate_shop
from tests.helpers import (
    TINY_ARGUMENTS,
    create_recommender,
    get_dataset,
    get_fitted_model,
    run_cli,
    run_cli_json,
    write_log,
)

SESSIONS = generate_shop(400, 60, seed=1)[0].prepared()
VARIANTS = {
    "unchanged": lambda sessions: sessions,
    "no times": lambda sessions: replace(sessions, times=None),
    "shifted times": lambda sessions: replace(sessions, times=sessions.times + 3600),
    "renumbered": lambda sessions: replace(sessions, session_ids=np.arange(len(sessions))),
    "lists": lambda sessions: sessions.to_lists(),
    "reversed lists": lambda sessions: sessions.to_lists()[::-1],
}


def drop_last_clicks(sessions):
    keep = np.ones(len(sessions.clicks), bool)
    keep[sessions.offsets[1:] - 1] = False
    return keep_clicks(sessions, keep)


@pytest.mark.parametrize("convert", VARIANTS.values(), ids=VARIANTS)
def test_evaluate_rejects_training_sessions_and_accepts_later_ones(convert, tmp_path):
    get_fitted_model().save(tmp_path)
    model, mixed = fastsess.load(tmp_path), convert(SESSIONS.split(0.4)[1])
    for method in (model.evaluate, model.report):
        with pytest.raises(fastsess.InputError, match=r"training sessions.*allow_overlap=True"):
            method(mixed)
    assert model.evaluate(mixed, allow_overlap=True)["examples"] == SESSIONS.split(0.4)[1].n_examples
    assert model.evaluate(convert(get_dataset()[1]))["examples"] == get_dataset()[1].n_examples


def test_one_training_session_is_found_by_id():
    train, test, _ = get_dataset()
    with pytest.raises(fastsess.InputError, match=f"^{train.lengths[-1] - 1} of the"):
        get_fitted_model().evaluate(SESSIONS.take(slice(-len(test) - 1, None)))


def test_prefix_target_pairs_of_training_sessions_are_rejected(tmp_path):
    pairs = [(clicks[:end], clicks[end]) for clicks in get_dataset()[0].to_lists() for end in range(1, len(clicks))]
    (tmp_path / "test.txt").write_bytes(pickle.dumps(tuple(map(list, zip(*pairs, strict=True)))))
    with pytest.raises(fastsess.InputError, match="training sessions"):
        get_fitted_model().evaluate(tmp_path / "test.txt")


@pytest.mark.parametrize("has_times", [True, False])
def test_grown_session_matches_by_its_trained_prefix(has_times):
    sessions = SESSIONS if has_times else replace(SESSIONS, times=None)
    lengths = find_trained_lengths(hash_sessions(drop_last_clicks(sessions)), sessions)
    assert lengths.tolist() == (sessions.lengths - 1).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("item_count", [4, 30, 1000])
@pytest.mark.parametrize("session_count", [20, 3000])
@pytest.mark.parametrize("reuses_ids", [False, True])
def test_equal_items_by_chance_are_not_overlap(seed, item_count, session_count, reuses_ids):
    rng = np.random.default_rng(seed)

    def sample_sessions():
        lengths = 1 + rng.geometric(0.5, session_count)
        sessions = fastsess.read_sessions([(rng.zipf(1.3, length) % item_count).tolist() for length in lengths])
        return replace(sessions, session_ids=np.arange(session_count)) if reuses_ids else sessions

    assert not find_trained_lengths(hash_sessions(sample_sessions()), sample_sessions()).any()


def test_hashes_depend_on_id_text_and_click_order():
    hashes = hash_sessions(fastsess.read_sessions([[7, 8], ["8", "7"], ["007", 8]]))
    assert len(np.unique(hashes, axis=0)) == 3
    assert (hashes[0] == hash_sessions(fastsess.read_sessions([["7", "8"]]))).all()


@pytest.mark.parametrize("variant", ["unchanged", "no times", "lists"])
def test_warm_start_validates_and_counts_only_new_sessions(variant):
    convert, (old, new) = VARIANTS[variant], SESSIONS.split(0.05)  # a tenth of all sessions would include old ones
    model = create_recommender().fit(convert(old), progress=False).fit(convert(SESSIONS), progress=False)
    assert model.run.history[-1]["examples"] == new.take(slice(1, None)).n_examples  # all but the first new session
    assert model.fitted_model.catalogue.clicks.sum() == len(SESSIONS.clicks)
    assert len(model.fitted_model.session_hashes) == len(SESSIONS)


def test_warm_start_on_the_same_sessions_keeps_calibration_and_counts():
    model = create_recommender().fit(SESSIONS, progress=False)
    before = model.fitted_model
    model.fit(SESSIONS, progress=False)
    assert not any("hr@20" in row for row in model.run.history)
    assert torch.equal(model.fitted_model.network.calibration, before.network.calibration)
    assert model.fitted_model.catalogue.clicks.tolist() == before.catalogue.clicks.tolist()


def test_warm_start_counts_only_the_new_clicks_of_grown_sessions():
    sessions = SESSIONS.take(SESSIONS.lengths > 2)
    model = (
        create_recommender()
        .fit(drop_last_clicks(sessions).compact_items(), progress=False)
        .fit(sessions, progress=False)
    )
    assert not any("hr@20" in row for row in model.run.history)
    assert model.fitted_model.catalogue.clicks.sum() == len(sessions.clicks)


def test_warm_start_remembers_the_base_models_sessions():
    model = create_recommender().fit(get_dataset()[0], progress=False).fit(get_dataset()[1], progress=False)
    with pytest.raises(fastsess.InputError, match="training sessions"):
        model.evaluate(get_dataset()[0])


def test_command_line_rejects_overlap_before_training(tmp_path):
    pytest.importorskip("duckdb")
    log, model, other = write_log(tmp_path / "log.csv", SESSIONS), tmp_path / "model", tmp_path / "other"
    run_cli_json("train", log, "--out", model, *TINY_ARGUMENTS)
    for arguments in (
        ["evaluate", model, log, "--test", 0.2],
        ["train", log, "--test", 0.2, "--from", model, "--out", other / "warm"],
        ["train", log, "--test", log, "--out", other / "new", *TINY_ARGUMENTS],
    ):
        status, stdout, stderr = run_cli(*arguments)
        assert (status, stdout) == (2, "") and "--allow-overlap" in stderr
        assert "epoch 1" not in stderr
        assert run_cli_json(*arguments, "--allow-overlap")["test"]["examples"] > 0
