"""The tensor implementations of the counts against the numba loops, on the CPU and on a GPU."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastsess.data.click_counts import ClickCounts
from fastsess.data.cooccurrence import CLOSE, NEXT, WIDE, build_cooccurrence_table, count_pairs_on_host
from fastsess.inference.device_counts import count_pairs_on_device, select_pair_counter
from fastsess.training.calibration_fit import fit_softmax_regression
from tests.training.random_sessions import generate_sessions, pack_sessions

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
every_window = pytest.mark.parametrize("window", [NEXT, CLOSE, WIDE], ids=["next", "close", "wide"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    return torch.device(request.param)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.max_element_count = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.append(operator.overloadpacket.__name__)
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.max_element_count = max([self.max_element_count, *sizes])
        return result


def assert_tables_match(device, sessions, item_count, k, window, previous=None, **options):
    arguments = (*pack_sessions(sessions), item_count, k, window, previous)
    actual = build_cooccurrence_table(*arguments, functools.partial(count_pairs_on_device, device=device, **options))
    for actual_array, expected_array in zip(actual, build_cooccurrence_table(*arguments), strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@every_window
@pytest.mark.parametrize("max_chunk_pairs", [30, 1000, 10**6])
@pytest.mark.parametrize("seed", range(6))
def test_pair_counts_match_numba(device, window, max_chunk_pairs, seed):
    item_count, k = [(3, 1), (12, 4), (12, 20), (60, 5), (200, 2), (40, 32)][seed]
    older = pack_sessions(generate_sessions(seed + 100, item_count - 1))
    sessions = generate_sessions(seed, item_count, 20, 25)
    for previous in (None, build_cooccurrence_table(*older, item_count - 1, k, window)):
        assert_tables_match(device, sessions, item_count + 2, k, window, previous, max_chunk_pairs=max_chunk_pairs)


@every_window
@pytest.mark.parametrize("sessions", [[], [[2]], [[0], [1], [2]], [[1] * 30], [[], [0, 2], [], [2, 0], []]], ids=str)
def test_pair_counts_match_numba_on_degenerate_sessions(device, window, sessions):
    assert_tables_match(device, sessions, 3, 2, window)


@every_window
def test_pair_counts_match_numba_on_skewed_popularity(device, window):
    rng = np.random.default_rng(0)
    sessions = [(rng.zipf(1.3, length) % 3000).tolist() for length in rng.geometric(0.2, 5000)]
    assert_tables_match(device, sessions, 3000, 32, window, max_chunk_pairs=100_000)


def test_pair_counting_memory_is_bounded_for_dominant_item(device):
    clicks, offsets = pack_sessions([[0, 0, 0, 1] * 250] * 2)  # 20 pairs per click
    count_pairs = functools.partial(count_pairs_on_device, device=device, max_chunk_pairs=1000)
    with OperatorRecorder() as recorder:
        build_cooccurrence_table(clicks, offsets, 2, 4, WIDE, None, count_pairs)
    assert recorder.max_element_count <= len(clicks)


def test_pair_counter_is_selected_by_device():
    assert select_pair_counter(torch.device("cpu")) is count_pairs_on_host
    assert select_pair_counter(torch.device("cuda")).func is count_pairs_on_device


def test_tensor_implementations_allocate_on_requested_device():
    """A tensor that is created without `device=` lands on the default device, and fails beside a CPU tensor."""
    arguments = (*pack_sessions(generate_sessions(0)), 12, None)
    expected = ClickCounts.from_sessions(*arguments).to_arrays()
    with torch.device("meta"):
        count_pairs = functools.partial(count_pairs_on_device, device=torch.device("cpu"))
        actual = ClickCounts.from_sessions(*arguments, count_pairs).to_arrays()
    np.testing.assert_equal(actual, expected)


def test_softmax_regression_reads_no_value_back():
    terms, target_indices = torch.empty(50, 30, 13, device="meta"), torch.empty(50, dtype=torch.int64, device="meta")
    weights = fit_softmax_regression(terms, target_indices)  # reading a meta tensor raises
    assert weights.is_meta and weights.shape == (13,)
