"""Data-parallel training across the processes that `torchrun` starts."""

import atexit
import os
import warnings

import torch
from torch import distributed, nn


def init_process_group(device: torch.device) -> tuple[int, int]:
    """Return (rank, world size). Under `torchrun`, initialize the process group unless the caller has."""
    if not distributed.is_available():
        return 0, 1
    if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def wrap_data_parallel(network: nn.Module) -> nn.Module:
    """Every process computes the same buffers, so none is broadcast."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.13 renames the option
        return nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
