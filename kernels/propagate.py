"""A sparse matrix times dense rows, balanced for hub rows.

The entries are split into fixed-size chunks. A first launch sums each chunk that lies entirely within one row, so a
hub's work is spread over the GPU. A row then adds its chunks' sums to the entries before and after them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, count_processors, get_block_size, get_launch_options, scale_block_for_interpreter
from .tiles import add_atomically, find_segments, get_program_rows, load, store

_CHUNK = tl.constexpr(128)
_IN_FLIGHT = tl.constexpr(8)  # entries of one row that are loaded at once


class Matrix(NamedTuple):
    offsets: Tensor
    columns: Tensor
    weights: Tensor


@triton.jit
def _sum_ranges(
    x: tl.tensor, matrix: Matrix, start: tl.tensor, stop: tl.tensor, features: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[ranges, features]: Σ weights[e] · x[columns[e]] over each range of e, or with no matrix Σ x[e]."""
    total = tl.zeros((start.shape[0], features.shape[0]), tl.float32)
    for step in range(0, tl.max(stop - start), _IN_FLIGHT):
        sources = start[:, None] + step + tl.arange(0, _IN_FLIGHT)[None, :]
        valid = sources < stop[:, None]
        if matrix is not None:
            weights = tl.load(matrix.weights + sources, valid, other=0.0)
            sources = tl.load(matrix.columns + sources, valid, other=0)
        mask = valid[:, :, None] & (features < WIDTH)[None, None, :]
        terms = tl.load(x + sources[:, :, None] * WIDTH + features[None, None, :], mask, other=0.0).to(tl.float32)
        if matrix is not None:
            terms *= weights[:, :, None]
        total += tl.sum(terms, 1)
    return total


@triton.jit(do_not_specialize=["n_rows"])
def _sum_chunks(
    x: tl.tensor,
    matrix: Matrix,
    selected_mask: tl.tensor,
    sums: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunks, features = get_program_rows(CHUNKS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = chunks * _CHUNK
    row = find_segments(matrix.offsets, n_rows, start)
    is_within_row = start + _CHUNK <= tl.load(matrix.offsets + row + 1)  # never true past the last entry
    if selected_mask is not None:
        is_within_row &= tl.load(selected_mask + row) != 0
    total = _sum_ranges(x, matrix, start, tl.where(is_within_row, start + _CHUNK, start), features, WIDTH)
    store(sums + chunks * WIDTH, is_within_row, features, WIDTH, total)


@triton.jit(do_not_specialize=["n_out"])
def _sum_rows(
    x: tl.tensor,
    matrix: Matrix,
    selected: tl.tensor,
    sums: tl.tensor,
    alpha: tl.tensor,
    addend: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    n_out: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output_rows, features = get_program_rows(ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows, valid = output_rows, output_rows < n_out
    if selected is not None:
        rows = tl.load(selected + output_rows, valid, other=0)
    start, stop = tl.load(matrix.offsets + rows, valid, other=0), tl.load(matrix.offsets + rows + 1, valid, other=0)
    first_chunk, last_chunk = (start + _CHUNK - 1) // _CHUNK, stop // _CHUNK
    is_hub = first_chunk < last_chunk
    total = _sum_ranges(x, matrix, start, tl.where(is_hub, first_chunk * _CHUNK, stop), features, WIDTH)
    if tl.max(is_hub.to(tl.int32)) > 0:
        total += _sum_ranges(x, matrix, tl.where(is_hub, last_chunk * _CHUNK, stop), stop, features, WIDTH)
        total += _sum_ranges(sums, None, first_chunk, last_chunk, features, WIDTH)
    total *= alpha
    if addend is not None:
        total += beta * load(addend + rows * WIDTH, valid, features, WIDTH)
    store(out + output_rows * WIDTH, valid, features, WIDTH, total)


@triton.jit(do_not_specialize=["n_sources"])
def _scatter(
    x: tl.tensor,
    matrix: Matrix,
    selected: tl.tensor,
    packed: tl.tensor,
    alpha: tl.tensor,
    out: tl.tensor,
    n_sources: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`packed` holds the offsets of the concatenated selected rows. Their total is known only on the device."""
    features, n_entries = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.load(packed + n_sources)
    for first in range(tl.program_id(0).to(tl.int64) * ENTRIES, n_entries, tl.num_programs(0) * ENTRIES):
        entries = tl.arange(0, ENTRIES).to(tl.int64) + first
        valid, sources = entries < n_entries, find_segments(packed, n_sources, entries)
        if selected is not None:
            entries += tl.load(matrix.offsets + tl.load(selected + sources)) - tl.load(packed + sources)
        weights = alpha * tl.load(matrix.weights + entries, valid, other=0.0)
        terms = load(x + sources * WIDTH, valid, features, WIDTH) * weights[:, None]
        add_atomically(out + tl.load(matrix.columns + entries, valid, other=0) * WIDTH, valid, features, WIDTH, terms)


def sparse_gather(
    x: Tensor,
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    rows: Tensor | None,
    alpha: float,
    addend: Tensor | None,
    beta: float,
    out: Tensor,
) -> None:
    if not out.numel():
        return
    (n_out, width), n_rows, chunks = out.shape, len(offsets) - 1, len(columns) // _CHUNK.value
    matrix, sums = Matrix(offsets, columns, values), values.new_empty(chunks, width)
    features, ranges = get_block_size(width, 128), scale_block_for_interpreter(4)
    if chunks:
        selected_mask = None if rows is None else offsets.new_zeros(n_rows, dtype=torch.int8).index_fill_(0, rows, 1)
        grid = (cdiv(chunks, ranges), cdiv(width, features))
        _sum_chunks[grid](x, matrix, selected_mask, sums, n_rows, width, ranges, features, **get_launch_options())
    grid = (cdiv(n_out, ranges), cdiv(width, features))
    _sum_rows[grid](
        x, matrix, rows, sums, alpha, addend, beta, out, n_out, width, ranges, features, **get_launch_options()
    )


def sparse_scatter(
    x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, rows: Tensor | None, alpha: float, out: Tensor
) -> None:
    out.zero_()
    if not x.numel() or not len(columns):
        return
    packed = offsets if rows is None else torch.nn.functional.pad((offsets[1:][rows] - offsets[rows]).cumsum(0), (1, 0))
    features, entries = get_block_size(x.shape[1], 128), scale_block_for_interpreter(32)
    grid = (min(cdiv(len(columns), entries), 8 * count_processors(x.device)), cdiv(x.shape[1], features))
    _scatter[grid](
        x,
        Matrix(offsets, columns, values),
        rows,
        packed,
        alpha,
        out,
        *x.shape,
        entries,
        features,
        **get_launch_options(),
    )
