"""The reading options of every command that takes data."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastsess import data
from fastsess.data.readers.options import ATTRIBUTE_FLAGS, AttributeOptions, LogOptions
from fastsess.errors import InputError

if TYPE_CHECKING:
    from fastsess.data import Attributes, Sessions

Command = Callable[..., None]


@dataclass(frozen=True)
class Reader:
    """Reads data with the options of the command line."""

    log_options: dict[str, Any] = field(default_factory=dict)
    attribute_options: dict[str, Any] = field(default_factory=dict)

    def read_sessions(self, source: str | Path) -> Sessions:
        return data.read_sessions(source, **self.log_options)

    def read_attributes(self, source: str | Path | None, log: str | Path) -> Attributes | None:
        """None without a `source`. If that is the log itself, it is read with the log's options."""
        if source is None:
            if self.attribute_options:
                raise InputError(f"{AttributeOptions.get_flag(next(iter(self.attribute_options)))} needs --items")
            return None
        is_log = Path(source).resolve() == Path(log).resolve()
        inherited = {name: value for name, value in self.log_options.items() if is_log or name == "skip_bad_rows"}
        return data.read_attributes(source, **(inherited | self.attribute_options))

    def split(self, sessions: Sessions, test: str | None, min_item_count: int = 1) -> tuple[Sessions, Sessions | None]:
        """(train, test) for a value of --test. Without one, only a split directory with test.txt has a test set."""
        if test is not None and data.is_split_spec(test):
            return sessions.split(test, min_item_count=min_item_count)
        test_sessions = sessions if test is None else self.read_sessions(test)
        test_set = test_sessions.test if test is None or test_sessions.test is not None else test_sessions
        if test_set is not None and not test_set.n_examples:
            raise InputError("no test session has two clicks, so there is nothing to predict")
        return sessions.prepared(min_item_count=min_item_count), test_set


def add_reading_options(*, attributes: bool = False) -> Callable[[Command], Command]:
    """Replaces a command's keyword-only parameter `reader: Reader` with the options, and passes it a Reader."""
    options = {("log", option.name): _build_parameter("log", LogOptions, option) for option in fields(LogOptions)}
    if attributes:
        by_name = {option.name: option for option in fields(AttributeOptions)}
        options |= {
            ("items", name): _build_parameter("items", AttributeOptions, by_name[name]) for name in ATTRIBUTE_FLAGS
        }

    def attach(command: Command) -> Command:
        @functools.wraps(command)
        def run(*arguments: Any, **keywords: Any) -> None:
            specified: dict[str, dict[str, Any]] = {"log": {}, "items": {}}
            for (group, name), parameter in options.items():
                if (value := keywords.pop(parameter.name, parameter.default)) != parameter.default:
                    specified[group][name] = value
            command(*arguments, reader=Reader(specified["log"], specified["items"]), **keywords)

        retained = [
            parameter
            for parameter in inspect.signature(command, eval_str=True).parameters.values()
            if parameter.name != "reader"
        ]
        parameters = [*retained, *options.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return attach


def _build_parameter(group: str, kind: type[LogOptions], option: Any) -> inspect.Parameter:
    is_flag = option.default is False
    declaration = typer.Option(
        kind.get_flag(option.name),
        help=option.metadata["help"],
        metavar=None if is_flag else option.metadata["metavar"],
        rich_help_panel="Reading a log" if group == "log" else "Reading --items",
    )
    annotation = Annotated[bool if is_flag else str | None, declaration]  # type: ignore[valid-type]
    return inspect.Parameter(
        f"{group}_{option.name}", inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
    )
