"""A model trained on the CPU gives the same results on a GPU."""

import functools

import numpy as np
import pytest
import torch

import fastsess
from fastsess.training.validation import validate
from tests.helpers import create_recommender, every_model, fit_ranker_on_few_examples, get_dataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
SCORE_TOLERANCE = 1e-4  # float32 sums in another order, for scores of magnitude up to about 20


@functools.cache
def fit_on_cpu(name, attributes):
    with fit_ranker_on_few_examples():
        return create_recommender(name, attributes=attributes, device="cpu").fit(get_dataset()[0], progress=False)


@pytest.fixture
def copy_to_device(tmp_path):
    def copy(model):
        model.save(tmp_path / "model")
        return fastsess.load(tmp_path / "model", device="cuda")

    return copy


@every_model
@pytest.mark.parametrize("attributes", [False, True])
def test_evaluation_matches_cpu(copy_to_device, name, attributes):
    model = fit_on_cpu(name, attributes)
    expected, actual = model.evaluate(get_dataset()[1]), copy_to_device(model).evaluate(get_dataset()[1])
    # One near-tie may be ordered differently.
    assert actual == pytest.approx(expected, abs=1.01 / expected["examples"])


@every_model
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_recommendations_match_cpu(copy_to_device, name, exclude_seen):
    model, sessions = fit_on_cpu(name, False), [[], *get_dataset()[1].to_lists(), ["unknown"]]
    expected = model.recommend(sessions, len(model.item_ids), exclude_seen=exclude_seen)
    actual = copy_to_device(model).recommend(sessions, 10, exclude_seen=exclude_seen)
    for row in range(len(sessions)):
        # Comparing scores by rank and by item permits a different order of near-ties only.
        score_by_item = dict(zip(expected.items[row], expected.scores[row], strict=True))
        assert actual.scores[row] == pytest.approx(expected.scores[row][:10], abs=SCORE_TOLERANCE)
        expected_scores = [score_by_item[item] for item in actual.items[row]]
        assert actual.scores[row] == pytest.approx(expected_scores, abs=SCORE_TOLERANCE)


def test_validation_on_cuda_matches_cpu(tmp_path):
    fit_on_cpu("srgnn", False).save(tmp_path / "model")
    results, test = [], get_dataset()[1]
    for device in ("cpu", "cuda"):
        model = fastsess.load(tmp_path / "model", device=device).fitted_model
        results.append(
            validate(model.network, model.build_prefixes(test, *test.get_example_ranges()), 40, model.catalogue.counts)
        )
    expected, actual = results
    assert actual.calibration.is_cuda
    # The line search stops where the float32 loss is flat, which leaves the weights accurate to about sqrt(eps).
    torch.testing.assert_close(actual.calibration.cpu(), expected.calibration, atol=1e-2, rtol=0)
    assert actual.metrics == pytest.approx(expected.metrics, abs=1e-2)


def test_fit_on_cuda_stores_same_counts_as_cpu():
    model = create_recommender(device="cuda").fit(get_dataset()[0], max_steps=1, progress=False)
    actual = model.fitted_model.catalogue.counts.to_arrays()
    for name, expected in fit_on_cpu("srgnn", False).fitted_model.catalogue.counts.to_arrays().items():
        np.testing.assert_array_equal(actual[name], expected, strict=True, err_msg=name)
