"""Differentiable ops, each with a C++ kernel, a Triton kernel and a PyTorch fallback.

Besides the errors that its docstring lists, every op raises

- `TypeError` for an argument that is not a tensor or has the wrong dtype; floating-point inputs must match;
- `ValueError` for shapes or devices that disagree, and for a constant that requires a gradient;
- `NotImplementedError` for a second or forward-mode derivative;
- `BackendError` if a forced backend does not support the call.

On a GPU, an error about a tensor's values is a device-side assert, since raising it would synchronize with the device.
The examples assume `import torch` and `from fastsess import ops`.
"""

from fastsess.ops.click_lstm import click_lstm
from fastsess.ops.contrast import alignment, info_nce, uniformity
from fastsess.ops.cross_entropy import linear_cross_entropy, target_attention_cross_entropy
from fastsess.ops.diffusion_attention import diffusion_attention
from fastsess.ops.graph import SparseGraph, attribute_graph
from fastsess.ops.gru_gates import gru_gates
from fastsess.ops.normalize import normalize
from fastsess.ops.patch_transformer import patch_transformer
from fastsess.ops.propagate import propagate
from fastsess.ops.runtime.forking import register_fork_handlers
from fastsess.ops.scores import Pairs, TargetAttention
from fastsess.ops.session_attention import session_attention
from fastsess.ops.topk import nearest_neighbours, rank, topk

__all__ = [
    "Pairs",
    "SparseGraph",
    "TargetAttention",
    "alignment",
    "attribute_graph",
    "click_lstm",
    "diffusion_attention",
    "gru_gates",
    "info_nce",
    "linear_cross_entropy",
    "nearest_neighbours",
    "normalize",
    "patch_transformer",
    "propagate",
    "rank",
    "session_attention",
    "target_attention_cross_entropy",
    "topk",
    "uniformity",
]

register_fork_handlers()
