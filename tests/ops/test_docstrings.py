"""Each public op documents its arguments, and its example gives the output shown."""

import doctest
import inspect

import pytest
import torch

import fastsess
from fastsess import ops

PUBLIC_CALLABLES = [*(getattr(ops, name) for name in ops.__all__), ops.SparseGraph.from_coo, fastsess.backend]
every_function = pytest.mark.parametrize("function", PUBLIC_CALLABLES, ids=lambda function: function.__name__)


@every_function
def test_every_parameter_is_documented(function):
    docstring = inspect.getdoc(function)
    assert [name for name in inspect.signature(function).parameters if f"\n    {name}: " not in docstring] == []


@every_function
def test_example_passes_doctest(function):
    namespace = {"torch": torch, "ops": ops}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(function), namespace, function.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0 and result.failed == 0
