"""A training step of every model under pytest-benchmark, on generated data of Diginetica's shape."""

import functools

import pytest

from bench import timing
from bench.steps import MODELS, StepBenchmark, generate_dataset
from fastsess.training.allocator import retain_freed_memory

get_benchmark = functools.lru_cache(maxsize=1)(lambda model, recipe: StepBenchmark(model, recipe, *generate_dataset()))


@pytest.mark.parametrize(("recipe", "form"), [("paper", "packed"), ("paper", "padded"), ("fast", "packed")])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_step(benchmark, model, recipe, form):
    steps = get_benchmark(model, recipe)
    if form == "padded":
        steps.check_losses_match()
    step, device = (
        (steps.create_padded_step if form == "padded" else steps.create_step)(),
        steps.fitted_model.device.type,
    )
    benchmark.group = f"{model.label}, {recipe}, batch {steps.fitted_model.settings.batch_size}"
    with retain_freed_memory():
        step()
        benchmark(lambda: (step(), timing.synchronize(device)))
