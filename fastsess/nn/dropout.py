"""Dropout with cheaper random number generation on the CPU."""

import math

import torch
from torch import Tensor, nn

from fastsess.ops.gather_dropout import apply_dropout_levels, gather_dropout

_LEVEL_COUNT = 1 << 16


class Dropout(nn.Dropout):
    """torch's CPU generator is serial, and draws once per element. This takes four mask elements per draw.

    With `sliding_masks`, `gather_rows` on the CPU draws N + D elements instead of N · D: row n's mask is the window
    from element n on. The elements of each row, and those of each column, are still independent.
    """

    def __init__(self, p: float = 0.5, sliding_masks: bool = False) -> None:
        super().__init__(p)
        self.sliding_masks = sliding_masks

    def forward(self, input: Tensor) -> Tensor:
        if not self._uses_levels(input):
            return super().forward(input)
        return apply_dropout_levels(input, *self._draw_levels(*input.shape))

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`self(x[rows])` for x [U, D], in one pass on the CPU."""
        if not self._uses_levels(x):
            return self(x.index_select(0, rows))
        if not self.sliding_masks:
            return gather_dropout(x, rows, *self._draw_levels(len(rows), x.shape[1]))
        levels, threshold, scale = self._draw_levels(len(rows) + x.shape[1] - 1)
        return gather_dropout(x, rows, levels.unfold(0, x.shape[1], 1), threshold, scale)

    def _uses_levels(self, x: Tensor) -> bool:
        return self.training and self.p > 0 and x.is_cpu and not torch.compiler.is_compiling()

    def _draw_levels(self, *shape: int) -> tuple[Tensor, int, float]:
        """The `levels`, `threshold` and `scale` of `apply_dropout_levels`."""
        dropped_count, size = min(round(self.p * _LEVEL_COUNT), _LEVEL_COUNT - 1), math.prod(shape)
        draws = torch.empty((size + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
        levels = draws.view(torch.int16)[:size].view(shape)
        return levels, dropped_count - _LEVEL_COUNT // 2, _LEVEL_COUNT / (_LEVEL_COUNT - dropped_count)
