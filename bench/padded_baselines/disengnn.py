"""Disen-GNN with dense adjacency matrices."""

import itertools

import torch
from torch.nn import functional


def project(layer, x):
    """[..., D] -> [..., K, F]"""
    return functional.normalize(layer.projection(x).unflatten(-1, layer.factor_shape), dim=-1)


def run_layer(layer, x, batch):
    f = project(layer, x).transpose(1, 2)  # [B, K, n, F]
    cell_weights = layer.from_messages.weight, layer.from_state.weight, layer.from_messages.bias, layer.from_state.bias
    for _ in range(2):
        messages = [
            functional.normalize(f @ f.mT * (adjacency[:, None] > 0), p=1, dim=3) @ values + bias
            for adjacency, values, bias in zip(
                batch.adjacency, layer.message(f).chunk(2, 3), layer.message_bias, strict=True
            )
        ]
        f = torch.gru_cell(torch.cat(messages, 3).flatten(0, 2), f.flatten(0, 2), *cell_weights).view(f.shape)
    output = f.transpose(1, 2).flatten(2)
    gate = layer.gate((layer.gate_input(x) + layer.gate_output(output)).sigmoid())
    return gate * x + (1 - gate) * output


def center_distances(x, items):
    """Rows of the same item get a squared distance of exactly 0: the square root would amplify rounding errors."""
    norms = x.square().sum(1)
    distances = ((norms[:, None] + norms - 2 * x @ x.T).clamp_min(0) * (items[:, None] != items) + 1e-8).sqrt()
    return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()


def compute_distance_correlation(a, b):
    ab, aa, bb = (((x * y).mean().clamp_min(0) + 1e-8).sqrt() for x, y in ((a, b), (a, a), (b, b)))
    return ab / (aa * bb).sqrt()


def compute_loss(encoder, batch, targets):
    model, table, x = encoder.backbone, encoder.table.weight, batch.embed_nodes(encoder)
    factors = project(model.layers[0], x[batch.is_node]).unbind(1)
    distances = [center_distances(factor, batch.items[batch.is_node]) for factor in factors]
    dependence = sum(itertools.starmap(compute_distance_correlation, itertools.combinations(distances, 2)))
    for index, layer in enumerate(model.layers):
        x = run_layer(layer, model.dropout(x) if index else x, batch)
    sessions = []
    for h in batch.at_clicks(x).split(model.factor_width, 2):
        last = batch.select_last(h)
        weights = model.attention((model.from_last(last)[:, None] + model.from_click(h)).sigmoid())
        sessions.append(model.merge(torch.cat([batch.sum(weights * h), last], 1)))
    logits = torch.cat(sessions, 1) @ project(model.layers[-1], table).flatten(1).T
    return functional.cross_entropy(logits, targets) + model.independence_weight * dependence
