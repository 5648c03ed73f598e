"""Sessions and item attributes: reading, splitting and packing. This package does not import torch."""

# Imported on first use, so that `fastsess --help` does not load NumPy.
__lazy_modules__ = [
    "fastsess.data.attributes",
    "fastsess.data.ids",
    "fastsess.data.readers.dispatch",
    "fastsess.data.readers.item_lists",
    "fastsess.data.sessions",
]

from fastsess.data.attributes import Attributes
from fastsess.data.ids import format_id
from fastsess.data.readers.dispatch import read_attributes, read_sessions
from fastsess.data.readers.item_lists import read_item_ids
from fastsess.data.sessions import Sessions
from fastsess.data.split_spec import is_split_spec

__all__ = ["Attributes", "Sessions", "format_id", "is_split_spec", "read_attributes", "read_item_ids", "read_sessions"]
