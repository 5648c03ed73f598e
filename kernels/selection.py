"""The largest values of each row of a small matrix. Ties go to the lower index, and NaN is the largest value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, get_launch_options, scale_block_for_interpreter
from .tiles import get_program_rows

MAX_EXTRACTIONS = 128  # the kernel reads a row once for each result, so for more of them a sort is faster
_INT32_MAX = tl.constexpr(2**31 - 1)
_INT64_MAX = tl.constexpr(2**63 - 1)
_COLUMNS = tl.constexpr(2048)


@triton.jit
def _load_keys(starts: tl.tensor, valid: tl.tensor, first: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    """Distinct 64-bit integers in the order of the values, then of descending index. Padding has the lowest."""
    columns = first + tl.arange(0, _COLUMNS)[None, :]
    values = tl.load(starts[:, None] + columns, valid[:, None] & (columns < column_count), other=float("-inf"))
    bits = values.to(tl.int32, bitcast=True)
    order = tl.where(values == values, tl.where(bits < 0, -(bits & _INT32_MAX), bits), _INT32_MAX)  # −0 ties with 0
    return (order.to(tl.int64) << 32) | (columns ^ _INT32_MAX).to(tl.int64)


@triton.jit
def _find_next_key(keys: tl.tensor, previous: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(keys < previous[:, None], keys, -_INT64_MAX), 1)


@triton.jit(do_not_specialize=["row_count", "column_count", "k"])
def _extract_largest(
    values: tl.tensor, out: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, k: tl.tensor, ROWS: tl.constexpr
) -> None:
    rows = get_program_rows(ROWS)
    starts, valid = values + rows * column_count, rows < row_count
    leading_keys = _load_keys(starts, valid, 0, column_count)  # usually the whole row
    previous = tl.full((ROWS,), _INT64_MAX, tl.int64)
    for index in range(k):
        key = _find_next_key(leading_keys, previous)
        for first in range(_COLUMNS, column_count, _COLUMNS):
            key = tl.maximum(key, _find_next_key(_load_keys(starts, valid, first, column_count), previous))
        tl.store(out + rows * k + index, (key & _INT32_MAX) ^ _INT32_MAX, valid)
        previous = key


def select_largest(values: Tensor, k: int) -> Tensor:
    """[rows, k]: the indices of each row's largest float32 values, largest first."""
    if k > MAX_EXTRACTIONS:
        return values.argsort(descending=True, stable=True)[:, :k].contiguous()
    out, rows = values.new_empty(len(values), k, dtype=torch.int64), min(scale_block_for_interpreter(1), 16)
    _extract_largest[(cdiv(len(values), rows),)](values, out, *values.shape, k, rows, **get_launch_options())
    return out
