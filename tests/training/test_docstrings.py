"""The docstrings of the experiment, settings and batch interfaces are complete, and their examples run."""

import doctest
import inspect

import pytest

from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.experiments.comparing import compare
from fastsess.experiments.studying import study
from fastsess.experiments.tuning import tune
from fastsess.settings import Settings, setting


@pytest.mark.parametrize(
    "function", [compare, study, tune, setting, Batch.build], ids=lambda function: function.__name__
)
def test_docstring_lists_every_parameter(function):
    docstring = inspect.getdoc(function).replace("**", "")
    assert [name for name in inspect.signature(function).parameters if f"\n    {name}: " not in docstring] == []


@pytest.mark.parametrize(
    "member", [compare, study, tune, setting, Settings, Batch, TrainingBatch], ids=lambda m: m.__name__
)
def test_docstring_example_matches_output(member, tmp_path, monkeypatch):
    if member is tune:
        pytest.importorskip("optuna")
    monkeypatch.chdir(tmp_path)
    namespace = dict(vars(inspect.getmodule(member)))
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(member), namespace, member.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0 and result.failed == 0
