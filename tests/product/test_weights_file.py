"""The weights file is what the safetensors library writes."""

import safetensors.torch
import torch

from fastsess.serialization.weights_file import serialize_tensors


def test_serialize_tensors_matches_safetensors():
    matrix = torch.arange(15.0).view(3, 5)
    tensors = {str(dtype): matrix.to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int32, torch.int64)}
    tensors |= {"matrix": matrix, "tied": matrix, "transposed": matrix.T, "rows": matrix[1:], "scalar": matrix[1, 2]}
    tensors |= {"strided element": matrix[1:2, 3], "empty": matrix[:0], 'größe "1"': torch.nn.Parameter(matrix)}
    copies = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    assert b"".join(serialize_tensors(tensors)) == safetensors.torch.save(copies)
    assert b"".join(serialize_tensors({})) == safetensors.torch.save({})


def test_serialize_tensors_shares_memory_with_contiguous_tensors():
    tensor = torch.zeros(4, dtype=torch.uint8)
    buffers = serialize_tensors({"tensor": tensor})
    tensor.fill_(7)
    assert bytes(buffers[-1]) == bytes([7] * 4)
