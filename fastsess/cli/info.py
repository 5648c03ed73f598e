"""`fastsess info`: backends and the instruction set in use, and why."""

from typing import Annotated

import typer

import fastsess
from fastsess.cli.options import (
    AsJson,
)
from fastsess.cli.output import log_message, print_json, print_table

Check = Annotated[bool, typer.Option("--check", help="Compare every kernel with PyTorch; exit 1 if any differs.")]


def info(check: Check = False, as_json: AsJson = False) -> None:
    """Show the device, backends and instruction set in use."""
    import torch

    from fastsess.ops.runtime import backends, native, self_test
    from fastsess.utils.devices import choose_device

    device, request = choose_device(None), backends.get_requested_backend()
    backend, _, level = backends.resolve_backend(
        request + backends.FALLBACK_SUFFIX, device.type, torch.float32
    ).partition(":")
    reasons = {
        name: backends.get_unsupported_reason(name, device.type, torch.float32) for name in backends.BACKENDS[1:]
    }
    properties = {
        "version": fastsess.__version__,
        "torch": str(torch.__version__),
        "device": str(device),
        "threads": torch.get_num_threads(),
        "backend": backend,
        "reason": "the fastest one available" if request == "auto" else f"FASTSESS_BACKEND={request}",
        "instruction_set": level or None,
        "instruction_sets": list(native.get_instruction_sets()),
    }
    states = {name: "available" if reason is None else f"unavailable: {reason}" for name, reason in reasons.items()}
    if check and device.type == "cuda":
        log_message("compiling and checking every kernel, which takes a few minutes the first time")
    results = list(self_test.check_kernels(device)) if check else []
    if as_json:
        print_json(properties | {"backends": states} | ({"checks": [r._asdict() for r in results]} if check else {}))
    else:
        for name, value in (properties | {f"backend {name}": state for name, state in states.items()}).items():
            print(f"{name.replace('_', ' '):18}{(', '.join(value) if isinstance(value, list) else value) or 'none'}")
        if results:
            print()
            rows = [(*result[:-1], "FAILED" if result.failure else "passed") for result in results]
            print_table(["kernel", "backend", "dtype", "configurations", "result"], rows)
        elif check:
            print(f"\nno kernel runs on {device}, so there is nothing to check")
    failed = [result for result in results if result.failure]
    for result in failed:
        log_message(f"{result.kernel} on {result.backend} with {result.dtype}: {result.failure}")
    if failed:
        raise typer.Exit(1)
