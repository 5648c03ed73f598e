"""Session-based nearest neighbors: V-SKNN (Ludewig and Jannach, 2018) and STAN (Garg et al., SIGIR 2019).

This file holds the stored sessions and the two variants' weights. `inference.session_index` searches with them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastsess.data.ids import Indices
from fastsess.data.packing import lengths_to_offsets
from fastsess.nn.backbone import Backbone
from fastsess.registry import ModelSpec
from fastsess.settings import RECIPES, Settings, setting

_STAN: dict[str, Any] = {"requires": "variant=stan", "mutable": True}
_VSKNN: dict[str, Any] = {"requires": "variant=vsknn", "mutable": True}


class NeighborWeights(NamedTuple):
    """The factors of a score. An item's age is the number of the prefix's clicks after its last one.

    similarity(N) = sessions[N] · Σ clicks[n, age of i] / norm, over the items i that N shares with a prefix of n clicks
    score(j) = items[j] · Σ similarity(N) · matches[the lowest shared age] · distances[from j to N's last shared click]
    """

    clicks: NDArray[np.float64]  # [max_clicks + 1, max_clicks]
    is_cosine: bool  # the norm is that of the prefix's click weights, and otherwise its number of items
    sessions: NDArray[np.float64]  # [sessions]
    matches: NDArray[np.float64]  # [max_clicks]
    distances: NDArray[np.float64]  # [the longest session's clicks]
    items: NDArray[np.float64]  # [items]


class SessionKNNSettings(Settings):
    """The `paper` values are session-rec's for Diginetica; `recent_sessions` and `nearest_sessions` are its STAN's."""

    variant: str = setting("stan", "The similarity and the scores", choices=("stan", "vsknn"), mutable=True)
    recent_sessions: int = setting(
        5000,
        "m: the most recent sessions that share an item with the prefix",
        fast=2500,
        minimum=1,
        maximum=1_000_000,
        mutable=True,
        search=(500, 1000, 2500, 5000, 10_000),
    )
    nearest_sessions: int = setting(
        500,
        "k: the most similar of those",
        fast=200,
        minimum=1,
        maximum=1_000_000,
        mutable=True,
        search=(50, 100, 200, 500, 1000, 1500),
    )
    click_decay: float = setting(
        1.25,
        "λ1: the clicks over which a prefix item's weight falls by a factor e",
        fast=5.0,
        minimum=1e-5,
        search=4,
        **_STAN,
    )
    session_decay: float = setting(
        0.5, "λ2: the same for a neighbor's age, as a fraction of all sessions", minimum=0.02, search=8, **_STAN
    )
    distance_decay: float = setting(
        5.0, "λ3: the same for an item's distance from the shared one", fast=2.5, minimum=1e-5, search=4, **_STAN
    )
    click_weighting: str = setting(
        "quadratic",
        "w, the weight of a prefix item by its position",
        fast="same",
        choices=("same", "quadratic", "log"),
        search=("same", "quadratic", "log"),
        **_VSKNN,
    )
    match_weighting: str = setting(
        "linear",
        "f, the weight of a neighbor by its latest shared item",
        choices=("linear", "quadratic"),
        search=("linear", "quadratic"),
        **_VSKNN,
    )
    idf_weight: float = setting(
        10.0, "λ, the weight of an item's inverse frequency", maximum=1000, search=(0.0, 0.1, 1.0, 10.0), **_VSKNN
    )

    @property
    def uses_times(self) -> bool:
        return False

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        return {"item_count": item_count}

    def compute_weights(self, lengths: Indices, distinct_counts: Indices, item_clicks: Indices) -> NeighborWeights:
        """`lengths` and `distinct_counts` [sessions] count the clicks and the items of each session, oldest first."""
        ages, distances, session_count = np.arange(self.max_clicks), np.arange(lengths.max()), len(lengths)
        prefix_lengths, click_ages = np.indices((self.max_clicks + 1, self.max_clicks))
        if self.variant == "stan":
            session_ages = np.arange(session_count)[::-1] / session_count
            return NeighborWeights(
                clicks=np.exp(-click_ages / self.click_decay),
                is_cosine=True,
                sessions=np.exp(-session_ages / self.session_decay) / np.sqrt(distinct_counts),
                matches=np.ones(len(ages)),
                distances=np.exp(-distances / self.distance_decay),
                items=np.ones(len(item_clicks)),
            )
        click_weights = {
            "same": np.ones(click_ages.shape),
            "quadratic": (1 - click_ages / prefix_lengths.clip(1)) ** 2,
            "log": 1 / np.log10(click_ages + 1.7),
        }
        return NeighborWeights(
            clicks=click_weights[self.click_weighting],
            is_cosine=False,
            sessions=np.ones(session_count),
            matches=((9 - ages) / 10).clip(0) if self.match_weighting == "linear" else 1 / (1 + ages) ** 2,
            distances=np.ones(len(distances)),
            items=1 + self.idf_weight * np.log(session_count / item_clicks.clip(1)).clip(0),
        )


class SessionKNN(Backbone):
    """The training sessions, oldest first, as buffers, so that they are saved like weights. Nothing is trained.

    Args:
        width: Unused.
        item_count: The number of items.

    Example:
        >>> store = SessionKNN(1, item_count=5)
        >>> store.append_sessions(torch.tensor([4, 0, 2, 1, 0]).numpy(), torch.tensor([3, 2]).numpy())
        >>> store.offsets
        tensor([0, 3, 5])
    """

    clicks: Tensor  # [clicks] item indices
    offsets: Tensor  # [sessions + 1]

    def __init__(self, width: int, item_count: int) -> None:
        super().__init__()
        self.item_count = item_count
        self.register_buffer("clicks", torch.zeros(0, dtype=torch.int32))
        self.register_buffer("offsets", torch.zeros(1, dtype=torch.int64))

    def append_sessions(self, clicks: Indices, lengths: Indices) -> None:
        offsets = torch.from_numpy(lengths_to_offsets(lengths[lengths > 0])[1:] + len(self.clicks))
        self.offsets = torch.cat([self.offsets, offsets.to(self.offsets)])
        self.clicks = torch.cat([self.clicks, torch.from_numpy(clicks).to(self.clicks)])

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        """Take the stored sizes. The search does not check bounds, so the indices are checked here."""
        clicks, offsets = state_dict[f"{prefix}clicks"], state_dict[f"{prefix}offsets"]
        are_items_valid = 0 <= clicks.min() <= clicks.max() < self.item_count
        if not (are_items_valid and offsets[0] == 0 and offsets[-1] == len(clicks) and (offsets.diff() > 0).all()):
            raise ValueError("the stored sessions have an item index or an offset that is out of range")
        self.clicks, self.offsets = self.clicks.new_empty(clicks.shape), self.offsets.new_empty(offsets.shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


# The network around the stored sessions is never evaluated, so it is as small as it can be.
_NO_NETWORK = {"width": 1, "neighbours": 0, "scale": 0.0, "repeat_score": False, "calibrate": False}

SPEC = ModelSpec("session kNN", SessionKNN, SessionKNNSettings, dict.fromkeys(RECIPES, _NO_NETWORK), is_trainable=False)
