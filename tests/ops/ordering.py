"""Comparing orders of items with the reference's."""

import torch

from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.tolerance import assert_within_tolerance


def assert_exact_order(backend, scores, k):
    """For scores that involve no rounding: top-k and rank equal the reference's, ties included."""
    top_scores, indices = backend.run("topk", scores | {"k": k})
    expected_scores, expected_indices = backend.run_reference("topk", scores | {"k": k})
    assert torch.equal(indices, expected_indices)
    assert torch.equal(top_scores.double(), expected_scores)
    if n_items := len(scores["items"]):
        arguments = scores | {"targets": inputs.make_indices(len(scores["x"]), n_items)}
        assert torch.equal(backend.run("rank", arguments), backend.run_reference("rank", arguments))


def assert_near_order(backend, arguments):
    """Rounding may swap close items, so the selected items are compared by their float64 scores."""
    top_scores, indices = backend.run("topk", arguments)
    reference_result, reference_float64 = (
        reference.topk(**backend.move_inputs(arguments))[0],
        backend.run_reference("topk", arguments)[0],
    )
    all_scores = backend.run_reference("scores", {name: term for name, term in arguments.items() if name != "k"})
    assert_within_tolerance(top_scores, reference_result, reference_float64, backend.dtype, "best scores")
    assert_within_tolerance(
        all_scores.gather(1, indices), reference_result, reference_float64, backend.dtype, "scores of the chosen items"
    )
    assert (top_scores.diff(dim=1) <= 0).all(), "not best first"
    assert (indices.sort(dim=1).values.diff(dim=1) > 0).all(), "an item appears twice"
