"""The compiled C++ kernels: one extension module per instruction set, chosen when first needed."""

import ctypes
import functools
import importlib
import importlib.util
from types import ModuleType

import torch

NOT_BUILT = "the C++ kernels are not built; install a C++17 compiler and reinstall fastsess"


@functools.cache
def get_instruction_sets() -> tuple[str, ...]:
    """The builds that this processor can run, best first. Empty when fastsess was installed with no compiler."""
    if importlib.util.find_spec("fastsess._cpu_baseline") is None:
        return ()
    return tuple(importlib.import_module("fastsess._cpu_baseline").get_instruction_sets())


@functools.cache
def load_module(instruction_set: str) -> ModuleType:
    module = importlib.import_module(f"fastsess._cpu_{instruction_set}")
    # The kernels borrow torch's thread pool through its stable C interface, so they link neither torch nor OpenMP.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    module.set_thread_pool(ctypes.cast(parallel_for, ctypes.c_void_p).value, torch.get_num_threads)
    return module
