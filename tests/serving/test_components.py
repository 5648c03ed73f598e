"""Configuration, queueing and error handling, in this process and without a socket."""

import asyncio
import logging
import threading

import httpx
import pytest

import fastsess
from fastsess.cli.output import _EscapingFormatter
from fastsess.serving import app, request_batching
from fastsess.serving.config import Limits, ServerConfig
from fastsess.serving.metrics import Metrics
from tests.helpers import get_fitted_model, run_cli

BODY = {"sessions": [["item-1"]]}


def create_client(**limits):
    application = app.create_app(get_fitted_model().fitted_model, ServerConfig(limits=Limits(**limits)), Metrics(1), 1)
    return httpx.AsyncClient(transport=httpx.ASGITransport(application), base_url="http://test", trust_env=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_address_requires_key_or_opt_out(host):
    with pytest.raises(fastsess.InputError, match="FASTSESS_API_KEY"):
        ServerConfig(host)
    assert "secret" not in repr(ServerConfig(host, api_key="secret" * 3))
    assert not ServerConfig(host, allow_no_auth=True).address.is_loopback


@pytest.mark.parametrize(
    ("arguments", "api_key", "message"),
    [
        (["--host", "0.0.0.0"], None, "not a loopback address"),
        (["--host", "shop"], None, "must be an IP address"),
        ([], "", "at least 16"),
        (["--host", "localhost"], None, "not a saved model"),
    ],
)
def test_serve_rejects_invalid_configuration(arguments, api_key, message, tmp_path, monkeypatch):
    monkeypatch.setattr("fastsess.cli.serve.configure_logging", lambda: None)
    monkeypatch.delenv("FASTSESS_API_KEY", raising=False)
    if api_key is not None:
        monkeypatch.setenv("FASTSESS_API_KEY", api_key)
    status, _, stderr = run_cli("serve", tmp_path, *arguments)  # without a model, no socket is ever bound
    assert status == 2 and message in stderr


def test_full_queue_returns_503_while_batch_runs(monkeypatch):
    is_started, is_released, batch_sizes, run_requests = (
        threading.Event(),
        threading.Event(),
        [],
        request_batching.run_requests,
    )

    def run_after_release(model, requests):
        batch_sizes.append(len(requests))
        is_started.set()
        is_released.wait(60)
        return run_requests(model, requests)

    async def send_requests():
        client = create_client(max_queue_length=3)
        tasks = [asyncio.create_task(client.post("/recommend", json=BODY))]
        await asyncio.to_thread(is_started.wait, 60)
        tasks += [asyncio.create_task(client.post("/recommend", json=BODY)) for _ in range(4)]
        rejected = await next(asyncio.as_completed(tasks))
        health = await client.get("/health")
        is_released.set()
        return rejected, health, await asyncio.gather(*tasks)

    monkeypatch.setattr(request_batching, "run_requests", run_after_release)
    rejected, health, responses = asyncio.run(send_requests())
    assert "max_queue_length=3" in rejected.json()["error"] and health.status_code == 200
    assert sorted(response.status_code for response in responses) == [200, 200, 200, 200, 503]
    assert batch_sizes == [1, 3]


def test_scoring_error_fails_only_its_request(monkeypatch, caplog):
    run_requests, batch_sizes = request_batching.run_requests, []

    def fail_for_k_13(model, requests):
        batch_sizes.append(len(requests))
        if any(request.k == 13 for request in requests):
            raise RuntimeError("id\n\x1b[2J")
        return run_requests(model, requests)

    async def send_requests():
        client = create_client()
        return await asyncio.gather(*(client.post("/recommend", json=BODY | {"k": k}) for k in (12, 13, 14)))

    monkeypatch.setattr(request_batching, "run_requests", fail_for_k_13)
    with caplog.at_level(logging.ERROR):
        assert [response.status_code for response in asyncio.run(send_requests())] == [200, 500, 200]
    assert batch_sizes == [3, 1, 1, 1]
    text = _EscapingFormatter().format(caplog.records[0])
    assert "\x1b" not in text and all(line.startswith(" ") for line in text.splitlines()[1:])


def test_incomplete_body_times_out(monkeypatch):
    async def stream_body():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(app, "BODY_TIMEOUT_SECONDS", 0.01)
    assert asyncio.run(create_client().post("/recommend", content=stream_body())).status_code == 408
