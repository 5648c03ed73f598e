"""The tolerance check rejects wrong results, and new tensors are filled with NaN."""

import pytest
import torch

from tests.ops import inputs
from tests.ops.backends import not_interpreted
from tests.ops.tolerance import assert_equivalent, assert_within_tolerance

EXACT = torch.tensor([1.0, -2.0, -torch.inf], dtype=torch.float64)


def test_tolerance_is_twice_reference_error():
    assert_within_tolerance(EXACT + 2e-3, EXACT - 1e-3, EXACT, torch.float32)
    with pytest.raises(AssertionError, match="is off by"):
        assert_within_tolerance(EXACT + 2.01e-3, EXACT - 1e-3, EXACT, torch.float32)


@pytest.mark.parametrize("actual", [[torch.nan, -2, -torch.inf], [1, -2, -1e30], [1, -2, torch.inf], [1, -2]], ids=str)
def test_wrong_shape_or_non_finite_value_fails(actual):
    with pytest.raises(AssertionError, match=r"NaN or infinite|has shape"):
        assert_within_tolerance(torch.tensor(actual), EXACT * torch.nan, EXACT, torch.float32)


@pytest.mark.parametrize("wrong", [lambda x: x.detach(), lambda x: 2 * x - x.detach()], ids=["missing", "doubled"])
def test_wrong_gradient_fails(wrong):
    with pytest.raises(AssertionError, match="gradient"):
        assert_equivalent(wrong, lambda x: x * 1, {"x": inputs.make_floats(3)}, "cpu", torch.float32)


@not_interpreted
def test_new_tensors_are_filled_with_nan(backend):
    assert torch.ones(1, device=backend.device, dtype=backend.dtype).new_empty(5).isnan().all()
