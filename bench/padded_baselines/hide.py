"""HIDE with dense incidence matrices. Attention logits are matrix products, so no tensor has four full dimensions."""

import torch
from torch.nn import functional


def build_incidence(batch, max_window, dtype):
    """[B, hyperedges, n] for the windows and the successors, and the type of each hyperedge."""
    clicks = functional.one_hot(batch.alias, batch.items.shape[1]).to(dtype) * batch.is_click[..., None]  # [B, L, n]
    sizes = range(2, min(max_window, clicks.shape[1]) + 1)
    windows = [clicks.unfold(1, size, 1).amax(3) * batch.is_click[:, size - 1 :, None] for size in sizes]
    successors = clicks[:, :-1].mT @ clicks[:, 1:] + batch.is_node.to(dtype).diag_embed()
    types = [0] * sum(window.shape[1] for window in windows) + [1] * successors.shape[1]
    return torch.cat([*windows, successors], 1) > 0, types


def compute_softmax(logits, incidence, dim):
    return functional.leaky_relu(logits, 0.2).masked_fill(~incidence, -1e30).softmax(dim)


def compute_loss(encoder, batch, targets):
    model, table, nodes = encoder.backbone, encoder.table.weight, batch.embed_nodes(encoder)
    shared_incidence, types = build_incidence(batch, model.max_window, table.dtype)
    node_counts, factor_count, factors = batch.is_node.sum(1, keepdim=True), len(model.prototype), []
    means = batch.mean(batch.at_clicks(nodes)).chunk(factor_count, 1)
    for k, x in enumerate(nodes.chunk(factor_count, 2)):
        cosines = torch.cosine_similarity(x, model.prototype[k], dim=2).masked_fill(~batch.is_node, -2)
        ranks = cosines.argsort(dim=1, descending=True, stable=True).argsort(1)
        incidence = torch.cat([shared_incidence, (ranks < (0.4 * node_counts).floor() + 1)[:, None]], 1)
        a, b = model.node_attention[[*types, 2], k], model.edge_attention[[*types, 2], k]
        g = compute_softmax((a * (incidence.to(x) @ x)) @ x.mT, incidence, 2) @ x
        y = compute_softmax((b * g) @ (x + means[k][:, None]).mT, incidence, 1).mT @ g
        factors.append(y * (1 + (y * model.prototype[k]).sigmoid()))
    intent_loss = sum(
        functional.cross_entropy(
            model.classifier((y * batch.is_node[..., None]).sum(1) / node_counts), torch.full_like(targets, k)
        )
        for k, y in enumerate(factors)
    )
    y = batch.at_clicks(torch.cat(factors, 2))
    u = model.with_position(torch.cat([functional.embedding(batch.get_ages(), model.position), y], 2)).tanh()
    q = model.query(torch.cat([batch.mean(y), batch.select_last(y)], 1))[:, None]
    features = torch.cat([model.from_click(u), model.from_query(q).expand_as(y), model.from_product(q * y)], 2)
    logits = 10 * batch.sum(model.attention(features.sigmoid()) * y) @ table.T
    return functional.cross_entropy(logits, targets) + model.intent_weight * intent_loss / factor_count
