"""A gather of rows, fused with dropout under given random levels."""

from torch import Tensor

from fastsess.ops.runtime.fusion import Fusion


def apply_dropout_levels(x: Tensor, levels: Tensor, threshold: int, scale: float) -> Tensor:
    """`scale * x` where `levels`, int16 of the shape of `x`, is at least `threshold`, and 0 elsewhere."""
    return x * levels.float().ge_(threshold).mul_(scale).to(x.dtype)


def compute_gather_dropout(x: Tensor, rows: Tensor, levels: Tensor, threshold: int, scale: float) -> Tensor:
    """[N, D]: `apply_dropout_levels` of x[rows], for x [U, D] and rows [N]."""
    return apply_dropout_levels(x.index_select(0, rows), levels, threshold, scale)


gather_dropout = Fusion(
    compute_gather_dropout, lambda x, _rows, levels, *_: x.new_empty(levels.shape), "gather_dropout", 1, ("cpp",)
)
