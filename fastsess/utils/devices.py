"""Selects and validates the device that a model runs on."""

import os

import torch

from fastsess.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default this process's GPU if there is one, else the CPU."""
    if name is None:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}: give cpu, cuda or cuda:N") from None
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise InputError(f"cannot use device {device}: there are the CPU and {torch.cuda.device_count()} CUDA devices")
    return device
