"""A NaN or an infinity in one session never reaches another, forward or backward."""

import pytest
import torch

from fastsess import ops
from tests.ops import inputs
from tests.ops.tolerance import assert_within_tolerance, make_upstream_gradient

LENGTHS = [3, 1, 0, 5, 2, 9]
CORRUPTED_SESSION = 3
SESSION_IDS = torch.arange(len(LENGTHS))
CLICK_SESSION_IDS = torch.repeat_interleave(torch.tensor(LENGTHS))

# For each op: its inputs, and the names of those with one row per session or per click.
CASES = {
    "session_attention": (lambda: inputs.session_attention(LENGTHS), ["qkv"]),
    "click_lstm": (lambda: inputs.click_lstm(LENGTHS), ["from_input", "shift"]),
    "gru_gates": (lambda: inputs.gru_gates(len(LENGTHS)), ["from_input", "from_state", "state"]),
    "normalize": (lambda: inputs.normalize(len(LENGTHS)), ["x"]),
    "patch_transformer": (lambda: inputs.patch_transformer(len(LENGTHS)), ["series"]),
    "diffusion_attention": (lambda: inputs.diffusion_attention(len(LENGTHS)), ["q"]),
    "topk": (lambda: inputs.topk(len(LENGTHS), terms=("item_offset", "pairs")), ["x"]),
    "linear_cross_entropy": (
        lambda: inputs.linear_cross_entropy(len(LENGTHS), terms=("pairs",)) | {"reduction": "none"},
        ["x"],
    ),
    "target_attention_cross_entropy": (
        lambda: inputs.target_attention_cross_entropy(LENGTHS) | {"reduction": "none"},
        ["x", "keys", "values"],
    ),
}


def get_corrupted_mask(tensor):
    return (SESSION_IDS if len(tensor) == len(LENGTHS) else CLICK_SESSION_IDS).to(tensor.device) == CORRUPTED_SESSION


def corrupt_rows(tensor, value):
    corrupted = tensor.detach().clone()
    corrupted[get_corrupted_mask(tensor)] = value
    return corrupted.requires_grad_(tensor.requires_grad)


def compute_row_results(op, arguments, row_inputs, upstream_value=None):
    """The op's first output, and the gradients of `row_inputs`."""
    output = getattr(ops, op)(**arguments)
    if isinstance(output, tuple):
        return [output[0]]
    upstream = (
        make_upstream_gradient(output)
        if upstream_value is None
        else corrupt_rows(make_upstream_gradient(output), upstream_value)
    )
    return [output.detach(), *torch.autograd.grad(output, [arguments[name] for name in row_inputs], upstream)]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("op", CASES)
def test_non_finite_session_leaves_other_sessions_unchanged(backend, op, value):
    create_inputs, row_inputs = CASES[op]
    arguments = backend.move_inputs(create_inputs())
    expected = compute_row_results(op, arguments, row_inputs)
    runs = {
        name: compute_row_results(op, arguments | {name: corrupt_rows(arguments[name], value)}, row_inputs)
        for name in row_inputs
    }
    assert not runs[row_inputs[0]][0].isfinite().all() or value == torch.inf  # an infinity may saturate a gate
    runs["upstream"] = compute_row_results(op, arguments, row_inputs, value)
    for name, results in runs.items():
        for actual, clean in zip(results, expected, strict=True):
            others = ~get_corrupted_mask(clean)
            assert_within_tolerance(
                actual[others], clean[others], clean[others], backend.dtype, f"with {value} in {name}"
            )


@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
def test_session_attention_propagates_nan_within_its_session(backend, part):
    arguments = inputs.session_attention(LENGTHS)
    arguments["qkv"].detach()[6, part, 7] = torch.nan
    backend.assert_matches("session_attention", arguments)
