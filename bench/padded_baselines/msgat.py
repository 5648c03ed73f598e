"""MSGAT with each session as a batch of one, and entmax by bisection."""

import torch
from torch.nn import functional

from bench.padded import run_gated_graph


def compute_entmax(logits, mask, alpha):
    """p = max(0, (α − 1) z − τ)^(1 / (α − 1)). The last lines give τ the gradient of the implicit function."""
    scaled, exponent = ((alpha - 1) * logits).masked_fill(~mask, -1e9), 1 / (alpha - 1)

    def compute_power(threshold, exponent):
        in_support = scaled > threshold
        return (scaled - threshold).where(in_support, 1) ** exponent * in_support

    with torch.no_grad():
        threshold = scaled.amax(-1, keepdim=True) - 1
        for step in range(1, 51 if logits.dtype == torch.float64 else 25):  # one per bit of the mantissa
            middle = threshold + 0.5**step
            total = ((scaled - middle).clamp_min(0) ** exponent).sum(-1, keepdim=True)
            threshold = middle.where(total >= 1, threshold)
        slope = (exponent * compute_power(threshold, exponent - 1)).sum(-1, keepdim=True)
    return compute_power(threshold + (compute_power(threshold, exponent).sum(-1, keepdim=True) - 1) / slope, exponent)


def clip_norm(x):
    return x / (x.norm(dim=-1, keepdim=True) / 1.5).clamp_min(1)


def attend(layer, h, batch):
    """[B, L + 1, W]; row n of a session of n clicks is the appended one."""
    h = functional.pad(h * batch.is_click[..., None], (0, 0, 0, 1))
    q, v = (x.unflatten(2, (layer.heads, -1)).transpose(1, 2) for x in (layer.dropout(layer.query(h).relu()), h))
    alpha = 1 + layer.alpha(q[batch.sessions, :, batch.lengths]).sigmoid()[..., None]
    mask = torch.arange(h.shape[1], device=h.device) <= batch.lengths[:, None, None, None]
    c = (compute_entmax(q @ v.mT / v.shape[3] ** 0.5, mask, alpha) @ v).transpose(1, 2).flatten(2)
    return layer.norm(c + layer.dropout(layer.feed_forward(c)))


def compute_loss(encoder, batch, targets):
    model, table, x = encoder.backbone, encoder.table.weight, clip_norm(batch.embed_nodes(encoder))
    is_node_click = functional.one_hot(batch.alias, x.shape[1]).bool() & batch.is_click[..., None]  # [B, L, n]
    ages = batch.get_ages()[..., None].where(is_node_click, len(model.position) - 1).amin(1)
    nodes = model.norm(torch.cat([x, clip_norm(functional.embedding(ages, model.position))], 2))
    h = batch.at_clicks(run_gated_graph(model.gated_graph, nodes, batch))
    o = attend(model.self_attention, h, batch)
    target = o[batch.sessions, batch.lengths]
    logits = model.attention((model.key(o[:, :-1]) + model.query(target)[:, None]).relu())[..., 0]
    weights = compute_entmax(logits, batch.is_click, 1 + model.alpha(target).sigmoid())
    g = batch.sum(weights[..., None] * (model.from_last(batch.select_last(h))[:, None] + model.from_click(h)).sigmoid())
    s = functional.normalize(model.dropout(functional.selu(model.output(torch.cat([g, target], 1)))))
    relation = functional.normalize(functional.selu((x.detach() * batch.is_node[..., None]).sum(1)))
    logits = 20 * (s + model.neighbour_dropout(s + relation)) @ functional.normalize(table).T
    return functional.cross_entropy(logits, targets)
