"""These tests need the `serve` extra and an HTTP client."""

import importlib.util

if not all(map(importlib.util.find_spec, ["starlette", "uvicorn", "msgspec", "httpx"])):
    collect_ignore_glob = ["test_*.py"]
