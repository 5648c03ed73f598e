"""A network with its catalog and settings: all that inference needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastsess.data import read_sessions
from fastsess.data.attributes import Attributes
from fastsess.data.catalogue import Catalogue, IdMap
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.data.provenance import Provenance
from fastsess.data.session_hashes import Hashes
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError
from fastsess.inference.attribute_index import AttributeIndex
from fastsess.inference.calibration import compute_item_offset, compute_item_terms, to_host
from fastsess.inference.calibrator import Calibrator
from fastsess.inference.compiled_encoder import CompiledEncoder
from fastsess.inference.item_index import ItemIndex
from fastsess.inference.session_index import SessionIndex
from fastsess.models.sknn import SessionKNN, SessionKNNSettings
from fastsess.nn.encoder import ItemVectors
from fastsess.nn.next_item import NextItemModel
from fastsess.ops.runtime import backends
from fastsess.registry import BackboneFactory, get_model_name
from fastsess.settings import Settings


@dataclass(frozen=True, eq=False)
class FittedModel:
    """Immutable after training, so threads may share it."""

    model: str | BackboneFactory
    recipe: str
    seed: int
    settings: Settings
    catalogue: Catalogue
    attributes: Attributes | None  # as given, with the items that were never clicked
    network: NextItemModel
    provenance: Provenance
    session_hashes: Hashes | None  # of the sessions that it trained on; None in format version 1
    filter_attributes: Attributes | None = None  # replace `attributes` in filters; not saved

    @property
    def name(self) -> str:
        return get_model_name(self.model)

    @cached_property
    def device(self) -> torch.device:
        return self.network.encoder.table.weight.device

    @cached_property
    def click_count(self) -> int:
        return int(self.catalogue.clicks.sum())

    @cached_property
    def clicked_attributes(self) -> Attributes | None:
        return self.attributes and self.attributes.for_items(self.catalogue.ids)

    @cached_property
    def cold_attributes(self) -> Attributes | None:
        """Attributes of the unclicked items that the network can encode, with the network's leaf indices."""
        if not self.settings.supports_cold_items or self.attributes is None or self.clicked_attributes is None:
            return None
        return self.attributes.select_cold_items(self.clicked_attributes)

    @cached_property
    def item_id_map(self) -> IdMap:
        """The ids of all known items: the catalog, followed by the cold items."""
        cold = self.cold_attributes
        return self.catalogue if cold is None else IdMap(np.concatenate([self.catalogue.ids, cold.item_ids]))

    def count_candidates(self, cold: bool) -> int:
        """Return the number of leading items of `item_id_map` to rank."""
        if cold:
            self.settings.require_cold_items(self.attributes is not None)
        return len(self.item_id_map if cold else self.catalogue)

    @cached_property
    def vectors(self) -> ItemVectors:
        """The vectors of all known items."""
        encoder, cold = self.network.encoder, self.cold_attributes
        with backends.allow_backend_fallback(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            vectors = encoder.get_item_vectors()
            if cold is None:
                return vectors
            triples = torch.from_numpy(cold.triples).to(self.device)
            cold_vectors = encoder.encode_cold_items(triples, len(cold.item_ids), cold.content)
            channel = torch.cat([vectors.channels[0], cold_vectors])
            return ItemVectors((channel,), encoder.project_candidates(channel))

    @cached_property
    def compiled_encoder(self) -> CompiledEncoder | None:
        return CompiledEncoder.from_network(self.network, self.vectors)

    @cached_property
    def item_offset(self) -> Tensor:
        """[known items] the part of the calibration that depends on the item alone. A cold item gets the median."""
        terms, weights = compute_item_terms(self.catalogue.counts), to_host(self.network.calibration)
        offset = torch.from_numpy(compute_item_offset(terms, weights)).to(self.device)
        return torch.cat([offset, offset.median().expand(len(self.item_id_map) - len(offset))])

    @cached_property
    def calibrator(self) -> Calibrator:
        tensors = self.vectors.candidates, self.item_offset, self.network.calibration
        vectors, item_offset, weights = map(to_host, tensors)
        ranker = None if self.network.ranker is None else to_host(self.network.ranker)
        return Calibrator(self.catalogue.counts, vectors, item_offset, weights, ranker)

    @cached_property
    def item_index(self) -> ItemIndex:
        return ItemIndex(self.vectors.candidates, self.item_offset)

    @cached_property
    def session_index(self) -> SessionIndex | None:
        """The index that the session kNN model searches in place of the network and `item_index`."""
        store, settings = self.network.encoder.backbone, self.settings
        if isinstance(store, SessionKNN) and isinstance(settings, SessionKNNSettings):
            return SessionIndex(store, settings)
        return None

    @cached_property
    def similarity_index(self) -> ItemIndex:
        """Unit vectors without offsets, so that scores are cosine similarities."""
        vectors = self.vectors.candidates
        unit_vectors = vectors if self.settings.scale else torch.nn.functional.normalize(vectors.detach())
        return ItemIndex(unit_vectors, torch.zeros_like(self.item_offset))

    @cached_property
    def attribute_index(self) -> AttributeIndex:
        if (attributes := self.filter_attributes or self.attributes) is None:
            raise InputError(
                "where, where_not and max_per need item attributes, and the model has none: "
                "pass --filter-attributes FILE, or call set_filter_attributes()"
            )
        return AttributeIndex(attributes, self.item_id_map)

    def read_prefixes(self, source: Any, times: Any = None) -> tuple[Prefixes, NDArray[np.generic]]:
        """Return one prefix per session of `source`, and the session ids. A labeled session excludes its label."""
        is_single_list = type(source) is list and len(source) == 1 and type(source[0]) is list
        if is_single_list and times is None and not self.provenance.reading_options.get("collapse_repeats"):
            indices = self.item_id_map.get_indices(source[0])  # the usual online request, which needs no packing
            clicks = indices[indices >= 0] if -1 in indices.tolist() else indices
            fields = np.array([0, len(clicks), -1, 0])  # the start, end, target and session id
            prefixes = Prefixes(clicks, None, fields[:1], fields[1:2], fields[2:3], len(indices) - len(clicks))
            return self.adapt_times(prefixes), fields[3:]
        sessions = read_sessions(source, times=times, defaults=self.provenance.reading_options)
        sessions = sessions if sessions.test is None else sessions.test
        session_ids = np.arange(len(sessions)) if sessions.session_ids is None else sessions.session_ids
        ends = sessions.offsets[1:] - 1 if sessions.labelled else sessions.offsets[1:]
        return self.build_prefixes(sessions, sessions.offsets[:-1], ends), session_ids

    def build_prefixes(self, sessions: Sessions, starts: Indices, ends: Indices) -> Prefixes:
        return self.adapt_times(
            Prefixes.from_sessions(sessions, self.item_id_map.get_indices(sessions.item_ids), starts, ends)
        )

    def adapt_times(self, prefixes: Prefixes) -> Prefixes:
        """Drop the times if the model does not use them; if it does and there are none, use the median time gap."""
        gap = self.catalogue.typical_gap
        if gap is None or not self.settings.uses_times:
            return prefixes if prefixes.times is None else replace(prefixes, times=None)
        return (
            replace(prefixes, times=np.arange(len(prefixes.clicks), dtype=np.float64) * gap)
            if prefixes.times is None
            else prefixes
        )
