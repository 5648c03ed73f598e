"""Polynomials of a sparse matrix, applied to dense rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsess.ops.graph import SparseGraph
from fastsess.ops.runtime.checks import ArgumentValidator, require, require_in_range
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, get_row_chunks, kernel, operator
from fastsess.ops.runtime.sampling import Sampler, sample_rows
from fastsess.ops.segments import offsets_to_segment_ids


def propagate(graph: SparseGraph, x: Tensor, weights: Sequence[float] | Tensor, rows: Tensor | None = None) -> Tensor:
    """`Σ_l weights[l] · A^l x` for a sparse matrix A, or selected rows of it.

    Args:
        graph: A, of shape [M, N]. A constant.
        x: [N, D].
        weights: The coefficients of A⁰, A¹, …. Constants. A matrix that is not square takes (0, w) alone.
        rows: [R] the rows to return, in any order and with repeats. The last product computes only these.

    Returns:
        [M, D], or [R, D] with `rows`, in the dtype of `x`.

    Raises:
        IndexError: A row is out of range.
        ValueError: `weights` is empty, requires a gradient, or asks for a power of a matrix that is not square.

    Example:
        >>> swap = ops.SparseGraph.from_coo([0, 1], [1, 0], [1.0, 1.0], (2, 2))
        >>> ops.propagate(swap, torch.tensor([[1.0], [2.0]]), [1, 10]).flatten()
        tensor([21., 12.])
    """
    validator = ArgumentValidator("propagate")
    if not isinstance(graph, SparseGraph):
        raise TypeError(f"propagate: graph must be a SparseGraph, got {type(graph).__name__}")
    validator.sizes["N"] = graph.shape[1]
    x = validator.check_floats("x", x, "N D")
    values = validator.check_constants("graph", graph.matrix.values, "entries")
    rows = None if rows is None else validator.check_indices("rows", rows, "R")
    transposed = (None,) * 3 if graph.transposed is None else (*graph.transposed[:2], graph.transposed[2].to(values))
    matrices = (*graph.matrix[:2], values, *transposed)
    if isinstance(weights, Tensor):
        weights = ArgumentValidator("propagate").check_constants("weights", weights, "L").unbind()  # type: ignore[assignment]
    coefficients = [validator.check_constant_scalar("weights", weight) for weight in weights]
    if not coefficients:
        raise ValueError("propagate: weights is empty")
    is_square = graph.shape[0] == graph.shape[1]
    if not is_square:
        _require_single_product(coefficients, graph.shape)
    if not torch.compiler.is_compiling() or not any(isinstance(weight, Tensor) for weight in coefficients):
        return _propagate(x, *matrices, rows, [float(weight) for weight in coefficients])
    # A traced tensor has no value to pass to the kernel, so Horner's rule runs outside it.
    total = coefficients[-1] * x
    for weight in reversed(coefficients[:-1]):
        total = _propagate(total, *matrices, None, [0.0, 1.0])
        total = total + weight * x if is_square else total
    return total if rows is None else total.index_select(0, rows)


def _require_single_product(weights: list[float | Tensor], shape: tuple[int, int]) -> None:
    message = "propagate: the graph is not square and has no powers, so weights must be (0, w)"
    if len(weights) == 2 and isinstance(weights[0], Tensor):
        require(weights[0] == 0, ValueError, message)
    elif len(weights) != 2 or weights[0] != 0:
        raise ValueError(f"{message}; its shape is {shape}")


def _select_csr_rows(
    offsets: Tensor, columns: Tensor, values: Tensor, rows: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if rows is None:
        return offsets, columns, values
    starts = offsets[rows]
    packed = torch.nn.functional.pad((offsets[rows + 1] - starts).cumsum(0), (1, 0))
    entry_count = int(packed[-1])
    entries = (starts - packed[:-1])[offsets_to_segment_ids(packed, entry_count)] + torch.arange(
        entry_count, device=rows.device
    )
    return packed, columns[entries], values[entries]


def _sample_product(sampler: Sampler, arguments: tuple[Any, ...], column_operand: int) -> list[Any]:
    """`arguments[column_operand]` has a row for each column of the matrix."""
    sample = sample_rows(sampler, *arguments)
    _x, offsets, columns, _values, rows, *_rest = arguments
    sample[2] = sampler.draw_indices(columns, len(sample[column_operand]))
    sample[1] = sampler.draw_offsets(offsets, sample[2], last_fraction=0.25)  # kernels split a long row into chunks
    sample[4] = sampler.draw_indices(rows, len(sample[1]) - 1)
    return sample


def _sample_gather(sampler: Sampler, *arguments: Any) -> list[Any]:
    return _sample_product(sampler, arguments, column_operand=0)


def _sample_scatter(sampler: Sampler, *arguments: Any) -> list[Any]:
    return _sample_product(sampler, arguments, column_operand=-1)


@kernel("propagate", outputs=1, has_cuda_kernel=True, sample=_sample_gather)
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
    """out = (alpha · A x + beta · addend)[rows]. Within a row, columns may come in any order."""
    offsets, columns, values = _select_csr_rows(offsets, columns, values, rows)
    if out.numel() == 0 or len(columns) == 0:
        out.zero_()
    else:
        bags = torch.embedding_bag(x, columns, offsets, False, 0, False, values, True)[0]
        torch.mul(bags, alpha, out=out)
    if addend is not None:
        out.add_(addend if rows is None else addend[rows], alpha=beta)


@kernel("propagate", outputs=1, sample=_sample_scatter)
def sparse_scatter(
    x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, rows: Tensor | None, alpha: float, out: Tensor
) -> None:
    """out = alpha · A[rows]ᵀ x, where x has one row per selected row and out has the dtype of `values`."""
    offsets, columns, values = _select_csr_rows(offsets, columns, values, rows)
    source = offsets_to_segment_ids(offsets, len(columns))
    out.zero_()
    for chunk in get_row_chunks(len(columns), x.shape[1]):
        out.index_add_(0, columns[chunk], x[source[chunk]].mul_(alpha * values[chunk, None]))


def _iter_horner_steps(
    x: Tensor, weights: list[float], out: Tensor
) -> Iterator[tuple[Tensor, float, Tensor | None, float, Tensor]]:
    """The steps y ← alpha · A y + beta · x of a polynomial, as (y, alpha, addend, beta, result). The last fills out."""
    y, alpha = x, weights[-1]
    for power in reversed(range(len(weights) - 1)):
        result = x.new_empty(x.shape) if power else out
        yield y, alpha, x if weights[power] else None, weights[power], result
        y, alpha = result, 1.0


def _run_forward(backend: str, x: Tensor, *arguments: Any) -> None:
    matrix, (rows, weights, out) = arguments[:3], arguments[6:]
    require_in_range("rows", rows, len(matrix[0]) - 1)
    if len(weights) == 1:
        torch.mul(x if rows is None else x[rows], weights[0], out=out)
    for y, alpha, addend, beta, result in _iter_horner_steps(x, weights, out):
        sparse_gather(backend, y, *matrix, rows if result is out else None, alpha, addend, beta, result)


def _run_backward(backend: str, grad: Tensor, *arguments: Any) -> None:
    """dx = Σ_l weights[l] · (Aᵀ)^l g, where g is `grad` scattered to `rows`."""
    matrix, transposed, (rows, weights, _node_count, dx) = arguments[:3], arguments[3:6], arguments[6:]

    def scatter(source: Tensor, selected: Tensor | None, alpha: float, result: Tensor) -> Tensor:
        sums = (
            result if result.dtype == get_accumulation_dtype(result) else torch.empty_like(result, dtype=torch.float32)
        )
        request = "auto" if backend == "cuda" else backend  # the cuda backend has the gather kernel only
        sparse_scatter(request, source, *matrix, selected, alpha, sums)
        return result if sums is result else result.copy_(sums)

    def apply_polynomial(source: Tensor, coefficients: list[float]) -> None:
        if len(coefficients) == 1:
            torch.mul(source, coefficients[0], out=dx)
        for y, alpha, addend, beta, result in _iter_horner_steps(source, coefficients, dx):
            if transposed[0] is not None:
                sparse_gather(backend, y, *transposed, None, alpha, addend, beta, result)
                continue
            scatter(y, None, alpha, result)
            if addend is not None:
                result.add_(addend, alpha=beta)

    if rows is None:
        apply_polynomial(grad, weights)
        return
    if len(weights) == 1:
        dx.zero_()
    elif len(weights) == 2:
        scatter(grad, rows, weights[1], dx)
    else:
        apply_polynomial(scatter(grad, rows, 1.0, torch.empty_like(dx)), weights[1:])
    if weights[0]:
        dx.index_add_(0, rows, grad, alpha=weights[0])


@operator(_run_forward)
def _propagate(
    x: Tensor,
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    transposed_offsets: Tensor | None,
    transposed_columns: Tensor | None,
    transposed_values: Tensor | None,
    rows: Tensor | None,
    weights: list[float],
) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1 if rows is None else rows.shape[0], x.shape[1])


@operator(_run_backward)
def _propagate_backward(
    grad: Tensor,
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    transposed_offsets: Tensor | None,
    transposed_columns: Tensor | None,
    transposed_values: Tensor | None,
    rows: Tensor | None,
    weights: list[float],
    node_count: int,
) -> Tensor:
    return grad.new_empty(node_count, grad.shape[1])


_propagate.register_backward(
    save_for_backward=lambda x, *rest: (*rest[:-1], x.shape[0]),
    backward=lambda backend, grad, *saved: (_propagate_backward.op(backend, grad, *saved),),
)
