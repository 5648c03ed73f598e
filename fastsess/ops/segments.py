"""Ragged rows in plain PyTorch. Segment `s` is `rows[offsets[s]:offsets[s + 1]]`."""

from collections.abc import Iterator

import torch
from torch import Tensor


def offsets_to_segment_ids(offsets: Tensor, total: int) -> Tensor:
    """Return [total]: the segment index of each row."""
    return torch.repeat_interleave(offsets.diff(), output_size=total)


def segment_sum(rows: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    return rows.new_zeros(segment_count, *rows.shape[1:]).index_add_(0, segment_ids, rows)


def segment_softmax(logits: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Softmax along the first dimension, within each segment."""
    index = segment_ids.view(-1, *[1] * (logits.dim() - 1)).expand_as(logits)
    maxima = logits.new_zeros(segment_count, *logits.shape[1:])
    maxima.scatter_reduce_(0, index, logits.detach(), "amax", include_self=False)
    weights = (logits - maxima.index_select(0, segment_ids)).exp_()
    return weights / segment_sum(weights, segment_ids, segment_count).index_select(0, segment_ids)


def iter_segment_chunks(cumulative_cost: Tensor, budget: int) -> Iterator[slice]:
    """Yield ranges of segments whose total cost is at most `budget`, or a single segment that exceeds it."""
    cumulative, start = cumulative_cost.cpu(), 0
    while start < len(cumulative) - 1:
        stop = max(start + 1, int(torch.searchsorted(cumulative, cumulative[start] + budget, right=True)) - 1)
        yield slice(start, stop)
        start = stop


def slice_segments(offsets: Tensor, segments: slice) -> tuple[slice, Tensor]:
    """Return the row range of `segments`, and each row's segment index relative to `segments.start`."""
    bounds = offsets[segments.start : segments.stop + 1]
    rows = slice(int(bounds[0]), int(bounds[-1]))
    return rows, offsets_to_segment_ids(bounds, rows.stop - rows.start)
