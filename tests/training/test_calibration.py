"""Counts against naive loops, and calibration on sessions constructed so that one term dominates."""

from collections import Counter

import numpy as np
import pytest
import torch

import fastsess
from fastsess.data.click_counts import AGE_DECAY, ClickCounts
from fastsess.data.cooccurrence import CLOSE, NEXT, WIDE, build_cooccurrence_table
from fastsess.models import Batch
from fastsess.training.calibration_fit import fit_softmax_regression
from fastsess.training.validation import validate
from tests.helpers import create_recommender, every_model, get_dataset, get_fitted_model
from tests.training.random_sessions import generate_sessions, pack_sessions


def count_pairs_naively(sessions, window):
    counts, radius = Counter(), len(window.weights) // 2
    for session in sessions:
        for position, item in enumerate(session):
            for other_position, neighbor in enumerate(session):
                if abs(other_position - position) <= radius and (window.include_self or neighbor != item):
                    counts[item, neighbor] += window.weights[other_position - position + radius]
    return +counts


@pytest.mark.parametrize("window", [NEXT, CLOSE, WIDE])
@pytest.mark.parametrize("k", [1, 4, 20])
def test_cooccurrence_table_holds_top_k_counts(window, k):
    sessions = generate_sessions(0)
    expected = count_pairs_naively(sessions, window)
    table = build_cooccurrence_table(*pack_sessions(sessions), 13, k, window)
    for item in range(13):
        counts = sorted((count for (source, _), count in expected.items() if source == item), reverse=True)
        listed = [expected[item, neighbor] for neighbor in table.items[item] if neighbor >= 0]
        assert listed == pytest.approx(counts[:k]) == table.counts[item, : len(listed)]
        assert table.totals[item] == pytest.approx(sum(counts))


def test_incremental_counts_match_single_pass():
    older, newer = generate_sessions(1, 9), generate_sessions(2)
    previous = ClickCounts.from_sessions(*pack_sessions(older), 9)
    incremental = ClickCounts.from_sessions(*pack_sessions(newer), 12, previous).to_arrays()
    for name, array in ClickCounts.from_sessions(*pack_sessions(older + newer), 12).to_arrays().items():
        if name not in ("recent", "companions.items"):  # these decay at another rate, or tie to within rounding
            np.testing.assert_allclose(incremental[name], array, rtol=1e-5, err_msg=name)


def test_count_features_match_naive_frequencies():
    sessions, prefixes = generate_sessions(3), [[4], [1, 12, 2, 1], [4, 5]]  # 12 was never clicked
    counts, batch = ClickCounts.from_sessions(*pack_sessions(sessions), 12), Batch.from_lists(prefixes)
    successors, neighbors = count_pairs_naively(sessions, NEXT), count_pairs_naively(sessions, WIDE)
    features = counts.compute_features(batch.node_offsets.numpy(), batch.node_item.numpy(), batch.node_age.numpy())
    assert features.items[features.node_entry].tolist() == batch.node_item.tolist()
    for prefix, start, end in zip(prefixes, features.offsets, features.offsets[1:], strict=False):
        recency = {item: AGE_DECAY ** prefix[::-1].index(item) for item in prefix}
        assert sorted(features.items[start:end]) == sorted({*range(12), *prefix})
        for item, frequencies in zip(features.items[start:end], features.frequencies[start:end], strict=True):
            by_node = {
                node: neighbors[node, item] / (counts.cooccurrences.totals[node] + 5) for node in recency if node < 12
            }
            assert frequencies == pytest.approx(
                [
                    successors[prefix[-1], item] / (counts.successors.totals[prefix[-1]] + 2),
                    sum(by_node[node] * recency[node] for node in by_node) / sum(recency.values()),
                    sum(by_node.values()) / len(recency),
                ],
                rel=1e-5,
            )


def test_trend_rises_for_recently_clicked_item():
    counts = ClickCounts.from_sessions(*pack_sessions([[0, 1]] * 50 + [[2, 1]] * 50), 3)
    falling, constant, rising = counts.compute_trend()
    assert falling < -1 and abs(constant) < 0.1 and rising > 0.5


def test_softmax_regression_recovers_weights():
    torch.manual_seed(0)
    terms, weights = torch.randn(6000, 10, 3), torch.tensor([0.6, 2.0, -1.0])
    target_indices = torch.multinomial((terms @ weights).softmax(1), 1)[:, 0]
    torch.testing.assert_close(fit_softmax_regression(terms, target_indices), weights, atol=0.1, rtol=0)
    assert fit_softmax_regression(terms[:0], target_indices[:0]).tolist() == [1, 0, 0]


def test_calibration_corrects_low_repeat_score():
    model = create_recommender().fit(get_dataset()[0], max_steps=1, progress=False).fitted_model
    # 40 copies, since the weights fitted on few examples are shrunk.
    repeats = fastsess.read_sessions([[item, item] for item in model.catalogue.ids] * 40)
    model.network.repeat_score.out.bias.data.fill_(-3)
    examples = model.build_prefixes(repeats, *repeats.get_example_ranges())
    raw, calibrated = (validate(model.network, examples, 9, counts) for counts in (None, model.catalogue.counts))
    assert raw.metrics["mrr@20"] < 0.5 and calibrated.metrics["mrr@20"] > 0.95


@pytest.mark.parametrize("settings", [{"epochs": 1}, {"validate": False}, {"epochs": 1, "validate": False}])
def test_calibration_is_fitted_and_every_example_is_trained_on(settings):
    model = create_recommender(**settings).fit(get_dataset()[0], progress=False)
    first, last = model.run.history[0], model.run.history[-1]
    assert model.fitted_model.network.calibration.all()
    assert "hr@20" in first and first["examples"] + last["examples"] == get_dataset()[0].n_examples


def test_validate_false_never_stops_early():
    model = create_recommender(epochs=6, validate=False, patience=1, learning_rate=0, item_learning_rate=0)
    stages = [row["stage"] for row in model.fit(get_dataset()[0], progress=False).run.history]
    assert stages == ["steady"] * 4 + ["anneal"] * 2 + ["newest"]


def test_calibration_without_any_held_out_stage_raises():
    with pytest.raises(fastsess.InputError, match="calibrate=true needs held-out sessions"):
        create_recommender(recipe="paper", calibrate=True, validate=False).fit(get_dataset()[0], progress=False)


def test_validation_counts_exclude_validation_sessions():
    """The random last clicks are predictable only from counts that include the sessions themselves."""
    rng = np.random.default_rng(0)
    model = create_recommender(epochs=2).fit(rng.integers(600, size=(3000, 2)).tolist(), progress=False)
    assert model.run.history[0]["hr@5"] < 0.1


@every_model
def test_validation_matches_evaluation(name):
    model, test = get_fitted_model(name).fitted_model, get_dataset()[0].take(slice(60))
    validation = validate(
        model.network, model.build_prefixes(test, *test.get_example_ranges()), 40, model.catalogue.counts
    )
    copy = create_recommender(name).fit(get_dataset()[0], max_steps=1, progress=False)
    copy.fitted_model.network.load_state_dict(model.network.state_dict() | {"calibration": validation.calibration})
    copy.fitted_model.network.ranker.zero_()  # validation precedes the ranker's fit
    assert copy.evaluate(test, allow_overlap=True)["mrr@20"] == pytest.approx(validation.metrics["mrr@20"], abs=2e-3)
