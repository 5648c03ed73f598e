"""PosPool on padded sessions."""

from torch.nn import functional


def compute_loss(encoder, batch, targets):
    model = encoder.backbone
    weights = model.position[batch.get_ages().clamp_max(len(model.position) - 1)]
    sessions = model.output(batch.sum(weights * batch.at_clicks(batch.embed_nodes(encoder))))
    return functional.cross_entropy(sessions @ encoder.table.weight.T, targets)
