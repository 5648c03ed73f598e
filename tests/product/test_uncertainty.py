"""Confidence intervals and the paired test treat the session as the sampling unit."""

import pickle

import numpy as np
import pytest

import fastsess
from fastsess.evaluation.uncertainty import compute_interval, compute_p_values, find_session_indices
from tests.helpers import get_dataset, get_fitted_model

SESSION_INDICES = np.repeat(np.arange(100), np.arange(100) % 12 + 1)


def draw_correlated_hits(rng, trial_count):
    """[trials, examples] with an expected value of 0.3, and a hit rate of its own in each session."""
    rates = rng.beta(0.3, 0.7, (trial_count, 100))[:, SESSION_INDICES]
    return (rng.random(rates.shape) < rates).astype(float)


def test_interval_covers_the_mean_of_correlated_examples():
    trials = draw_correlated_hits(np.random.default_rng(0), 1000)

    def compute_coverage(indices):
        return np.mean([low <= 0.3 <= high for low, high in (compute_interval(hits, indices) for hits in trials)])

    assert 0.93 <= compute_coverage(SESSION_INDICES) <= 0.97
    assert compute_coverage(np.arange(len(SESSION_INDICES))) < 0.75


def test_interval_of_equal_values_is_wilsons_for_the_session_count():
    assert compute_interval(np.ones(30), np.arange(30) // 3) == pytest.approx((0.7225, 1), abs=1e-4)
    assert compute_interval(np.array([0.0, 1.0]), np.zeros(2, int)) == pytest.approx((0.0546, 0.9454), abs=1e-4)


def test_report_intervals_are_unchanged_by_splitting_sessions_into_pairs(tmp_path):
    sessions = get_dataset()[1].to_lists()
    pairs = [(session[:end], session[end]) for session in sessions for end in range(1, len(session))]
    (tmp_path / "test.txt").write_bytes(pickle.dumps(tuple(map(list, zip(*pairs, strict=True)))))
    report, paired_report = (get_fitted_model().report(source) for source in (sessions, tmp_path / "test.txt"))
    assert report.intervals == paired_report.intervals and len(report.intervals) == 9
    assert all(low < report.metrics[name] < high < low + 0.2 for name, (low, high) in report.intervals.items())


def test_p_values_hold_their_level_and_detect_a_difference():
    rng = np.random.default_rng(0)
    differences = draw_correlated_hits(rng, 500) - draw_correlated_hits(rng, 500)
    assert 0.03 <= np.mean(np.array(compute_p_values(differences, SESSION_INDICES)) < 0.05) <= 0.08
    assert max(compute_p_values(differences[:20] + 0.4, SESSION_INDICES)) < 0.01
    assert compute_p_values(0 * differences[:1], SESSION_INDICES) == [1]
    assert compute_p_values(np.ones((1, 29)), np.arange(29)) == [None]


@pytest.mark.parametrize("order", ["shortest first", "longest first", "shuffled"])
@pytest.mark.parametrize("min_prefix_length", [1, 2])
def test_sessions_are_recovered_from_prefixes(order, min_prefix_length, tmp_path):
    rng = np.random.default_rng(0)
    sessions = [rng.integers(1, 1000, length).tolist() for length in rng.integers(3, 9, 50)]
    pairs = [(n, s[:end], s[end]) for n, s in enumerate(sessions) for end in range(min_prefix_length, len(s))]
    if order != "shortest first":
        pairs = pairs[::-1] if order == "longest first" else [pairs[index] for index in rng.permutation(len(pairs))]
    expected, prefixes, targets = map(list, zip(*pairs, strict=True))
    (tmp_path / "test.txt").write_bytes(pickle.dumps((prefixes, targets)))
    actual = find_session_indices(fastsess.read_sessions(tmp_path / "test.txt")).tolist()
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == 50
