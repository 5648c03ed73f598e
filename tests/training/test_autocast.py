"""A caller's autocast does not affect training."""

import torch

from tests.helpers import (
    create_recommender,
    every_recipe,
    fit_ranker_on_few_examples,
    get_dataset,
    get_fitted_model,
    have_equal_weights,
)


@every_recipe
def test_fit_inside_autocast_trains_the_same_weights(recipe):
    model = create_recommender(recipe=recipe)
    with torch.autocast(model.device.type, torch.bfloat16), fit_ranker_on_few_examples():
        model.fit(get_dataset()[0], progress=False)
        assert torch.is_autocast_enabled(model.device.type)
    assert have_equal_weights(model, get_fitted_model(recipe=recipe))
