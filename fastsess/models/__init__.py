"""One file for each model, which `fastsess.registry` finds by its name, and the classes to write a backbone with."""

from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.models.egdltp import EGDLTP
from fastsess.models.egdltp.curriculum import CurriculumContrast
from fastsess.models.egdltp.diffusion import Diffusion
from fastsess.models.egdltp.time_code import TimeCode
from fastsess.models.gcsan import GCSAN
from fastsess.models.pospool import PosPool
from fastsess.models.srgnn import SRGNN
from fastsess.models.tagnn import TAGNN
from fastsess.nn.attrgau import AttrGAU, Constraints
from fastsess.nn.attribute_convolution import AttributeConvolution
from fastsess.nn.backbone import Backbone
from fastsess.nn.encoder import Encoder
from fastsess.nn.item_table import ItemTable
from fastsess.nn.next_item import NextItemModel

__all__ = [
    "EGDLTP",
    "GCSAN",
    "SRGNN",
    "TAGNN",
    "AttrGAU",
    "AttributeConvolution",
    "Backbone",
    "Batch",
    "Constraints",
    "CurriculumContrast",
    "Diffusion",
    "Encoder",
    "ItemTable",
    "NextItemModel",
    "PosPool",
    "TimeCode",
    "TrainingBatch",
]
