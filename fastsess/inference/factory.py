"""Builds a network from its settings."""

import torch

from fastsess.data.attributes import Attributes
from fastsess.errors import InputError
from fastsess.inference.ranker import WEIGHT_SHAPE
from fastsess.nn.backbone import Backbone
from fastsess.nn.factory import build_encoder
from fastsess.nn.next_item import NextItemModel
from fastsess.registry import BackboneFactory, get_model_spec
from fastsess.settings import Settings


def build_network(
    model: str | BackboneFactory, settings: Settings, item_count: int, attributes: Attributes | None
) -> NextItemModel:
    """Initialize a network from torch's generator. `attributes` has exactly the network's items, in order."""
    spec = get_model_spec(model)
    backbone = spec.build_backbone(model, settings, item_count)
    if not isinstance(backbone, Backbone):
        raise InputError(f"a backbone must subclass fastsess.models.Backbone, and {type(backbone).__name__} does not")
    encoder = build_encoder(backbone, settings, item_count, attributes)
    network = NextItemModel(encoder, settings.scale, settings.repeat_score)
    if settings.uses_ranker:
        network.ranker = torch.zeros(WEIGHT_SHAPE)
    has_built_in_constructor = spec.backbone is not None and type(backbone).__init__ is spec.backbone.__init__
    user_initialized = set() if has_built_in_constructor else set(backbone.parameters())
    with torch.no_grad():
        for weights in (weights for weights in network.parameters() if weights not in user_initialized):
            if settings.initial_weights == "uniform":
                weights.uniform_(-(settings.width**-0.5), settings.width**-0.5)
            elif settings.initial_weights == "normal":
                weights.normal_(0, 0.1)
    return network
