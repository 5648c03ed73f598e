"""Results under several threads, inside one call and across calls."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastsess
from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.backends import deterministic, in_float32
from tests.ops.ordering import assert_exact_order
from tests.ops.tolerance import assert_all_within_tolerance, assert_identical, compute_reference_results

pytestmark = [deterministic, in_float32]
SESSIONS = [3, 1, 0, 9, 40, 2] * 9
# Enough work that each of three threads gets a partition.
PARALLEL_SIZES = {
    "alignment": {"rows": 1501, "width": 100},
    "click_lstm": {"lengths": SESSIONS[:13], "factors": 5},
    "diffusion_attention": {"queries": 701, "keys": 803},
    "gru_gates": {"rows": 1501, "width": 70},
    "info_nce": {"batch": 131, "n_keys": 1301},
    "linear_cross_entropy": {"batch": 131, "n_items": 701},
    "nearest_neighbours": {"rows": 401},
    "normalize": {"rows": 1501, "width": 100},
    "patch_transformer": {"batch": 203},
    "propagate": {"nodes": 701, "edges": 20_000, "n_rows": 500},
    "rank": {"batch": 131, "n_items": 701},
    "session_attention": {"lengths": SESSIONS},
    "target_attention_cross_entropy": {"lengths": SESSIONS[:13], "n_items": 701},
    "topk": {"batch": 131, "n_items": 701},
    "uniformity": {"rows": 401},
}


THREAD_COUNTS = (1, 2, 3)


@contextlib.contextmanager
def set_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@pytest.mark.parametrize("op", inputs.DIFFERENTIABLE)
def test_results_are_correct_and_deterministic_per_thread_count(backend, op):
    arguments = inputs.make_example(op, **PARALLEL_SIZES[op])
    expected = compute_reference_results(getattr(reference, op), arguments, backend.device)
    for count in THREAD_COUNTS:
        with set_thread_count(count):
            results, repeated = backend.compute_results(op, arguments), backend.compute_results(op, arguments)
        assert_all_within_tolerance(results, *expected, backend.dtype)
        assert_identical(repeated, results)


@pytest.mark.parametrize("count", THREAD_COUNTS)
@pytest.mark.parametrize(("batch", "n_items"), [(1, 30_001), (7, 5003), (400, 300)])
def test_any_thread_count_gives_the_same_order(backend, batch, n_items, count):
    with set_thread_count(count):
        assert_exact_order(backend, inputs.make_exact_scores(batch, n_items, 9, with_offsets=True), 20)


@pytest.mark.parametrize("op", inputs.OPS)
def test_concurrent_calls_match_sequential_calls(backend, op):
    threads = torch.get_num_threads()

    def call(arguments):
        torch.set_num_threads(threads)
        with fastsess.backend(backend.name):
            return backend.compute_results(op, arguments)

    jobs = [inputs.make_example(op, **PARALLEL_SIZES[op]) for _ in range(3)]
    expected = [call(arguments) for arguments in jobs]
    with ThreadPoolExecutor(3) as pool:
        assert_identical(list(pool.map(call, jobs * 3)), expected * 3)
