"""PosPool's readout: each session's clicks, summed under one weight vector per distance from its last click."""

from torch import Tensor

from fastsess.ops.runtime.fusion import Fusion
from fastsess.ops.segments import segment_sum


def compute_position_pool(
    states: Tensor, positions: Tensor, nodes: Tensor, ages: Tensor, sessions: Tensor, offsets: Tensor
) -> Tensor:
    """[B, D]: each session's sum of states[nodes] ⊙ positions[ages]. Older clicks share the last position."""
    weights = positions.index_select(0, ages.clamp_max(len(positions) - 1))
    return segment_sum(states.index_select(0, nodes) * weights, sessions, offsets.shape[0] - 1)


def _allocate_sessions(states: Tensor, *inputs: Tensor) -> Tensor:
    return states.new_empty(len(inputs[-1]) - 1, *states.shape[1:])


position_pool = Fusion(compute_position_pool, _allocate_sessions, "position_pool", 2, ("cpp",))
