"""The public classes document their parameters, and their examples produce the output shown."""

import doctest
import inspect
from pathlib import Path

import pytest

import fastsess
from fastsess.inference.recommendations import Recommendations

PUBLIC_OBJECTS = [fastsess.load, fastsess.Recommender, Recommendations] + [
    value
    for cls in (fastsess.Recommender, Recommendations)
    for name, value in vars(cls).items()
    if inspect.isfunction(value) and not name.startswith("_")
]
every_object = pytest.mark.parametrize("value", PUBLIC_OBJECTS, ids=lambda value: value.__qualname__)


def run_example(value, namespace):
    """Return `namespace` with the names that the example defines."""
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(value), namespace, value.__name__, None, 0)
    result = doctest.DocTestRunner().run(example, clear_globs=False)
    assert result.attempted > 0 and result.failed == 0
    return example.globs


@pytest.fixture(scope="module")
def namespace():
    return run_example(fastsess.Recommender, {"fastsess": fastsess, "Path": Path})


@every_object
def test_every_parameter_is_documented(value):
    names = [name for name in inspect.signature(value).parameters if name != "self" and not name.startswith("_")]
    assert [name for name in names if f"\n    {name}: " not in inspect.getdoc(value)] == []


@every_object
def test_example_produces_its_output(value, namespace, tmp_path, monkeypatch):
    if library := {"write": "duckdb", "write_recommendations": "duckdb", "to_pandas": "pandas"}.get(value.__name__):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    run_example(value, namespace)
