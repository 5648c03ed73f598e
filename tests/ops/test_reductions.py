"""`reduction` and `ignore_index` of the cross-entropy ops."""

import numpy as np
import pytest
import torch

from fastsess import ops
from tests.ops import inputs, tolerance
from tests.ops.backends import large, one_per_family

LINEAR = "linear_cross_entropy"
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def ignore_rows(arguments, rows, ignore_index=-100):
    arguments["targets"][rows] = ignore_index
    return arguments


@every_reduction
@pytest.mark.parametrize("ignore_index", [-100, 0, 69, 2**40])
def test_result_equals_torch_cross_entropy(reduction, ignore_index):
    options = {"reduction": reduction, "ignore_index": ignore_index}
    arguments = ignore_rows(inputs.linear_cross_entropy(terms=()), [0, 4, 8], ignore_index) | options

    def compute_dense_loss(x, items, targets, **options):
        return torch.nn.functional.cross_entropy(x @ items.T, targets, **options)

    tolerance.assert_equivalent(ops.linear_cross_entropy, compute_dense_loss, arguments, "cpu", torch.float32)


@every_reduction
@pytest.mark.half_precision
@pytest.mark.parametrize(
    ("batch", "terms"), [(9, ("item_offset",)), (70, ("pairs",)), large(600, inputs.TERMS)], ids=str
)
def test_ignored_rows_match_reference(backend, reduction, batch, terms):
    arguments = ignore_rows(inputs.linear_cross_entropy(batch, terms=terms), slice(1, None, 3))
    backend.assert_matches(LINEAR, arguments | {"reduction": reduction})


@every_reduction
@one_per_family
def test_target_attention_takes_the_same_options(backend, reduction):
    arguments = ignore_rows(inputs.target_attention_cross_entropy(), [1, 3], 7)
    backend.assert_matches("target_attention_cross_entropy", arguments | {"reduction": reduction, "ignore_index": 7})


@every_reduction
@one_per_family
@pytest.mark.parametrize("batch", [0, 9])
def test_no_counted_rows_give_zeros(backend, reduction, batch):
    arguments = ignore_rows(inputs.linear_cross_entropy(batch), slice(None)) | {"reduction": reduction}
    results = backend.compute_results(LINEAR, arguments)
    assert len(results) == 6
    assert [name for name, result in results.items() if result.any()] == []


@every_reduction
@one_per_family
def test_ignored_row_has_zero_gradient_when_item_zero_is_removed(backend, reduction):
    arguments = inputs.linear_cross_entropy(3, terms=["item_offset"]) | {"targets": torch.tensor([5, -100, 6])}
    arguments["item_offset"][0] = -torch.inf
    backend.assert_matches(LINEAR, arguments | {"reduction": reduction})
    assert not backend.compute_results(LINEAR, arguments | {"reduction": reduction})["gradient x"][1].any()


@one_per_family
def test_nan_in_an_ignored_row_does_not_reach_the_loss(backend):
    arguments = ignore_rows(inputs.linear_cross_entropy(terms=()), 2)
    expected = backend.run(LINEAR, arguments)
    arguments["x"].detach()[2] = torch.nan
    assert backend.run(LINEAR, arguments) == expected


@one_per_family
@pytest.mark.parametrize("name", ["x", "items", "pairs.values", "attention.keys"])
def test_unreduced_gradient_for_one_input(backend, name):
    backend.assert_matches(
        LINEAR, inputs.linear_cross_entropy() | {"reduction": "none"}, inputs.with_gradients_for(name)
    )


def test_numpy_integer_is_accepted_as_ignore_index():
    arguments = ignore_rows(inputs.linear_cross_entropy(), 2, -1)
    assert ops.linear_cross_entropy(**arguments, ignore_index=np.int64(-1)) == ops.linear_cross_entropy(
        **arguments, ignore_index=-1
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction": "average"}, ValueError, "reduction must be one of .* got 'average'"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer, got 1.5"),
        ({"ignore_index": -1}, IndexError, "targets contains -100, out of range"),
        ({"ignore_index": -1, "reduction": "none"}, IndexError, "targets contains -100, out of range"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        ops.linear_cross_entropy(**ignore_rows(inputs.linear_cross_entropy(), 2), **options)
