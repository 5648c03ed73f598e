"""Session-based recommendation on compiled kernels."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout imports the source directory; the compiled modules are in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from fastsess import models as models
    from fastsess import ops as ops
    from fastsess.data import Attributes as Attributes
    from fastsess.data import Sessions as Sessions
    from fastsess.data import read_attributes as read_attributes
    from fastsess.data import read_sessions as read_sessions
    from fastsess.errors import InputError as InputError
    from fastsess.experiments.comparing import compare as compare
    from fastsess.experiments.studying import study as study
    from fastsess.experiments.tuning import tune as tune
    from fastsess.ops.runtime.backends import backend as backend
    from fastsess.recommender import Recommender as Recommender
    from fastsess.recommender import load as load

# Names load on first use, so that the command line starts without importing torch.
_SUBPACKAGES = ("models", "ops")
_LAZY_EXPORTS = {
    "Attributes": "data",
    "Sessions": "data",
    "read_attributes": "data",
    "read_sessions": "data",
    "InputError": "errors",
    "backend": "ops.runtime.backends",
    "Recommender": "recommender",
    "load": "recommender",
    "compare": "experiments.comparing",
    "study": "experiments.studying",
    "tune": "experiments.tuning",
}
__all__ = [*_SUBPACKAGES, *_LAZY_EXPORTS]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"fastsess.{name}")
    if name in _LAZY_EXPORTS:
        return getattr(importlib.import_module(f"fastsess.{_LAZY_EXPORTS[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("fastsess")
    raise AttributeError(f"module 'fastsess' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
