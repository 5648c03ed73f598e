"""EGDLTP-CCL: factor embeddings, a patch-enhanced gated network, and contrast with a diffused catalogue."""

from fastsess.models.egdltp.model import EGDLTP
from fastsess.models.egdltp.settings import EGDLTPSettings
from fastsess.registry import ModelSpec

_PAPER = {
    "max_clicks": 32,
    "dropout": 0.3,
    "initial_weights": "normal",
    "scale": 12.0,
    "residual": True,
    "epochs": 4,
    "learning_rate": 5e-3,
    "decay_every": 2,
    "diffusion_keys": 1024,
}
SPEC = ModelSpec("EGDLTP-CCL", EGDLTP, EGDLTPSettings, {"paper": _PAPER})
