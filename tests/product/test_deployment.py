"""A saved model in a read-only container, and in a server that forks its workers."""

import os

import pytest

from tests.helpers import get_fitted_model, run_python

# Permissions do not bind root, so the test removes every location that numba could cache in.
READ_ONLY_PROGRAM = """
import sys
from numba.core import caching

def deny(locator):
    raise PermissionError("read-only file system")

caching._CacheLocator.ensure_cache_path = deny
import fastsess
print(fastsess.load(sys.argv[1], device="cpu").recommend([["item-1", "item-2"]]).items)
"""

FORK_PROGRAM = """
import os, signal, sys
import torch
import fastsess
from fastsess.ops.runtime import forking

if sys.argv[2] == "False":
    forking._find_pause_function = lambda: None
torch.set_num_threads(2)
model = fastsess.load(sys.argv[1], device="cpu")
sessions = [["item-1", "item-2"]] * 2000
expected = model.recommend(sessions).items
if not os.fork():
    signal.alarm(120)  # ends a child that hangs
    print(model.recommend(sessions).items == expected, torch.get_num_threads(), flush=True)
    os._exit(0)
os.wait()
print(model.recommend(sessions).items == expected, torch.get_num_threads())
"""


@pytest.fixture
def model_directory(tmp_path):
    get_fitted_model().save(tmp_path / "model")
    return tmp_path / "model"


def test_recommend_without_a_writable_cache(model_directory):
    result = run_python("-c", READ_ONLY_PROGRAM, model_directory)
    assert result.stdout.strip() == str(get_fitted_model().recommend([["item-1", "item-2"]]).items), result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("has_openmp_5", "child_thread_count"), [(True, 2), (False, 1)])
def test_recommend_after_fork(model_directory, has_openmp_5, child_thread_count):
    result = run_python("-c", FORK_PROGRAM, model_directory, has_openmp_5, OMP_NUM_THREADS="2")
    assert result.stdout.splitlines() == [f"True {child_thread_count}", "True 2"], result.stderr


def test_small_batch_restores_thread_count(model_directory):
    program = """
import sys, torch, fastsess
torch.set_num_threads(2)
model = fastsess.load(sys.argv[1], device="cpu")
model.fitted_model.network.repeat_score.register_forward_hook(lambda *_: print(torch.get_num_threads()))
model.recommend([["item-1"]])
model.recommend([["item-1"]] * 200)
print(torch.get_num_threads())
"""
    result = run_python("-c", program, model_directory)
    assert result.stdout.split() == ["1", "2", "2"], result.stderr


def test_load_and_recommend_import_no_training_module(model_directory):
    program = "import sys, fastsess; fastsess.load(sys.argv[1]).recommend([['item-1']]).items; print(*sys.modules)"
    modules = run_python("-c", program, model_directory).stdout.split()
    assert "fastsess.inference.ranking" in modules
    assert [name for name in modules if name.startswith(("fastsess.training", "fastsess.experiments"))] == []
