"""Each public function of fastsess.data documents its arguments, and its example gives the output shown."""

import doctest
import inspect

import pytest

from fastsess import data
from fastsess.data.synthetic import generate_shop

pytest.importorskip("duckdb")
from fastsess.data.writing import write_table

METHODS = [data.Sessions.prepared, data.Sessions.split, data.Sessions.hold_out, data.Attributes.for_items]
PUBLIC = [*(getattr(data, name) for name in data.__all__), *METHODS, generate_shop, write_table]


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC)), ids=lambda function: function.__name__)
def test_docstring_documents_every_parameter(function):
    parameters = inspect.signature(function).parameters.keys() - {"self"}
    assert {name for name in parameters if f"\n    {name}: " not in inspect.getdoc(function)} == set()


@pytest.mark.parametrize("member", PUBLIC, ids=lambda member: member.__name__)
def test_docstring_example_gives_its_output(member, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = vars(inspect.getmodule(member)) | {name: getattr(data, name) for name in data.__all__}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(member), namespace, member.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0 and result.failed == 0
