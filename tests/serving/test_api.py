"""The endpoints, through a server process and an HTTP client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.helpers import get_dataset, get_fitted_model, run_python
from tests.serving.server_process import start_server

API_KEY = "test-key-0123456789"
LIMITS = ["--max-body-bytes", 50_000, "--max-sessions", 8, "--max-clicks", 30, "--max-k", 50]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    get_fitted_model("egdltp", attributes=True).save(directory / "model")
    with start_server(directory / "log", directory / "model", *LIMITS, api_key=API_KEY) as server:
        yield server


def list_requests():
    ids, sessions = get_fitted_model("egdltp", attributes=True).item_ids, get_dataset()[1].to_lists()
    return [
        ("recommend", {"sessions": [sessions[0], [], ["?", 7]]}),
        ("recommend", {"sessions": []}),
        ("recommend", {"sessions": [ids[:3]], "times": [[0, 900, 901.5]], "k": 3}),
        ("recommend", {"sessions": sessions[1:3], "k": 50, "exclude_seen": True, "allow": ids[9:], "deny": ids[-4:]}),
        ("recommend", {"sessions": sessions[3:5], "where": [{"colour": "red"}, None], "max_per": {"brand": 1}}),
        ("recommend", {"sessions": sessions[5:6], "candidates": [ids[:9]], "explain": True, "cold": True}),
        ("similar", {"items": [ids[0], "?"], "k": 4, "where_not": {"colour": ["red", "blue"]}}),
    ]


def compute_expected(method, body):
    result = getattr(get_fitted_model("egdltp", attributes=True), method)(**body)
    expected = {"items": result.items, "scores": result.scores, "fallback": result.fallback.tolist()}
    return expected | ({"explanations": result.explanations} if body.get("explain") else {})


def test_responses_equal_python_calls(server):
    for method, body in list_requests():
        assert server.client.post(f"/{method}", json=body).json() == compute_expected(method, body)


def test_concurrent_requests_are_batched_and_isolated(server):
    requests = [*list_requests(), ("recommend", {"sessions": [["a"]], "where": {"size": 1}})] * 8
    batch_count = server.get_metric("batches_total")
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda request: server.client.post(f"/{request[0]}", json=request[1]), requests))
    assert server.get_metric("batches_total") - batch_count < len(requests)
    assert [response.status_code for response in responses] == ([200] * 7 + [422]) * 8
    for index, request in enumerate(list_requests()):
        expected = compute_expected(*request)
        for actual in (response.json() for response in responses[index::8]):
            assert (actual["items"], actual["fallback"]) == (expected["items"], expected["fallback"])
            assert actual["scores"] == [pytest.approx(row, abs=1e-4) for row in expected["scores"]]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"sessions": [["a" * 50_000]]}, 413, "max_body_bytes=50000"),
        ({"sessions": [[]] * 9}, 422, "max_sessions=8"),
        ({"sessions": [["a"] * 31]}, 422, "max_clicks=30"),
        ({"sessions": [], "k": 51}, 422, "max_k=50"),
        ({"sessions": [], "k": 0}, 422, "$.k"),
        ({"sessions": "clicks.csv"}, 422, "$.sessions"),
        ({"sessions": [], "deny": "model.json"}, 422, "$.deny"),
        ({"sessions": [[1.5]]}, 422, "$.sessions[0][0]"),
        ({"sessions": [], "limit": 3}, 422, "unknown field `limit`"),
        ({"sessions": [["a"]], "times": [[1, 2]]}, 422, "1 clicks but 2 times"),
        ({"sessions": [], "allow": ["\x1b[2J\n"]}, 422, r"\x1b[2J\n"),
        (b"{", 400, "not valid JSON"),
        (b'{"sessions": [["\xff"]]}', 400, "not valid JSON"),
    ],
)
def test_invalid_request_names_its_cause(server, body, status, message):
    response = server.client.post("/recommend", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status and message in response.json()["error"]


def test_chunked_body_is_limited(server):
    assert server.client.post("/recommend", content=iter([b" " * 30_000] * 2)).status_code == 413


@pytest.mark.parametrize("authorization", [None, API_KEY, f"Basic {API_KEY}", "Bearer incorrect", b"Bearer \xe9"])
def test_api_key_is_required_except_for_health_and_openapi(server, authorization):
    headers = {} if authorization is None else {"authorization": authorization}
    with httpx.Client(base_url=server.client.base_url, headers=headers, trust_env=False) as client:
        assert [client.post(path, json={}).status_code for path in ("/recommend", "/similar")] == [401, 401]
        assert [client.get(path).status_code for path in ("/metrics", "/health", "/openapi.json")] == [401, 200, 200]


def test_metrics_are_in_prometheus_format(server):
    parser = pytest.importorskip("prometheus_client.parser")

    def read_samples():
        families = parser.text_string_to_metric_families(server.client.get("/metrics").text)
        return {(sample.name, *sample.labels.values()): sample.value for one in families for sample in one.samples}

    before = read_samples()
    server.client.post("/recommend", json={"sessions": [["item-1"], []]})
    increments = {key: value - before[key] for key, value in read_samples().items()}
    assert increments["fastsess_requests_total", "/recommend", "200"] == 1
    assert increments["fastsess_request_duration_seconds_bucket", "+Inf"] == 1
    assert (increments["fastsess_sessions_total",], increments["fastsess_fallback_sessions_total",]) == (2, 1)


def test_server_conforms_to_openapi_document(server, tmp_path):
    pytest.importorskip("schemathesis")
    arguments = [server.client.base_url.join("/openapi.json"), "--header", f"Authorization: Bearer {API_KEY}"]
    arguments += ["--seed", 0, "--max-examples", 20, "--phases", "examples,coverage,fuzzing", "--no-color"]
    # The schema cannot express which attribute fields a model has, or that two lists have equal lengths.
    arguments += ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]
    program = "from schemathesis.cli import schemathesis; schemathesis()"
    result = run_python("-c", program, "run", *arguments, cwd=tmp_path, NO_PROXY="*", no_proxy="*")
    assert result.returncode == 0 and re.search(r"Tested: 4\b", result.stdout), result.stdout + result.stderr
