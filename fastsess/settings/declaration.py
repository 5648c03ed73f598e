"""One declaration per setting drives its recipes, parsing, validation, documentation and hyperparameter search."""

import contextlib
import dataclasses
import math
from numbers import Integral, Real
from typing import Any, ClassVar, dataclass_transform

from fastsess.errors import InputError

RECIPES = ("fast", "paper")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The arguments of `setting`.

    Attributes:
        paper: The value under the `paper` recipe. Its type is the setting's type.
        help: The description in docs/settings.md.
        fast: The value under the `fast` recipe, or None if it equals `paper`.
        minimum: The smallest valid number.
        maximum: The largest valid number.
        choices: The valid strings.
        divides: The name of a setting that must be a multiple of this one.
        requires: "name" or "name=value": without it this setting has no effect, and changing it is an error.
        mutable: Whether it may change after `fit`, because it does not affect the architecture.
        search: For `tune`: a tuple of candidates, or a factor by which to vary a nonzero value in both directions.
    """

    paper: Any
    help: str
    fast: Any = None
    minimum: float = 0
    maximum: float = math.inf
    choices: tuple[str, ...] = ()
    divides: str | None = None
    requires: str | None = None
    mutable: bool = False
    search: float | tuple[float | str, ...] | None = None

    def get_default(self, recipe: str) -> Any:
        return self.fast if recipe == "fast" and self.fast is not None else self.paper

    def parse(self, name: str, value: Any) -> Any:
        """Convert `value`, which may be text from the command line, or raise `InputError`."""
        value_type = type(self.paper)
        if value_type is bool:
            if str(value).lower() not in _BOOLEANS:
                raise InputError(f"{name} must be true or false, not {value!r}")
            return _BOOLEANS[str(value).lower()]
        if value_type is str:
            if value not in self.choices:
                raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}")
            return value
        number = math.nan
        if isinstance(value, str | (Integral if value_type is int else Real)) and not isinstance(value, bool):
            with contextlib.suppress(ValueError):
                number = value_type(value)
        if not self.minimum <= number <= self.maximum or number == math.inf:
            raise InputError(f"{name} must be {self.describe_range()}, not {value!r}")
        return number

    def describe_range(self) -> str:
        if isinstance(self.paper, bool | str):
            return " or ".join(self.choices or ("true", "false"))
        upper_bound = "" if self.maximum == math.inf else f" to {self.maximum}"
        return f"{'an integer' if isinstance(self.paper, int) else 'a number'} from {self.minimum}{upper_bound}"


def setting(paper: Any, help: str, **options: Any) -> Any:
    """Declare a field of a `Settings` subclass.

    Args:
        paper: The value under the `paper` recipe. Its type (bool, int, float or str) is the setting's type.
        help: The description in docs/settings.md.
        **options: The other fields of `Declaration`.

    Returns:
        A dataclass field.

    Raises:
        TypeError: An option is not a field of `Declaration`.

    Example:
        >>> from fastsess.settings import Settings
        >>> class AttentionSettings(Settings):
        ...     heads: int = setting(1, "Attention heads", fast=2, minimum=1, divides="width")
        >>> AttentionSettings.from_recipe("fast").heads
        2
    """
    return dataclasses.field(default=paper, metadata={"declaration": Declaration(paper, help, **options)})


@dataclass_transform(frozen_default=True)
class Section:
    """A group of settings. Each subclass is a frozen dataclass."""

    declarations: ClassVar[dict[str, Declaration]]  # by name, inherited ones included

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        cls.declarations = {field.name: field.metadata["declaration"] for field in fields}
