"""The elementwise gates of a GRU cell, with one kernel each for the forward and backward pass."""

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import kernel, operator
from fastsess.ops.runtime.sampling import sample_rows


def gru_gates(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """What `nn.GRUCell` computes after its two linear maps.

    Args:
        from_input: [N, 3·D] the input's projection, as the gates (reset, update, new).
        from_state: [N, 3·D] the state's projection, in the same order.
        state: [N, D] the previous state.

    Returns:
        [N, D] the next state, in the dtype of the inputs.

    Raises:
        ValueError: The shapes disagree.

    Example:
        >>> ops.gru_gates(torch.zeros(1, 3), torch.zeros(1, 3), torch.tensor([[4.0]]))
        tensor([[2.]])
    """
    validator = ArgumentValidator("gru_gates")
    state = validator.check_floats("state", state, "N D")
    validator.sizes["3·D"] = 3 * state.shape[1]
    from_input = validator.check_floats("from_input", from_input, "N 3·D")
    return _gru_gates(from_input, validator.check_floats("from_state", from_state, "N 3·D"), state)


def _compute_gates(from_input: Tensor, from_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (r, z, n), (state_r, state_z, state_n) = from_input.tensor_split(3, 1), from_state.tensor_split(3, 1)
    reset = (r + state_r).sigmoid_()
    return reset, (z + state_z).sigmoid_(), torch.addcmul(n, reset, state_n).tanh_(), state_n


@kernel("gru_gates", outputs=1, sample=sample_rows)
def gru_forward(from_input: Tensor, from_state: Tensor, state: Tensor, out: Tensor) -> None:
    _reset, update, candidate_state, _state_n = _compute_gates(from_input, from_state)
    torch.lerp(candidate_state, state, update, out=out)


@kernel("gru_gates", outputs=3, sample=sample_rows)
def gru_backward(
    from_input: Tensor,
    from_state: Tensor,
    state: Tensor,
    grad: Tensor,
    dfrom_input: Tensor,
    dfrom_state: Tensor,
    dstate: Tensor,
) -> None:
    reset, update, candidate_state, state_n = _compute_gates(from_input, from_state)
    dcandidate = grad * (1 - update) * (1 - candidate_state * candidate_state)
    dreset, dupdate = (
        dcandidate * state_n * reset * (1 - reset),
        grad * (state - candidate_state) * update * (1 - update),
    )
    torch.cat([dreset, dupdate, dcandidate], 1, out=dfrom_input)
    torch.cat([dreset, dupdate, dcandidate * reset], 1, out=dfrom_state)
    torch.mul(grad, update, out=dstate)


@operator(gru_forward)
def _gru_gates(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    return state.new_empty(state.shape)


@operator(gru_backward)
def _gru_gates_backward(
    from_input: Tensor, from_state: Tensor, state: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return state.new_empty(from_input.shape), state.new_empty(from_state.shape), state.new_empty(state.shape)


_gru_gates.register_backward(
    save_for_backward=lambda *arguments: arguments[:-1],
    backward=lambda backend, grad, *inputs: _gru_gates_backward.op(backend, *inputs, grad),
)
