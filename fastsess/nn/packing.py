"""Rearranges packed sessions for dense layers. Shapes depend on `Batch.length_bounds`, never on tensor values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastsess import ops
from fastsess.batching.batch import Batch
from fastsess.data.ids import Indices


def invert_gather(rows: Tensor, is_valid: Tensor, row_count: int) -> Tensor:
    """[row_count]: for each packed row, the index of the one valid element of `rows` that equals it."""
    indices = torch.arange(len(rows), device=rows.device)
    return rows.new_zeros(row_count + 1).scatter_(0, rows.where(is_valid, row_count), indices)[:-1]


def run_gru(from_input: Tensor, from_state: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """The state [T, H] after each click, from the nodes' input projections [N, 3·H] and a zero initial state."""
    # With sessions sorted by length, those that reach a time step are the first rows of the previous step's state.
    order = batch.lengths.argsort(descending=True, stable=True)
    first_clicks, last_clicks = batch.click_offsets[order], batch.click_offsets[order + 1] - 1
    row_counts = [int((batch.length_bounds > step).sum()) for step in range(batch.length_bounds[0])]
    clicks = torch.cat([first_clicks[:count] + step for step, count in enumerate(row_counts)])
    # A row count is an upper bound: a session that has ended repeats its last click, and those states are discarded.
    limits = torch.cat([last_clicks[:count] for count in row_counts])
    states = [from_input.new_zeros(len(batch), from_input.shape[1] // 3)]
    for inputs in from_input.index_select(0, batch.click_node[clicks.minimum(limits)]).split(row_counts):
        state = states[-1][: len(inputs)]
        states.append(ops.gru_gates(inputs, from_state(state), state))
    return torch.cat(states[1:]).index_select(0, invert_gather(clicks, clicks <= limits, len(batch.click_node)))


class LengthBuckets:
    """Groups sessions whose length bounds are within a factor of 2, and pads each group on the right.

    Attributes:
        sessions: For each bucket, [b] the indices of its sessions.
        masks: For each bucket, [b, L] whether a position is a row of its session.
    """

    def __init__(self, offsets: Tensor, length_bounds: Indices, row_count: int) -> None:
        lengths, order = offsets.diff().sort(descending=True, stable=True)
        self.sessions: list[Tensor] = []
        self.masks: list[Tensor] = []
        rows, start = [], 0
        while start < len(length_bounds):
            length = int(length_bounds[start])
            stop = int((2 * length_bounds > length).sum())
            positions, last = torch.arange(length, device=offsets.device), lengths[start:stop, None] - 1
            self.sessions.append(order[start:stop])
            self.masks.append(positions <= last)
            rows.append((offsets[order[start:stop], None] + positions.minimum(last)).flatten())
            start = stop
        self._rows = torch.cat(rows)
        self._inverse = invert_gather(self._rows, torch.cat([mask.flatten() for mask in self.masks]), row_count)

    def pad(self, rows: Tensor) -> list[Tensor]:
        """Packed rows [T, ...] -> [b, L, ...] for each bucket. Padding repeats the session's last row."""
        buckets = rows.index_select(0, self._rows).split([mask.numel() for mask in self.masks])
        return [bucket.unflatten(0, mask.shape) for bucket, mask in zip(buckets, self.masks, strict=True)]

    def pack(self, buckets: Sequence[Tensor]) -> Tensor:
        """The inverse of `pad`."""
        return torch.cat([bucket.flatten(0, 1) for bucket in buckets]).index_select(0, self._inverse)
