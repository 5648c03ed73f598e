"""STAMP as its authors' code computes it."""

from torch.nn import functional


def compute_loss(encoder, batch, targets):
    model, table = encoder.backbone, encoder.table.weight
    x = batch.at_clicks(batch.embed_nodes(encoder))
    x = x / (x.norm(dim=2, keepdim=True) / model.max_norm).clamp_min(1)
    mean, last = batch.mean(x), batch.select_last(x)
    weights = model.attention(
        (model.from_click(x) + (model.from_last(last) + model.from_mean(mean))[:, None]).sigmoid()
    )
    general = mean + batch.sum(weights * x)
    sessions = model.session_output(general).tanh() * model.last_output(last).tanh()
    return functional.cross_entropy(sessions @ table.T, targets)
