"""DHCN on `torch.sparse`, with a dense line graph."""

import functools

import torch
from torch.nn import functional

from bench import eager


@functools.lru_cache(maxsize=1)
def build_propagation(encoder):
    return eager.get_baseline("propagate", {"graph": encoder.backbone.hypergraph.graph, "x": encoder.table.weight})


def compute_jaccard(batch):
    items = batch.items[batch.is_node].unique()
    is_member = ((batch.items[..., None] == items) & batch.is_node[..., None]).any(1)  # [B, items]
    return (is_member[:, None] & is_member).sum(2).double() / (is_member[:, None] | is_member).sum(2)


def compute_loss(encoder, batch, targets):
    model, table, term_count = encoder.backbone, encoder.table.weight, encoder.backbone.layer_count + 1
    vectors = build_propagation(encoder)(None, table, [1 / term_count] * term_count)
    z = batch.at_clicks(encoder.dropout(functional.embedding(batch.items, vectors)))
    u = model.with_position(torch.cat([functional.embedding(batch.get_ages(), model.position), z], 2)).tanh()
    s = batch.sum(model.attention((model.from_click(u) + model.from_mean(batch.mean(z))[:, None]).sigmoid()) * z)
    jaccard = functional.normalize(compute_jaccard(batch).to(table), p=1)
    means = batch.mean(batch.at_clicks(table.detach()[batch.items]))
    y = sum(jaccard.matrix_power(power) @ means for power in range(term_count)) / term_count
    shuffled = s[torch.rand(len(s), device=s.device).argsort()][:, torch.rand(s.shape[1], device=s.device).argsort()]
    contrast = -(functional.logsigmoid((s * y).sum(1)) + functional.logsigmoid(-(shuffled * y).sum(1))).sum()
    return functional.cross_entropy(s @ vectors.T, targets) + model.contrast_weight * contrast
