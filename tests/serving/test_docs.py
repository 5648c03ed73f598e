"""The shell commands of docs/serving.md run as written, except for the port."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, run_cli
from tests.serving.server_process import start_server, wait_until


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
def test_documented_commands_train_serve_and_reload(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/serving.md").read_text(), re.DOTALL | re.MULTILINE)
    (train, serve), queries, (retrain,), (warm_start,) = (
        list(map(shlex.split, block.splitlines())) for block in blocks
    )
    monkeypatch.chdir(tmp_path)
    log = "session,item\n" + "".join(f"{row // 3},{'abcd'[row % 4]}\n" for row in range(60))
    (tmp_path / "clicks.csv").write_text(log)
    (tmp_path / "items.csv").write_text("item,brand\na,acme\nb,other\nc,acme\nd,other\n")
    assert run_cli(*train[1:])[0] == 0
    assert serve[:2] + serve[-2:] == ["fastsess", "serve", "--port", "8000"]
    with start_server(tmp_path / "log", *serve[2:-2], cwd=tmp_path) as server:

        def run_query(command):
            url = server.client.base_url.join(command[2].removeprefix("http://127.0.0.1:8000"))
            assert url.port == server.client.base_url.port
            return json.loads(subprocess.check_output([*command[:2], str(url), *command[3:], "--noproxy", "*"]))

        recommended, similar, health = map(run_query, queries)
        assert (sorted(recommended["items"][0]), similar["items"], health["items"]) == (["c", "d"], [["c"]], 4)
        (tmp_path / "clicks.csv").write_text(log + "99,a\n99,e\n")
        assert run_cli(*retrain[1:])[0] == 0
        wait_until(lambda: run_query(queries[-1])["items"] == 5)
        (tmp_path / "today.csv").write_text("session,item\n100,e\n100,f\n")
        assert run_cli(*warm_start[1:])[0] == 0
        wait_until(lambda: run_query(queries[-1])["items"] == 6)
