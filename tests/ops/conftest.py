"""Runs each test that takes `backend` once per backend, with that backend forced.

Triton's interpreter is slow, so it runs float16 only in tests marked `half_precision`, or in all tests under
FASTSESS_TEST_HALVES=1.
"""

import os

import pytest
import torch

from tests.ops.backends import list_available_backends


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    test = metafunc.definition
    conditions = [mark.kwargs["condition"] for mark in test.iter_markers("backends")]
    if not test.get_closest_marker("half_precision") and not os.environ.get("FASTSESS_TEST_HALVES"):
        conditions.append(lambda backend: backend.dtype == torch.float32 or not backend.interpreted)
    options = list_available_backends(with_cuda_kernel=bool(test.get_closest_marker("sparse")))
    selected = [option for option in options if all(condition(option) for condition in conditions)]
    metafunc.parametrize("backend", selected, indirect=True, ids=str)


@pytest.fixture
def backend(request):
    if request.param.interpreted and request.node.get_closest_marker("large"):
        pytest.skip("too large for Triton's interpreter")
    with request.param.force() as forced_backend:
        yield forced_backend


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)
