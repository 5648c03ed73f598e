"""Results of kernel checks on disk: one small file for each, so that concurrent processes need no lock."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
import uuid
from pathlib import Path
from types import ModuleType

import torch


def get_cache_directory() -> Path:
    if directory := os.environ.get("FASTSESS_CACHE_DIR"):
        return Path(directory, "kernel-checks")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastsess", "kernel-checks")


@functools.cache
def compute_source_digest(module: ModuleType) -> str:
    """A digest of the ops, of the directory that holds the kernels' `module`, and of the CUDA extension."""
    runtime_directory = Path(__file__).parent
    directories = {runtime_directory, runtime_directory.parent, Path(module.__file__ or __file__).parent}
    paths = sorted(path for directory in directories for path in directory.glob("*.py"))
    if (extension := importlib.util.find_spec("fastsess._cuda")) and extension.origin:
        paths.append(Path(extension.origin))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def describe_environment(module: ModuleType, device: torch.device) -> tuple[object, ...]:
    """What a result depends on besides the kernel's configuration."""
    hardware = (
        (torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)) if device.type == "cuda" else ()
    )
    triton_version = getattr(sys.modules.get("triton"), "__version__", None)
    return device.type, *hardware, torch.__version__, torch.version.cuda, triton_version, compute_source_digest(module)


def _get_path(key: object) -> Path:
    return get_cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def read_result(key: object) -> str | None:
    """The stored mismatch, "" for a check that passed, or None if there is no readable entry."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # Path.home() raises RuntimeError without a home
        result = json.loads(_get_path(key).read_bytes())
        return result if isinstance(result, str) else None
    return None


def write_result(key: object, mismatch: str) -> None:
    """Store a result if the cache is writable. Otherwise the next process repeats the check."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _get_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        temporary_path.write_text(json.dumps(mismatch))
        temporary_path.replace(path)
