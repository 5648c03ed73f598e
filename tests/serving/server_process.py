"""A `fastsess serve` process on a free loopback port."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    client: httpx.Client
    log_path: Path

    def get_metric(self, name):
        return float(re.search(rf"^fastsess_{name} (\S+)", self.client.get("/metrics").text, re.MULTILINE)[1])

    def get_worker_pids(self):
        return list(map(int, Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()))


@contextlib.contextmanager
def start_server(log_path, *arguments, api_key=None, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "FASTSESS_API_KEY"}
    environment |= {"FASTSESS_API_KEY": api_key} if api_key else {}
    command = [sys.executable, "-m", "fastsess", "serve", *map(str, arguments), "--port", "0"]
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stderr=log, env=environment, cwd=cwd, start_new_session=True)

    def find_url():
        assert process.poll() is None, log_path.read_text()
        return re.search(r" at (http://127\.0\.0\.1:\d+)\n", log_path.read_text())

    try:
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        with httpx.Client(base_url=wait_until(find_url)[1], headers=headers, timeout=120, trust_env=False) as client:
            yield Server(process, client, log_path)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
