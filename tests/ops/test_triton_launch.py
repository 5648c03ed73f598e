"""Paths of the Triton launchers that only large inputs reach, reached with small ones; and the kernels' limits."""

import importlib

import pytest
import torch

from fastsess.errors import BackendError
from fastsess.ops.runtime import backends, dispatch
from tests.ops import inputs, tolerance
from tests.ops.backends import require_backend
from tests.ops.test_cuda_host import make_chunk_boundary_inputs, make_inputs_with_row_lengths

pytestmark = require_backend(lambda backend: backend.name == "triton" and backend.dtype == torch.float32)


def import_kernels(stem):
    return importlib.import_module(f"fastsess.kernels.{stem}")


@pytest.fixture(params=[1, 132], ids=["one_program", "h100"])
def processor_count(request, monkeypatch):
    monkeypatch.setattr(import_kernels("launch"), "count_processors", lambda _device: request.param)


def assert_same_order(backend, arguments, k):
    top_scores, indices = backend.run("topk", arguments | {"k": k})
    expected_scores, expected_indices = backend.run_reference("topk", arguments | {"k": k})
    tolerance.assert_identical((top_scores.double(), indices), (expected_scores, expected_indices))
    ranks = inputs.make_indices(len(indices), k).to(indices.device)
    targets = indices.gather(1, ranks[:, None]).squeeze(1)
    tolerance.assert_identical(backend.run("rank", arguments | {"targets": targets}), ranks + 1)


@pytest.mark.parametrize(("batch", "n_items"), [(3, 1100), (70, 70)])
def test_cross_entropy_on_any_number_of_splits(backend, processor_count, batch, n_items):
    arguments = inputs.linear_cross_entropy(batch, n_items, terms=("item_offset", "pairs"))
    backend.assert_matches("linear_cross_entropy", arguments)


@pytest.mark.parametrize("k", [1, 20, 300])
def test_order_on_any_number_of_splits(backend, processor_count, k):
    assert_same_order(backend, inputs.make_exact_scores(5, 900, 6, with_offsets=True), k)


def test_topk_with_adjacent_top_items(backend, processor_count):
    """Every eighth item scores highest, and decreasing scores keep the top items adjacent."""
    score = torch.arange(900.0, 0, -1) + 1000 * (torch.arange(900) % 8 == 0)
    assert_same_order(backend, {"x": inputs.make_integer_floats(9, 1), "items": score[:, None].requires_grad_()}, 2)


def test_pair_buckets_that_span_several_tiles(backend, monkeypatch):
    monkeypatch.setattr(import_kernels("scores"), "_MAX_BUCKETS", 4)
    backend.assert_matches("linear_cross_entropy", inputs.linear_cross_entropy(66, 200, terms=("pairs",)))
    assert_same_order(backend, inputs.make_exact_scores(66, 200, 6, with_offsets=True), 5)


@pytest.mark.parametrize(("batch", "terms"), [(130, ("pairs",)), (35, inputs.TERMS)], ids=["pairs", "attention"])
def test_chunked_topk_equals_unchunked(backend, monkeypatch, batch, terms):
    arguments = inputs.topk(batch, terms=terms)
    at_once = backend.run("topk", arguments)
    monkeypatch.setattr(dispatch, "CHUNK_ELEMENTS", 1)
    tolerance.assert_identical(backend.run("topk", arguments), at_once)


def test_pair_gradients_with_frozen_items(backend):
    arguments = inputs.linear_cross_entropy(5, 700, terms=("pairs",))
    backend.assert_matches("linear_cross_entropy", arguments | {"items": arguments["items"].detach()}, cast_items_to_x)


def cast_items_to_x(**arguments):
    return arguments | {"items": arguments["items"].to(arguments["x"])}


@pytest.mark.parametrize("rows", [None, torch.tensor([7, 1, 7, 0, 9])], ids=["all", "selected"])
def test_rows_at_chunk_boundaries(backend, rows):
    backend.assert_matches("propagate", make_chunk_boundary_inputs(import_kernels("propagate")._CHUNK.value, 5, rows))


def test_hub_row(backend):
    arguments = make_inputs_with_row_lengths([2, 100_000, 0, 3], width=4)
    backend.assert_matches("propagate", arguments)


@pytest.mark.parametrize(
    ("op", "sizes"), [("diffusion_attention", {"width": 513}), ("patch_transformer", {"length": 130})]
)
def test_unsupported_size_raises_if_forced_and_falls_back_under_auto(backend, monkeypatch, op, sizes):
    arguments = inputs.make_example(op, **sizes)
    with pytest.raises(BackendError, match="it supports"):
        backend.run(op, arguments)
    monkeypatch.setattr(backends, "resolve_backend", lambda *_: "triton")
    with backends.backend("auto"):
        backend.assert_matches(op, arguments)


@pytest.mark.parametrize(("setting", "expected"), [("highest", "tf32x3"), ("high", "tf32"), ("medium", "tf32")])
def test_products_follow_the_matmul_precision(backend, setting, expected):
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        assert import_kernels("launch").get_dot_precision(torch.float32) == expected
    finally:
        torch.set_float32_matmul_precision(previous)
