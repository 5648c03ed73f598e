"""Builds the encoder that a model's settings describe."""

from fastsess.data.attributes import Attributes
from fastsess.nn.attrgau import AttrGAU
from fastsess.nn.backbone import Backbone
from fastsess.nn.encoder import Encoder
from fastsess.nn.item_table import ItemTable
from fastsess.settings import Settings


def build_encoder(backbone: Backbone, settings: Settings, item_count: int, attributes: Attributes | None) -> Encoder:
    """Return AttrGAU around `backbone` if there are `attributes`, and otherwise a plain encoder."""
    table = ItemTable(item_count, settings.width, settings.neighbours)
    if attributes is None:
        return Encoder(backbone, table, settings.dropout, normalize=settings.scale > 0)
    return AttrGAU.from_settings(backbone, table, attributes, settings)
