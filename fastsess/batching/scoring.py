"""Splits prefixes into batches for inference."""

from collections.abc import Iterator

import numpy as np
import torch

from fastsess.batching.batch import Batch
from fastsess.data.ids import Indices
from fastsess.data.packing import lengths_to_offsets
from fastsess.data.prefixes import Prefixes

CLICKS_PER_BATCH = 4096  # on a CPU, where a batch's states then stay in the cache
GPU_BATCH_FACTOR = 16


def iter_batches(prefixes: Prefixes, max_clicks: int, device: torch.device) -> Iterator[tuple[slice, Batch]]:
    """Yield consecutive ranges of `prefixes`, none of them empty, with the batch of their last `max_clicks` clicks."""
    for rows, starts, ends in iter_click_ranges(prefixes, max_clicks, device):
        yield rows, Batch.build(prefixes.clicks, starts, ends, prefixes.times, device)


def iter_click_ranges(
    prefixes: Prefixes, max_clicks: int, device: torch.device
) -> Iterator[tuple[slice, Indices, Indices]]:
    """Yield the ranges of `iter_batches`, each with the starts and ends of its truncated prefixes."""
    click_count = CLICKS_PER_BATCH * (1 if device.type == "cpu" else GPU_BATCH_FACTOR)
    starts, ends = prefixes.get_truncated_starts(max_clicks), prefixes.ends
    if 0 < len(ends) * max_clicks <= click_count:
        yield slice(0, len(ends)), starts, ends
        return
    offsets, start = lengths_to_offsets(ends - starts), 0
    while start < len(prefixes):
        rows = slice(start, min(len(prefixes), int(np.searchsorted(offsets, offsets[start] + click_count))))
        yield rows, starts[rows], ends[rows]
        start = rows.stop
