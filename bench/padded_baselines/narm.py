"""NARM on PyTorch's GRU."""

import torch
from torch.nn import functional

from bench.padded_baselines.gru4rec import run_gru


def compute_loss(encoder, batch, targets):
    model, table = encoder.backbone, encoder.table.weight
    h = run_gru(model, batch.at_clicks(batch.embed_nodes(encoder)))
    last = batch.select_last(h)
    weights = batch.softmax(model.attention((model.key(h) + model.query(last)[:, None]).sigmoid()))
    sessions = model.output(model.dropout(torch.cat([(weights * h).sum(1), last], 1)))
    return functional.cross_entropy(sessions @ table.T, targets)
