"""The public classes and `Backbone`'s hooks document their parameters, and the examples give the output shown."""

import doctest
import inspect

import pytest
import torch

from fastsess import models, registry

CLASSES = {getattr(models, name) for name in models.__all__} - {models.Batch, models.TrainingBatch}
CLASSES = sorted(CLASSES | {registry.get_model_spec(name).backbone for name in registry.list_models()}, key=str)
HOOKS = [hook for hook in vars(models.Backbone).values() if inspect.isfunction(hook)]


@pytest.mark.parametrize("documented", [*(c for c in CLASSES if c is not models.Backbone), *HOOKS])
def test_docstring_lists_every_parameter(documented):
    names = inspect.signature(documented).parameters.keys() - {"self"}
    assert [name for name in names if f"\n    {name}: " not in inspect.getdoc(documented)] == []


@pytest.mark.parametrize("documented", [*CLASSES, registry.list_models])
def test_docstring_example_gives_its_output(documented):
    namespace = {"torch": torch, "models": models, documented.__name__: documented}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(documented), namespace, documented.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0 and result.failed == 0
