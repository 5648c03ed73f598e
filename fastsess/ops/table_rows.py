"""The rows of an embedding table that a training step touches: their lookup, and their RMSprop update."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastsess.ops.normalize import normalize_rows, normalize_vjp
from fastsess.ops.runtime.backends import get_requested_backend
from fastsess.ops.runtime.dispatch import kernel
from fastsess.ops.runtime.fusion import get_triton_request, uses_cpp

SQUARE_DECAY = 0.999
EPSILON = 1e-12


class RowLookup(NamedTuple):
    """Rows of a table as an autograd leaf of their own, so that their gradient never has the size of the table."""

    rows: Tensor  # [U]
    vectors: Tensor  # [U, D]
    norms: Tensor | None  # [U] if the vectors were normalized

    @classmethod
    def create(cls, table: Tensor, neighbours: Tensor | None, rows: Tensor, normalize: bool) -> "RowLookup":
        rows = rows.contiguous()
        vectors, norms = table.new_empty(len(rows), table.shape[1]), table.new_empty(len(rows)) if normalize else None
        lookup_rows(_get_request(table), table.detach(), neighbours, rows, vectors, norms)
        return cls(rows, vectors.requires_grad_(), norms)

    def add_gradient(self, table_grad: Tensor) -> None:
        if (grad := self.vectors.grad) is not None:
            if self.norms is not None:
                grad = normalize_vjp(grad, self.vectors.detach(), self.norms)
            table_grad.index_add_(0, self.rows, grad)

    def update_table(self, step_number: Tensor | int, learning_rate: Tensor | float, *state: Tensor) -> None:
        """`step_rmsprop` on its `state`. `rows` must be sorted, with a gradient only in the first of equal rows."""
        assert self.vectors.grad is not None
        inputs = self.vectors.grad.contiguous(), self.vectors.detach(), self.norms, self.rows
        scalars = torch.as_tensor(step_number), torch.as_tensor(learning_rate, dtype=torch.float32)
        update_rows(_get_request(self.vectors), *inputs, *scalars, *state)


def _get_request(x: Tensor) -> str:
    return get_requested_backend() if uses_cpp(x) else get_triton_request(x)


@kernel("table_rows", outputs=2)
def lookup_rows(table: Tensor, neighbours: Tensor | None, rows: Tensor, out: Tensor, norms: Tensor | None) -> None:
    """out [U, D] = table[rows], plus the mean over `neighbours[rows]` [U, k], which is padded with -1.

    With `norms` [U], it receives the lengths of those vectors, and `out` has length 1.
    """
    vectors = table[rows]
    if neighbours is not None:
        is_present = neighbours[rows].unsqueeze(2) >= 0
        vectors += table[neighbours[rows]].where(is_present, 0).sum(1) / is_present.sum(1).clamp_min(1)
    if norms is not None:
        vectors, norms[:] = normalize_rows(vectors)
    out.copy_(vectors)


@kernel("table_rows", outputs=3)
def update_rows(
    grad: Tensor,
    vectors: Tensor,
    norms: Tensor | None,
    rows: Tensor,
    step_number: Tensor,
    learning_rate: Tensor,
    table: Tensor,
    squares: Tensor,
    row_steps: Tensor,
) -> None:
    """`step_rmsprop` from the gradient of `lookup_rows`' output."""
    if norms is not None:
        grad = normalize_vjp(grad, vectors, norms)
    grad = grad[torch.searchsorted(rows, rows)]
    step_rmsprop(grad, rows, step_number, learning_rate, table, squares, row_steps)


def step_rmsprop(
    grad: Tensor,
    rows: Tensor | slice,
    step_number: Tensor | int,
    learning_rate: Tensor | float,
    table: Tensor,
    squares: Tensor,
    row_steps: Tensor,
) -> None:
    """RMSprop with one second moment per row. `learning_rate` includes the bias correction.

    `row_steps` holds each row's last update: its moment is decayed lazily for the steps in which its gradient was zero.
    """
    previous_steps = row_steps[rows]
    elapsed = step_number - previous_steps
    decayed = squares[rows] * SQUARE_DECAY ** elapsed.to(squares.dtype)
    moments = decayed.add_(torch.linalg.vector_norm(grad, dim=1).square_(), alpha=(1 - SQUARE_DECAY) / grad.shape[1])
    squares[rows], row_steps[rows] = moments, previous_steps + elapsed
    factors = (-learning_rate / moments.sqrt().add_(EPSILON)).unsqueeze(1)
    if isinstance(rows, slice):
        table.addcmul_(grad, factors)
    else:
        table.index_copy_(0, rows, table.index_select(0, rows).addcmul_(grad, factors))
