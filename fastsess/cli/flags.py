"""Boolean options are flags: help shows no value for them, and a value after one is an error."""

from itertools import pairwise, takewhile
from typing import Any

from typer.core import TyperCommand, TyperGroup

from fastsess.errors import InputError

_BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off"}  # not 0 and 1, which are common item ids


class FlagCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _clear_flag_metavars(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {name for option in self.get_params(ctx) if getattr(option, "is_flag", False) for name in option.opts}
        for flag, value in pairwise(takewhile(lambda argument: argument != "--", args)):
            if flag in flags and value.lower() in _BOOLEAN_WORDS:
                raise InputError(
                    f"{flag} takes no value: give it alone to turn it on, or leave it out. "
                    f"If {value!r} is an argument, put it before the flag"
                )
        return super().parse_args(ctx, args)


class FlagGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _clear_flag_metavars(super().get_params(ctx))


def _clear_flag_metavars(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
