"""Reloading, worker restarts and shutdown, with a server process under load."""

import json
import os
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.helpers import create_recommender, run_python
from tests.serving.server_process import start_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def fit_model(item_ids):
    return create_recommender(epochs=1).fit([item_ids, item_ids[::-1]], progress=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    fit_model(["007", 7, 2**63 - 1, "größe"]).save(directory / "model")
    with start_server(directory / "log", directory / "model", "--workers", 2) as server:
        wait_until(lambda: len(server.get_worker_pids()) == 2)
        yield server


def test_workers_share_memory_with_supervisor(server):
    assert server.client.post("/recommend", json={"sessions": [["7"]]}).status_code == 200
    for pid in server.get_worker_pids():
        sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
        assert int(sizes["Shared_Dirty"]) > 2 * int(sizes["Private_Dirty"])


def test_exited_worker_is_replaced(server):
    pid = server.get_worker_pids()[0]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in (pids := server.get_worker_pids()) and len(pids) == 2)
    assert server.get_metric("worker_restarts_total") == 1


def test_reload_fails_no_request_and_skips_corrupt_model(server):
    directory, new_model = server.log_path.parent / "model", fit_model(["x", "y"])
    previous_pids, is_finished, results = server.get_worker_pids(), threading.Event(), set()

    def send_requests():
        with httpx.Client(base_url=server.client.base_url, timeout=120, trust_env=False) as client:
            while not is_finished.wait(0.005):
                response = client.post("/recommend", json={"sessions": [[7, "x"]]}).raise_for_status()
                results.add(frozenset(response.json()["items"][0]))

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(send_requests) for _ in range(3)]
        try:
            (directory / "model.json").write_text("{")
            wait_until(lambda: "cannot load the new model" in server.log_path.read_text() and results)
            assert server.client.get("/health").json()["generation"] == 1
            assert results == {frozenset(["007", 7, 2**63 - 1, "größe"])}
            new_model.save(directory)
            wait_until(lambda: server.client.get("/health").json()["generation"] == 2)
            wait_until(lambda: set(previous_pids).isdisjoint(server.get_worker_pids()) and len(results) == 2)
        finally:
            is_finished.set()
        for client in clients:
            client.result()
    assert frozenset("xy") in results
    assert server.get_metric("model_loads_total") == 2 and server.get_metric("model_load_failures_total") >= 1


def test_sigterm_completes_request_in_flight(tmp_path):
    fit_model(["a", "b"]).save(tmp_path / "model")
    body = json.dumps({"sessions": [["a"]], "exclude_seen": True}).encode()
    with start_server(tmp_path / "log", tmp_path / "model") as server:
        address = "127.0.0.1", server.client.base_url.port
        with socket.create_connection(address, 120) as connection, socket.create_connection(address, 120) as idle:
            idle.sendall(b"GET /health HTTP/1.1\r\nhost: test\r\n\r\n")
            idle.recv(1)
            headers = f"host: test\r\nexpect: 100-continue\r\ncontent-length: {len(body)}"
            connection.sendall(f"POST /recommend HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            assert b"100 Continue" in connection.recv(1000)
            server.process.terminate()
            wait_until(lambda: not idle.recv(1000))  # the shutdown closes idle connections
            connection.sendall(body)
            with connection.makefile("rb") as stream:
                response = stream.read()
        assert response.startswith(b"HTTP/1.1 200") and b'"items":[["b"]]' in response
        assert server.process.wait(60) == 0


def test_server_imports_no_training_module(server):
    program = """
import pathlib, sys
from fastsess.serving.config import ServerConfig
from fastsess.serving.supervisor import Supervisor
Supervisor(pathlib.Path(sys.argv[1]), ServerConfig())
print(*sys.modules)
"""
    modules = run_python("-c", program, server.log_path.parent / "model").stdout.split()
    assert "fastsess.serving.app" in modules
    assert not {"fastsess.training", "fastsess.experiments", "fastsess.cli"} & set(modules)
