"""GRU4Rec on PyTorch's GRU."""

import torch
from torch.nn import functional


def run_gru(model, x):
    """[B, L, D] -> [B, L, H]"""
    layers = model.from_input, model.from_state
    weights = [layer.weight for layer in layers] + [layer.bias for layer in layers]
    initial_state = x.new_zeros(1, len(x), model.from_state.in_features)
    options = {"num_layers": 1, "dropout": 0.0, "train": True, "bidirectional": False, "batch_first": True}
    return torch.gru(x, initial_state, weights, has_biases=True, **options)[0]


def compute_loss(encoder, batch, targets):
    model, table = encoder.backbone, encoder.table.weight
    h = run_gru(model, batch.at_clicks(batch.embed_nodes(encoder)))
    return functional.cross_entropy(model.dropout(batch.select_last(h)) @ table.T, targets)
