"""The packed models give the loss and gradients of the padded, dense ones that the benchmarks time."""

from dataclasses import replace

import pytest
import torch

from bench.padded import build_padded_loss
from bench.steps import MODELS, StepBenchmark
from tests.helpers import get_dataset


@pytest.mark.parametrize(
    ("model", "has_timestamps"), [*((model, False) for model in MODELS), (MODELS[-1], True)], ids=str
)
def test_loss_and_gradients_match_padded_reference(model, has_timestamps):
    sessions, _, attributes = get_dataset()
    steps = StepBenchmark(
        model, "paper", sessions if has_timestamps else replace(sessions, times=None), attributes, width=20
    )
    training_batch, results = next(steps.loader.iter_epoch(0, 0))[0], []
    for compute_loss in (steps.network.eval(), build_padded_loss(steps.fitted_model)):
        torch.manual_seed(0)
        loss = compute_loss(training_batch)
        results.append([loss, *torch.autograd.grad(loss, list(steps.network.parameters()))])
    torch.testing.assert_close(*results)
