"""The CUDA C++ kernel of propagate, launched on torch's current stream."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_ELEMENT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of `Element` in csrc/cuda/propagate.h


@functools.cache
def _load_extension() -> ModuleType:
    return importlib.import_module("fastsess._cuda")


@functools.cache
def _get_device_unsupported_reason(device: int) -> str | None:
    with torch.cuda.device(device):
        return _load_extension().get_unsupported_reason(device) or None


def get_sparse_gather_unsupported_reason(x: Tensor, *_rest: Any) -> str | None:
    """The build is incompatible if nvcc is newer than the driver or the GPU is older than sm_80."""
    return _get_device_unsupported_reason(x.get_device())


def sparse_gather(
    x: Tensor,
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    rows: Tensor | None,
    alpha: float,
    addend: Tensor | None,
    beta: float,
    out: Tensor,
) -> None:
    if not out.numel():
        return
    extension, n_rows, n_entries = _load_extension(), len(offsets) - 1, len(columns)
    # torch's allocator reuses this workspace only for work that is queued later on the same stream.
    chunk_sums = values.new_empty(n_entries // extension.CHUNK, out.shape[1])
    selected_mask = offsets.new_zeros(n_rows, dtype=torch.uint8) if rows is not None and len(chunk_sums) else None
    tensors = (x, offsets, columns, values, rows, addend, out, chunk_sums, selected_mask)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    device_and_stream = x.get_device(), torch.cuda.current_stream(x.device).cuda_stream
    extension.sparse_gather(
        *addresses, n_rows, n_entries, *out.shape, alpha, beta, _ELEMENT_DTYPES.index(x.dtype), *device_and_stream
    )
