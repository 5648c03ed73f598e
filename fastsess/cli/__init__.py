"""The `fastsess` command. Its modules import torch and DuckDB inside commands, so that --help is quick."""

import io
import sys
from typing import Annotated

import typer

import fastsess
from fastsess.cli import compare, demo, evaluate, info, inspect, recommend, serve, similar, study, train, tune
from fastsess.cli.flags import FlagCommand, FlagGroup
from fastsess.cli.output import log_message
from fastsess.cli.startup import limit_openmp_spinning
from fastsess.errors import FastsessError

app = typer.Typer(cls=FlagGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    info.info,
    inspect.inspect,
    train.train,
    evaluate.evaluate,
    recommend.recommend,
    similar.similar,
    serve.serve,
    compare.compare,
    study.study,
    tune.tune,
):
    app.command(cls=FlagCommand)(command)


def print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fastsess {fastsess.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Predict a visitor's next click."""


def main() -> None:
    limit_openmp_spinning()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an id may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (FastsessError, OSError) as error:
        log_message(f"error: {error}")
        sys.exit(2)
