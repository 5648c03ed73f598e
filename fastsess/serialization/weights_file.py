"""The bytes of a safetensors file, without a copy of the tensors.

`safetensors.torch.save` holds two copies in memory. `save_file` writes through a temporary file of its own, which has
mode 0600, is not synced, and remains if the process is killed.
"""

import json
import struct
from collections.abc import Buffer, Mapping

import safetensors.torch
import torch
from torch import Tensor

_HEADER_SIZE = struct.Struct("<Q")
_HEADER_ALIGNMENT = 8


def serialize_tensors(tensors: Mapping[str, Tensor]) -> list[Buffer]:
    """Return buffers that concatenate to `safetensors.torch.save(tensors)`. Tensors may be tied or non-contiguous."""
    # The library's header for empty tensors gives the dtype names and the order that keeps each tensor aligned.
    template = safetensors.torch.save({name: torch.empty(0, dtype=tensor.dtype) for name, tensor in tensors.items()})
    entries, offset = json.loads(template[_HEADER_SIZE.size :]), 0
    buffers: list[Buffer] = []
    for name, entry in entries.items():
        tensor = tensors[name].detach().cpu()
        entry.update(shape=tensor.shape, data_offsets=(offset, offset + tensor.nbytes))
        # A tensor with at most one element counts as contiguous with any stride, which `view` would reject.
        buffers.append(tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
        offset += tensor.nbytes
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _HEADER_ALIGNMENT)
    return [_HEADER_SIZE.pack(len(header)), header, *buffers]
