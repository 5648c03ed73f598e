"""EGDLTP-CCL's settings, and the modules that they select."""

from functools import partial
from typing import Any

from fastsess.errors import InputError
from fastsess.models.egdltp.curriculum import CurriculumContrast
from fastsess.models.egdltp.diffusion import Diffusion
from fastsess.models.egdltp.time_code import TimeCode
from fastsess.settings import Settings, setting

_time_setting = partial(setting, minimum=1, requires="gated_network")
_contrast_setting = partial(setting, requires="contrast_weight")


class EGDLTPSettings(Settings):
    residual: bool = setting(False, "A residual connection around the LSTM", fast=True)
    factors: int = setting(5, "The number of factors of an embedding", minimum=1, divides="width")
    factor_projection: bool = setting(True, "Whether to apply eq. 9", fast=False)
    gated_network: bool = setting(True, "Whether to run the graph step, the time encoding and the LSTM")
    times: bool = _time_setting(True, "Whether to read click times")
    patch: int = _time_setting(4, "Time gaps in a patch, at most `max_clicks`")
    patch_stride: int = _time_setting(2, "The distance between patches", maximum=1024)
    patch_width: int = _time_setting(16, "The dimension of the patch transformer", maximum=1024)
    patch_heads: int = _time_setting(2, "Its attention heads", divides="patch_width")
    contrast_weight: float = setting(0.01, "λ of eq. 26; 0 also removes the diffusion", fast=0.0, search=10)
    contrast_negatives: int = _contrast_setting(
        16, "ϖ, the negatives per session", minimum=1, maximum=1024, mutable=True
    )
    curriculum_pace: float = _contrast_setting(1.0, "ι of eq. 20; 0 makes all negatives eligible at once", mutable=True)
    item_graph: str = _contrast_setting("euclidean", "How neighbours are found", choices=("euclidean", "cooccurrence"))
    item_graph_k: int = _contrast_setting(10, "Neighbours of an item", minimum=1, maximum=256)
    diffusion_layers: int = _contrast_setting(2, "The depth of the diffusion", maximum=64)
    diffusion_heads: int = _contrast_setting(1, "Its attention heads, each of full width", minimum=1, maximum=64)
    diffusion_step: float = _contrast_setting(0.5, "δ of eq. 8", maximum=1)
    diffusion_keys: int = _contrast_setting(0, "Items sampled per step for eq. 7's sums; 0 uses all items", fast=1024)

    @property
    def uses_times(self) -> bool:
        return self.times

    def check_consistency(self) -> None:
        super().check_consistency()
        if self.patch > self.max_clicks:
            raise InputError(f"patch={self.patch} must not exceed max_clicks={self.max_clicks}")

    def get_backbone_arguments(self, item_count: int) -> dict[str, Any]:
        patch_sizes = self.patch, self.patch_stride, self.patch_width, self.patch_heads
        layers = self.diffusion_layers, self.diffusion_heads, self.diffusion_step
        graph = self.item_graph, self.item_graph_k, self.diffusion_keys
        return {
            "time_code": TimeCode(self.max_clicks, *patch_sizes) if self.gated_network else None,
            "diffusion": Diffusion(item_count, self.width, *layers, *graph) if self.contrast_weight else None,
            "contrast": CurriculumContrast(self.contrast_negatives, self.curriculum_pace),
            **{name: getattr(self, name) for name in ("contrast_weight", "factors", "factor_projection", "residual")},
        }
