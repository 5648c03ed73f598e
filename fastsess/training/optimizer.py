"""Adam, with optional row-wise RMSprop for the item table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsess.ops.adam import AdamTensors, step_adam
from fastsess.ops.table_rows import SQUARE_DECAY, RowLookup, step_rmsprop
from fastsess.settings import Settings


class StepScalars(NamedTuple):
    """Python numbers, or 0-dimensional tensors in a fixed-shape step."""

    step_number: Any  # from 1
    learning_rate: Any
    item_learning_rate: Any  # with RMSprop's bias correction


class Optimizer:
    """With an `item_learning_rate`, the item table takes RMSprop steps with one second moment per row.

    A step then costs only the rows that it touches, and the table needs no table-sized optimizer state.
    """

    def __init__(self, network: nn.Module, table: nn.Parameter, settings: Settings) -> None:
        self.settings, self.table = settings, table
        is_row_wise = settings.item_learning_rate > 0
        self.weights = {name: p for name, p in network.named_parameters() if not (is_row_wise and p is table)}
        self.state: dict[str, Tensor] = {}
        for name, weights in self.weights.items():
            self.state[f"mean.{name}"] = torch.zeros_like(weights)
            self.state[f"square.{name}"] = torch.zeros_like(weights)
            self.state[f"steps.{name}"] = weights.new_zeros(())
        if is_row_wise:
            self.state["row_square"] = table.new_zeros(len(table))
            self.state["row_step"] = table.new_zeros(len(table), dtype=torch.int64)  # of the row's last update

    def get_scalars(self, step_number: int, scale: float) -> StepScalars:
        """`step_number` counts from 1, and `scale` multiplies both learning rates."""
        item_learning_rate = scale * self.settings.item_learning_rate * (1 - SQUARE_DECAY**step_number) ** 0.5
        return StepScalars(step_number, scale * self.settings.learning_rate, item_learning_rate)

    @torch.no_grad()
    def step(self, scalars: StepScalars, lookups: Sequence[RowLookup] = ()) -> None:
        """Applies and clears the gradients, those of the table's recorded `lookups` included."""
        is_row_wise = "row_square" in self.state
        if is_row_wise and len(lookups) == 1 and self.table.grad is None:
            lookups[0].update_table(scalars.step_number, scalars.item_learning_rate, *self._get_row_state())
        elif lookups:
            self.table.grad = torch.zeros_like(self.table) if self.table.grad is None else self.table.grad
            for lookup in lookups:
                lookup.add_gradient(self.table.grad)
        with_grad = {name: p for name, p in self.weights.items() if p.grad is not None}
        means, squares, steps = (
            [self.state[f"{kind}.{name}"] for name in with_grad] for kind in ("mean", "square", "steps")
        )
        grads = [p.grad.to_dense().contiguous() for p in with_grad.values() if p.grad is not None]
        if with_grad:
            tensors = AdamTensors(list(with_grad.values()), grads, means, squares, steps)
            step_adam(tensors, scalars.learning_rate, self.settings.weight_decay)
        if is_row_wise and self.table.grad is not None:
            self._step_rows(self.table.grad, scalars)
        for weights in (*with_grad.values(), self.table):
            weights.grad = None

    def _get_row_state(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.table, self.state["row_square"], self.state["row_step"]

    def _step_rows(self, grad: Tensor, scalars: StepScalars) -> None:
        rows: Tensor | slice = slice(None)
        if grad.is_sparse:
            rows = grad._indices()[0]
            if not (rows[1:] > rows[:-1]).all():
                grad = grad.coalesce()
            rows, grad = grad._indices()[0], grad._values()
        step_rmsprop(grad, rows, scalars.step_number, scalars.item_learning_rate, *self._get_row_state())
