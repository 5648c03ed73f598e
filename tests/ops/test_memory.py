"""No op materializes a matrix of all pairs."""

import pytest
import torch

import fastsess
from bench import memory
from fastsess import ops
from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.backends import not_interpreted, one_per_family
from tests.ops.tolerance import compute_value_and_gradients, get_differentiable_inputs

pytestmark = [one_per_family, not_interpreted]
ROWS, COLUMNS, WIDTH = 1000, 100_000, 4
MATRIX_BYTES = 4 * ROWS * COLUMNS
ALL_PAIRS = {
    "linear_cross_entropy": {"batch": ROWS, "n_items": COLUMNS, "terms": ()},
    "target_attention_cross_entropy": {"lengths": [0, 2] * (ROWS // 2), "n_items": COLUMNS},
    "info_nce": {"batch": ROWS, "n_keys": COLUMNS},
    "topk": {"batch": ROWS, "n_items": COLUMNS, "terms": ()},
    "rank": {"batch": ROWS, "n_items": COLUMNS, "terms": ()},
    "uniformity": {"rows": 10_000},
    "nearest_neighbours": {"rows": 10_000},
}


def measure_peak_bytes(backend, function, arguments):
    if not memory.is_measurable(backend.device):
        pytest.skip("this system cannot reset a process's peak memory")
    arguments = backend.move_inputs(arguments)

    def call():
        with fastsess.backend(backend.name):
            return compute_value_and_gradients(function, arguments)

    return memory.measure_peak_bytes(call, backend.device)


@pytest.mark.parametrize("op", ALL_PAIRS)
def test_score_matrix_is_not_materialized(backend, op):
    assert (
        measure_peak_bytes(backend, getattr(ops, op), inputs.make_example(op, width=WIDTH, **ALL_PAIRS[op]))
        < 0.75 * MATRIX_BYTES
    )


def test_measurement_detects_reference_score_matrix(backend):
    arguments = inputs.linear_cross_entropy(ROWS // 10, COLUMNS, WIDTH, ())
    assert measure_peak_bytes(backend, reference.linear_cross_entropy, arguments) >= MATRIX_BYTES / 10


def test_diffusion_attention_does_not_copy_inputs(backend):
    arguments = inputs.diffusion_attention(400_000, 400_000, 1, 64, 64)
    table_bytes = arguments["q"].nbytes

    def step(q, k, v):
        # v serves as the upstream gradient, so that none has to be allocated.
        return torch.autograd.grad(ops.diffusion_attention(q, k, v), [q, k, v], v.detach())

    results = len(get_differentiable_inputs(arguments)) + 1
    assert measure_peak_bytes(backend, step, arguments) < (results + 0.9) * table_bytes
