"""Digests of code, so that a stored result is reused only for the model that produced it."""

import dis
import functools
import hashlib
import sys
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fastsess
from fastsess.inference.factory import build_network
from fastsess.registry import BackboneFactory
from fastsess.settings import Settings

_VERSIONED_PACKAGES = {"torch": torch.__version__, "numpy": np.__version__}  # too large to read
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes, types.EllipsisType)
# Entries that Python adds to a class or module, which do not affect behavior and may differ between processes.
_IGNORED_NAMES = {
    *("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl", "__annotations_cache__"),
    *("__annotate__", "__annotate_func__", "__annotations__", "__dataclass_fields__", "__warningregistry__"),
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"),
}


@functools.cache
def compute_package_digest(name: str) -> str:
    """A digest of the Python sources and extension modules of an imported top-level package or module."""
    module = sys.modules[name]
    roots = [Path(root) for root in getattr(module, "__path__", [])]
    paths = [path for root in roots for path in sorted(root.rglob("*"))] if roots else [Path(str(module.__file__))]
    digest = hashlib.sha256()
    for path in paths:
        if path.suffix in (".py", ".so", ".pyd"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def get_model_label(model: str | BackboneFactory) -> str:
    while isinstance(model, functools.partial):
        model = model.func
    return model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)


def compute_model_digest(model: str | BackboneFactory, settings: Settings) -> str:
    """A built-in model's name, or a digest of the backbone that a factory builds: its state and the code it reaches.

    If part of that cannot be read, such as a lock or an open file, the result is random, so that nothing is reused.
    """
    if isinstance(model, str):
        return model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        backbone = build_network(model, settings, item_count=2, attributes=None).encoder.backbone
    try:
        return hashlib.sha256(repr(_Describer().describe(backbone)).encode()).hexdigest()
    except Exception:  # any object's __reduce_ex__ may raise anything
        return uuid.uuid4().hex


def _get_library_version(module_name: str | None) -> str | None:
    """What identifies the code of an installed module, or None for the user's code, which is described by content."""
    package = (module_name or "__main__").partition(".")[0]
    if package == "__main__":  # a notebook's code, although the module's file is that of an installed launcher
        return None
    if package in _VERSIONED_PACKAGES or package in sys.stdlib_module_names:
        return _VERSIONED_PACKAGES.get(package, "standard library")
    location = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
    return compute_package_digest(package) if is_installed or package == fastsess.__name__ else None


def _iter_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_instructions(constant)


class _Describer:
    """Turns an object graph into nested plain values whose `repr` is the same in every process."""

    def __init__(self) -> None:
        self.visited: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused

    def describe(self, value: Any) -> Any:
        if type(value) in _PRIMITIVE_TYPES:
            return value
        if type(value) is tuple:
            return tuple(map(self.describe, value))
        if type(value) in (set, frozenset):
            return "set", sorted(repr(_Describer().describe(member)) for member in value)
        if id(value) in self.visited:
            return "reference", self.visited[id(value)][0]
        self.visited[id(value)] = len(self.visited), value
        return self.describe(self._get_contents(value)) if type(value) is not list else [*map(self.describe, value)]

    def _get_contents(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, dict | types.MappingProxyType):
            return type(value), *value.items()
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), value.requires_grad, hashlib.sha256(data.data).digest()
        if isinstance(value, types.ModuleType):
            return value.__name__, _get_library_version(value.__name__) or _get_namespace(value)
        if isinstance(value, type):
            version = _get_library_version(value.__module__) if _is_defined_by_its_module(value) else None
            return value.__module__, value.__qualname__, version or (value.__bases__, _get_namespace(value))
        if isinstance(value, types.FunctionType):
            return _get_function_contents(value)
        if isinstance(value, types.CodeType):
            names = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_consts, value.co_exceptiontable, names
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, staticmethod | classmethod) or hasattr(value, "cache_info"):
            return type(value), value.__wrapped__
        reduced = value.__reduce_ex__(4)  # as pickle does: a global's name, or a constructor, arguments and state
        if isinstance(reduced, str):
            return type(value), reduced, getattr(value, "__module__", None)
        return type(value), *(tuple(part) if isinstance(part, Iterator) else part for part in reduced)


def _is_defined_by_its_module(cls: type) -> bool:
    """A class made by `exec` or by a library's function may name a library as its module and hold the user's code."""
    is_builtin = bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)
    return is_builtin or getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls


def _get_namespace(value: type | types.ModuleType) -> dict[str, Any]:
    return {name: member for name, member in vars(value).items() if name not in _IGNORED_NAMES}


def _get_function_contents(function: types.FunctionType) -> tuple[Any, ...]:
    """A library's function counts with its closure, since a decorator keeps the user's function there."""
    closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    if version := _get_library_version(function.__globals__.get("__name__")):
        return function.__module__, function.__qualname__, version, closure
    dependencies = {}
    for instruction in _iter_instructions(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in function.__globals__:
            dependencies[instruction.argval] = function.__globals__[instruction.argval]
        elif instruction.opname == "IMPORT_NAME":
            dependencies[f"import {instruction.argval}"] = sys.modules[instruction.argval]
    return function.__code__, function.__defaults__, function.__kwdefaults__, closure, dependencies
