"""The gradients that an optimizer is about to apply."""

import torch


def copy_gradients(optimizer, lookups):
    """Dense copies by parameter name. The table's includes those of the recorded `lookups`."""
    table = optimizer.table
    table_grad = torch.zeros_like(table) if table.grad is None else table.grad.to_dense().clone()
    for lookup in lookups:
        lookup.add_gradient(table_grad)
    gradients = {name: p.grad.to_dense().clone() for name, p in optimizer.weights.items() if p is not table}
    return gradients | {"table": table_grad}
