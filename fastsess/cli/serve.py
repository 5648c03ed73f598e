"""`fastsess serve`: a saved model over HTTP."""

import importlib.util
import os
from typing import Annotated, Any

import typer

from fastsess.cli.options import FilterAttributes, ModelDirectory
from fastsess.cli.output import configure_logging
from fastsess.errors import InputError
from fastsess.serving.config import API_KEY_VARIABLE, Limits, ServerConfig


def _limit_option(description: str) -> Any:
    return typer.Option(metavar="N", min=1, help=description, rich_help_panel="Limits")


def serve(
    model_directory: ModelDirectory,
    host: Annotated[
        str, typer.Option(metavar="IP", help=f"Except on loopback, needs {API_KEY_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 selects a free port.")] = 8000,
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="Processes, which share the weights.")] = 1,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Allow any --host without an API key.")] = False,
    filter_attributes: FilterAttributes = None,
    max_body_bytes: Annotated[int, _limit_option("Size of a request body.")] = Limits.max_body_bytes,
    max_sessions: Annotated[int, _limit_option("Sessions per request.")] = Limits.max_sessions,
    max_clicks: Annotated[int, _limit_option("Clicks per session.")] = Limits.max_clicks,
    max_k: Annotated[int, _limit_option("Results per session.")] = Limits.max_k,
    max_queue_length: Annotated[int, _limit_option("Waiting sessions per worker.")] = Limits.max_queue_length,
) -> None:
    """Serve a model over HTTP, and reload it whenever it is saved again."""
    limits = Limits(max_body_bytes, max_sessions, max_clicks, max_k, max_queue_length)
    config = ServerConfig(host, port, workers, os.environ.get(API_KEY_VARIABLE), no_auth, limits)
    if missing := [name for name in ("starlette", "uvicorn", "msgspec") if importlib.util.find_spec(name) is None]:
        raise InputError(f"fastsess serve needs {', '.join(missing)}: install the extra fastsess[serve]")
    from fastsess.serving.supervisor import Supervisor

    configure_logging()
    Supervisor(model_directory, config, filter_attributes).run()
