from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from fastsess.data import is_split_spec, read_sessions
from fastsess.data.summaries import FilterStatistics
from fastsess.data.synthetic import generate_shop
from fastsess.errors import InputError

DAY = 86400


@pytest.fixture(scope="module")
def dataset():
    return generate_shop(2_000, 100)[0]


def test_split_assigns_sessions_by_end_time():
    lists = [["late", "new"], ["a", "b"], ["a", "c"], ["alone"]]
    times = [[9 * DAY, 10 * DAY], [0, 1], [2, 8 * DAY + 1], [9 * DAY]]
    train, test = read_sessions(lists, times=times).split("2d")
    assert train.to_lists() == [["a", "b"]]
    assert train.item_ids.tolist() == ["a", "b"]
    assert test.to_lists() == [["a", "c"], ["late", "new"]]
    assert test.removals == (FilterStatistics("one-click test sessions", 1, 1, 1),)


@pytest.mark.parametrize("spec", [0.2, "0.2", "20%", np.float64(0.2)])
def test_split_by_fraction_needs_no_timestamps(spec):
    lists = [[n, n + 1] for n in range(10)]
    assert [part.to_lists() for part in read_sessions(lists).split(spec)] == [lists[:8], lists[8:]]


def test_split_does_not_leak_test_rows(dataset):
    train, _ = dataset.split("7d", min_item_count=30)
    is_test = np.repeat(dataset.times[dataset.offsets[1:] - 1] > dataset.times.max() - 7 * DAY, dataset.lengths)
    changed = replace(dataset, clicks=np.where(is_test, 99, dataset.clicks))
    other, _ = changed.split(timedelta(days=7), min_item_count=30)
    assert len(train.item_ids) < 100
    assert train.item_ids.tolist() == other.item_ids.tolist()
    assert np.array_equal(train.clicks, other.clicks)


def test_rare_items_are_counted_on_training_rows():
    train, test = read_sessions([[1, 2, 3], [2, 1], [3], [1, 4], [3, 3, 3]]).split(0.2, min_item_count=2)
    assert train.to_lists() == [[1, 2], [2, 1]]
    assert test.to_lists() == [[3, 3, 3]]
    assert train.removals == (
        FilterStatistics("one-click sessions", 1, 1, 0),
        FilterStatistics("items with under 2 clicks", 3, 1, 2),
    )


def test_dropping_rare_items_adds_no_targets():
    sessions = replace(read_sessions([[9, 1, 2, 1], [1, 2, 2]]), first_target=np.array([3, 1]))
    assert sessions.prepared(min_item_count=2).first_target.tolist() == [2, 1]


def test_hold_out_reuses_the_split_spec(dataset):
    train, _ = dataset.split("7d")
    fit, validation = train.hold_out()
    assert fit.to_lists() + validation.to_lists() == train.to_lists()
    assert fit.item_ids is validation.item_ids is train.item_ids
    assert fit.times.max() <= train.times.max() - 7 * DAY < validation.times[validation.offsets[1:] - 1].min()


def test_hold_out_takes_at_most_half(dataset):
    train, _ = dataset.split("25d")
    assert len(train.hold_out()[1]) == round(len(train) / 10)


def test_default_validation_is_capped():
    assert read_sessions([[1, 2, 3]] * 100_000).hold_out()[1].n_examples == 10_000


def test_split_keeps_examples_in_tiny_datasets():
    assert [len(part) for part in read_sessions([[1, 2]]).hold_out()] == [1, 0]
    assert [part.to_lists() for part in read_sessions([[1, 2], [2, 3], [4]]).split()] == [[[1, 2]], [[2, 3]]]


def test_take_compacts_items():
    sessions = read_sessions([[1, 2], [3], [4, 2]], times=[[1, 2], [3], [4, 5]])
    subset = sessions.take([2, 1])
    assert (subset.clicks.tolist(), subset.item_ids.tolist()) == ([0, 1, 2], [4, 2, 3])
    assert subset.times.tolist() == [4, 5, 3]
    assert sessions.take([]).to_lists() == []


@pytest.mark.parametrize("spec", [0, 1, 7, -0.1, "0d", "soon", float("nan")])
def test_split_rejects_invalid_specs(dataset, spec):
    with pytest.raises(InputError, match="test must be"):
        dataset.split(spec)


def test_split_errors_name_the_cause(dataset):
    with pytest.raises(InputError, match="the log spans"):
        dataset.split("100d")
    with pytest.raises(InputError, match="needs click times"):
        read_sessions([[1, 2], [3, 4]]).split("1d")
    with pytest.raises(InputError, match="has two clicks"):
        read_sessions([[1], [2]]).prepared()
    with pytest.raises(InputError, match="leaves nothing"):
        dataset.prepared(min_item_count=10**6)


def test_is_split_spec_rejects_paths():
    assert [is_split_spec(text) for text in ("7d", "36 hours", "0.1", "7d.csv", "test")] == [
        True,
        True,
        True,
        False,
        False,
    ]
