import pytest
import torch

from tests.ops import inputs
from tests.ops.backends import large, require_backend

SIZES = [(0, 8), (3, 0), (1, 1), (40, 1), (1, 7), (5, 3), (17, 15), (33, 17), (7, 100), (3, 257), large(4099, 33)]


@pytest.mark.parametrize(("rows", "width"), SIZES)
@pytest.mark.half_precision
def test_sizes(backend, rows, width):
    backend.assert_matches("normalize", inputs.normalize(rows, width))


@pytest.mark.parametrize("scale", [1.0, 0.0, -12.0])
def test_scales(backend, scale):
    backend.assert_matches("normalize", inputs.normalize(scale=scale))


@pytest.mark.half_precision
def test_rows_whose_squares_overflow_float16(backend):
    backend.assert_matches("normalize", inputs.scale_inputs(inputs.normalize(), x=300))


@pytest.mark.half_precision
def test_zero_rows_match_reference(backend):
    backend.assert_matches("normalize", inputs.normalize(), inputs.with_zero_rows("x"))


@require_backend(lambda backend: backend.dtype != torch.float16)
@pytest.mark.parametrize("size", [0.0, 1e-14])
def test_norm_is_clamped_to_minimum(backend, size):
    backend.assert_matches("normalize", inputs.scale_inputs(inputs.normalize(), x=size))
