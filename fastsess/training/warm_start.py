"""Initializes a network from the base model of a warm start."""

import numpy as np
import torch

from fastsess.data.catalogue import Catalogue
from fastsess.data.click_counts import Floats
from fastsess.data.sessions import Sessions
from fastsess.nn.next_item import NextItemModel
from fastsess.settings import Settings

MAX_RESET_FRACTION = 0.7


def compute_reset_fractions(sessions: Sessions, catalogue: Catalogue, settings: Settings) -> Floats:
    """[items]: how far each embedding returns to its random initialization before training on `sessions`.

    An embedding that is trained on the same clicks every night overfits them. It is reset only as far as this run can
    learn it again: by the fraction of its clicks and of all clicks that `sessions` hold, and by the learning rate.
    """
    counts = np.bincount(catalogue.get_indices(sessions.item_ids)[sessions.clicks], minlength=len(catalogue))
    coverage = np.minimum(counts / catalogue.clicks, 1) * min(counts.sum() / catalogue.clicks.sum(), 1)
    learning_rate_ratio = min(settings.item_learning_rate / Settings.from_recipe("fast").item_learning_rate, 1)
    return (MAX_RESET_FRACTION * learning_rate_ratio * coverage).astype(np.float32)


def copy_base_weights(base_network: NextItemModel, network: NextItemModel, reset_fractions: Floats | None) -> None:
    """New items are appended to the catalogue, so each base tensor fills the leading rows of its counterpart."""
    remapped = network.encoder.remap_base_weights(base_network.encoder)
    base_state = base_network.state_dict() | {f"encoder.{name}": tensor for name, tensor in remapped.items()}
    if reset_fractions is not None:
        embeddings = base_state["encoder.table.weight"].cpu()
        fractions = torch.from_numpy(reset_fractions[: len(embeddings), None])
        initial_embeddings = network.encoder.table.weight.detach()[: len(embeddings)]
        base_state["encoder.table.weight"] = embeddings.lerp(initial_embeddings, fractions)
        if (neighbors := base_state.get(name := "encoder.table.neighbour_mean.neighbours")) is not None:
            base_state[name] = neighbors.cpu().masked_fill(fractions > MAX_RESET_FRACTION / 2, -1)  # counted anew
    state = network.state_dict()
    for name, tensor in base_state.items():
        (state[name][: len(tensor)] if tensor.dim() else state[name]).copy_(tensor)
    network.load_state_dict(state)
