"""The categorical features of the repeat score, as rows of its embedding tables."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastsess.ops.runtime.backends import get_requested_backend
from fastsess.ops.runtime.dispatch import kernel
from fastsess.ops.runtime.fusion import uses_cpp

PATTERN_BITS = 6  # the latest clicks, whose repeat pattern is a bit mask
# Of each feature's table. Larger values share the last row.
ROW_COUNTS = (32, 8, 2**PATTERN_BITS, 32, 16, 2**PATTERN_BITS)
_FIELDS = (
    "click_offsets",
    "click_node",
    "node_offsets",
    "node_age",
    "node_count",
    "click_session",
    "click_age",
    "node_session",
)


def get_repeat_features(fields: Mapping[str, Tensor]) -> list[Tensor]:
    """Six non-negative features, each [..., N], from the fields of one `Batch` or of a stack of them.

    A session graph does not distinguish a a b b c, where c is likely to repeat, from a a a b b c. Node features: age,
    repeat count, and a bit mask of the latest clicks on the node. Session features: length − 1, repeat count, and a
    bit mask of the latest clicks that equal their predecessor.
    """
    nodes, ages, lengths = fields["click_node"], fields["node_age"], fields["click_offsets"].diff()
    # [..., T] the last click is the lowest bit
    bits = (1 << fields["click_age"].clamp_max(PATTERN_BITS)) % 2**PATTERN_BITS
    is_consecutive = nn.functional.pad(nodes[..., 1:] == nodes[..., :-1], (1, 0))  # sessions share no node
    consecutive_bits = torch.zeros_like(lengths).scatter_add_(-1, fields["click_session"], bits * is_consecutive)
    repeat_counts = (lengths - fields["node_offsets"].diff()).clamp_min_(0)  # a padding session has unclicked nodes
    node_features = [ages, fields["node_count"] - 1, torch.zeros_like(ages).scatter_add_(-1, nodes, bits)]
    session_features = [lengths - 1, repeat_counts, consecutive_bits]
    return node_features + [feature.gather(-1, fields["node_session"]) for feature in session_features]


def get_repeat_rows(fields: Mapping[str, Tensor]) -> Tensor:
    """[..., N, features]: each feature's row in the concatenation of the tables."""
    features = enumerate(get_repeat_features(fields))
    return torch.stack([feature.clamp_max(ROW_COUNTS[n] - 1).add_(sum(ROW_COUNTS[:n])) for n, feature in features], -1)


def compute_repeat_rows(states: Tensor, fields: Mapping[str, Tensor]) -> Tensor:
    """`get_repeat_rows` of one batch, in one C++ loop if that is the backend of its node `states` [N, D]."""
    layout = [fields[name] for name in _FIELDS]
    if not uses_cpp(states, *layout):
        return get_repeat_rows(fields)
    rows = layout[0].new_empty(len(states), len(ROW_COUNTS))
    write_repeat_rows(get_requested_backend(), states, *(field.contiguous() for field in layout), rows)
    return rows


@kernel("repeat_rows", outputs=1)
def write_repeat_rows(_states: Tensor, *arguments: Tensor) -> None:
    """Takes the fields in `_FIELDS`, then the output. It has a C++ implementation only."""
    arguments[-1].copy_(get_repeat_rows(dict(zip(_FIELDS, arguments[:-1], strict=True))))
