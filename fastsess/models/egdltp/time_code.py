"""EGDLTP-CCL's time encoding Γ (eq. 12–16)."""

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch
from fastsess.ops.patch_transformer import count_patches

# log(1 + seconds) of every time gap when the data has no timestamps
CONSTANT_GAP = 1.0


class TimeCode(nn.Module):
    """A patch transformer that maps a prefix's time gaps to one scalar per click.

    Args:
        length: The maximum number of clicks in a prefix.
        patch: The number of time gaps in a patch.
        stride: The distance between patches.
        width: The dimension of the transformer.
        heads: The number of attention heads, which must divide `width`.

    Example:
        >>> models.TimeCode()(models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([4])
    """

    def __init__(self, length: int = 32, patch: int = 4, stride: int = 2, width: int = 16, heads: int = 2) -> None:
        super().__init__()
        self.length, self.stride, self.heads = length, stride, heads
        patches = count_patches(length, patch, stride)
        shapes = [(patch, width), (patches, width), *[(width, width)] * 3, (patches * width, length)]
        self.embed, self.position, self.wq, self.wk, self.wv, self.head = (
            nn.Parameter(torch.randn(shape) / shape[0] ** 0.5) for shape in shapes
        )

    def forward(self, batch: Batch) -> Tensor:
        """[T]"""
        column = self.length - 1 - batch.click_age  # series are padded on the left
        if batch.gaps is None:  # Γ depends on the prefix length alone: row n − 1 serves all prefixes of n clicks
            series = self.embed.new_full((self.length, self.length), CONSTANT_GAP).tril(-1).flip(1)
            flat_indices = batch.spread(batch.lengths - 1) * self.length + column
        else:
            flat_indices = batch.click_session * self.length + column
            series = self.embed.new_zeros(len(batch), self.length)
            series.view(-1).index_copy_(0, flat_indices, batch.gaps.to(series))
        weights = (self.embed, self.position, self.wq, self.wk, self.wv, self.head)
        return (
            ops.patch_transformer(series, *weights, stride=self.stride, heads=self.heads)
            .view(-1)
            .index_select(0, flat_indices)
        )
