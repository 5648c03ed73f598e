"""The start-up shortcuts of the command line."""

import gc
import os
from unittest import mock

import pytest
import torch

from fastsess.cli.startup import import_without_gc, start_cuda_initialization
from tests.helpers import run_cli, run_python


def test_import_without_gc_freezes_objects_and_reenables_collector():
    program = """
import gc, sys
from fastsess.cli.startup import import_without_gc
before = gc.get_freeze_count()
import_without_gc("numpy")
print("numpy" in sys.modules, gc.isenabled(), gc.get_freeze_count() > before)
"""
    assert run_python("-c", program).stdout.split() == ["True"] * 3


def test_import_without_gc_skips_imported_module():
    freeze_count = gc.get_freeze_count()
    import_without_gc("torch")
    assert gc.get_freeze_count() == freeze_count


def test_failed_import_reenables_collector():
    with pytest.raises(ModuleNotFoundError):
        import_without_gc("fastsess.missing_module")
    assert gc.isenabled()


def test_cuda_initialization_is_skipped_on_cpu():
    assert start_cuda_initialization(torch.device("cpu")) is None


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_cuda_initialization_error_is_left_to_main_thread():
    thread = start_cuda_initialization(torch.device("cuda", torch.cuda.device_count()))  # one past the last device
    thread.join()
    assert not thread.is_alive()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_cuda_initialization_initializes_cuda():
    program = """
import torch
from fastsess.cli.startup import start_cuda_initialization
start_cuda_initialization(torch.device("cuda", 0)).join()
print(torch.cuda.is_initialized(), torch.ones(2, device="cuda").sum().item())
"""
    assert run_python("-c", program).stdout.split() == ["True", "2.0"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_main_limits_openmp_spinning_unless_configured(environment, expected):
    with mock.patch.dict(os.environ, environment, clear=True):
        run_cli("--version")
        assert os.environ.get("GOMP_SPINCOUNT") == expected
