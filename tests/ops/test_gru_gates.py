import pytest
import torch

from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.backends import large

OP = "gru_gates"


@pytest.mark.parametrize(
    ("rows", "width"), [(0, 8), (3, 0), (1, 1), (40, 1), (5, 3), (17, 15), (7, 100), (3, 257), large(2051, 33)]
)
def test_sizes(backend, rows, width):
    backend.assert_matches(OP, inputs.gru_gates(rows, width))


@pytest.mark.half_precision
def test_saturated_gates(backend):
    backend.assert_matches(OP, inputs.scale_inputs(inputs.gru_gates(rows=40), from_input=200))


def test_inputs_near_zero_keep_their_precision(backend):
    backend.assert_matches(OP, inputs.scale_inputs(inputs.gru_gates(), from_input=0.01, from_state=0.01, state=0.01))


def test_reference_matches_gru_cell():
    cell = torch.nn.GRUCell(4, 5, bias=False).double()
    x, state = torch.randn(3, 4).double(), torch.randn(3, 5).double()
    gated = reference.gru_gates(x @ cell.weight_ih.T, state @ cell.weight_hh.T, state)
    torch.testing.assert_close(gated, cell(x, state))
