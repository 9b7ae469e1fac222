"""/api/v1, the loopback rules and /openapi.json."""

import json
import re
from pathlib import Path

import pytest

import gpud
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS, DEVICE, expected, wait_for
from tests.support.routes import all_routes


def refusal(reply):
    assert reply.json().keys() == {"error"} and reply.json()["error"].keys() - {"code"} == {"message", "type"}
    return f"{reply.status_code} {reply.json()['error']['message']}"


def test_clusters_and_their_list(served):
    def names(query):
        return [item["name"] for item in served.call("GET", f"/api/v1/clusters?{query}")["items"]]

    for name, provider in (("rack-b", "x"), ("Rack-a", "y"), ("rack-c", "x")):
        assert served.post("/api/v1/clusters", {"name": name, "provider": provider}).status_code == 201
    assert served.post("/api/v1/clusters", {"name": "rack-b"}).status_code == 409
    assert names("") == ["default", "rack-b", "Rack-a", "rack-c"]
    assert names("search=RACK&sort_by=provider,-name") == ["rack-c", "rack-b", "Rack-a"]
    assert names("name=rack-c&state=ready") == names("page=2&per_page=3") == ["rack-c"]
    assert names("state=degraded") == names("page=9") == []
    pagination = served.call("GET", "/api/v1/clusters?search=rack&page=2&per_page=2")["pagination"]
    assert pagination == {"page": 2, "per_page": 2, "total": 3}

    changed = served.call("PATCH", "/api/v1/clusters/rack-b", {"provider": "z"})
    assert changed["provider"] == "z" and re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", changed["updated_at"])
    for name in names("search=rack"):
        assert served.request("DELETE", f"/api/v1/clusters/{name}").status_code == 204
    assert names("") == ["default"]


def test_no_change_is_made_with_a_dry_run_in_the_wrong_place(served):
    def records():
        kinds = ("clusters", "workers", "models", "keys", "benchmarks")
        return {kind: [item["id"] for item in served.items(kind)] for kind in kinds}

    before, described, walked = records(), served.call("GET", "/openapi.json")["paths"], 0
    for method, path in all_routes():
        operation = described.get(re.sub(r"<(?:int:)?(\w+)>", r"{\1}", path), {}).get(method.lower())
        if method == "GET" or not operation or not path.startswith("/api/"):
            continue
        name = "solo" if "/workers/" in path else "mixtral"
        path, walked = path.replace("<name>", name).replace("<int:layer>", "0"), walked + 1
        answer = refusal(served.request(method, f"{path}?dry_run=true"))
        assert answer.startswith("400 `dry_run` is refused: this route takes no query"), (method, path)
        assert ("JSON body" in answer) == ("requestBody" in operation)
        if "requestBody" not in operation:
            answer = refusal(served.request(method, path, {"dry_run": True}))
            assert answer == "400 `dry_run` is refused: this route takes no fields", (method, path)
    assert walked > 20 and records() == before
    assert served.post("/v1/completions?api-version=1", {"prompt": "a", "max_tokens": 1}).ok


def test_a_deleted_instance_is_replaced(served):
    (before,) = served.call("GET", "/api/v1/instances?model=mixtral&state=running&worker=solo")["items"]
    served.call("DELETE", f"/api/v1/instances/{before['name']}")
    (after,) = wait_for(lambda: served.call("GET", "/api/v1/instances?model=mixtral&state=running")["items"])
    assert after["id"] > before["id"]
    served.check_greedy("mixtral", expected("mixtral")["greedy"])


def test_experts_show_their_copies_and_count_their_tokens(served):
    def experts():
        return served.call("GET", "/api/v1/models/pool/experts")["experts"]

    served.deploy("mixtral", name="pool", backend="experts")
    assert [(e["layer"], e["expert"]) for e in experts()] == [(layer, n) for layer in range(2) for n in range(8)]
    assert all(e["copies"] == [{"worker": "solo", "device": DEVICE, "state": "loaded"}] for e in experts())
    body = {"hidden_states": [[1] * 64] * 2, "topk_ids": [[2, 5], [5, 0]], "topk_weights": [[1, 1]] * 2}
    served.call("POST", "/api/v1/models/pool/layers/1/forward", body)
    assert [e["tokens"] for e in experts()] == [0] * 8 + [1, 0, 1, 0, 0, 2, 0, 0]
    by_context = served.call("GET", "/api/v1/models?sort_by=max_context,-id")["items"]
    assert [model["name"] for model in by_context] == ["pool", "mixtral"]
    served.call("DELETE", "/api/v1/models/pool")


@pytest.mark.parametrize(
    ("line", "body", "answer"),
    [
        ("GET /api/v1/models?sort_by=colour", None, "400 .*'colour'"),
        ("GET /api/v1/models?sort_by=experts", None, "400 .*'experts'"),
        ("GET /api/v1/models?per_page=0", None, "400 .*per_page"),
        ("GET /api/v1/models?sate=ready", None, "400 .*did you mean `state`"),
        ("GET /api/v1/models/absent", None, "404 .*absent"),
        ("GET /nowhere", None, "404 .*/nowhere"),
        ("PUT /api/v1/models", None, "405 .*PUT"),
        ("POST /api/v1/models", "{", "400 .*not a JSON object"),
        ("POST /api/v1/models", "[]", "400 .*not a JSON object"),
        ("POST /api/v1/models", {"source": "x", "replica": 2}, "400 .*did you mean `replicas`"),
        ("POST /api/v1/models", {"source": "x", "state": "ready"}, "400 .*`state`"),
        (
            "POST /api/v1/models",
            {"source": "x", "name": "a/b"},
            "400 Expected a name of up to .* - at `name`",
        ),
        ("POST /api/v1/models", {"source": "a\0"}, "400 Expected text without control characters - at `source`"),
        ("POST /v1/completions", {"prompt": "x", "logit_bias": {"a": 1}}, "400 Expected a token id .*`logit_bias`"),
        ("POST /api/v1/models", {"source": "/no/such/folder"}, "400 .*no such folder"),
        ("POST /api/v1/models", {"source": str(CHECKPOINTS / "mixtral")}, "409 .*mixtral"),
        ("POST /api/v1/models", {"source": str(CHECKPOINTS / "bitsandbytes")}, "400 .*bitsandbytes"),
        ("PATCH /api/v1/models/mixtral", {"max_context": 4097}, "400 .*limit is 4096"),
        ("PATCH /api/v1/models/mixtral", {"kv_cache_bytes": "lots"}, "400 .*'lots' is not a size"),
        ("DELETE /api/v1/clusters/default", None, "409 .*default"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(served, line, body, answer):
    data = json.dumps(body) if isinstance(body, dict) else body  # with no Content-Type
    assert re.match(answer, refusal(served.request(*line.split(), data=data)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu"}, "gelu"),
        (
            {"files": {"model.safetensors": (CHECKPOINTS / "mixtral" / "model.safetensors").read_bytes()[:-1]}},
            "truncated",
        ),
        ({"files": {"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}}, "Git LFS"),
        ({"files": {"tokenizer.json": b"{}"}}, "tokenizer.json"),
        ({"files": {"generation_config.json": {"temperature": "hot"}}}, "generation_config.json"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_daemon_serves_on(served, tmp_path, changes, cause):
    answer = refusal(served.post("/api/v1/models", {"source": str(altered(tmp_path / "bad", **changes))}))
    assert answer.startswith("400") and cause in answer
    assert [model["name"] for model in served.items("models")] == ["mixtral"]
    served.check_greedy("mixtral", expected("mixtral")["greedy"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Host", "example.com"),
        ("Host", "127.0.0.1.example.com:80"),
        ("Host", "example.com@localhost"),
        ("Origin", "http://example.com"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
        ("Forwarded", "for=192.0.2.1"),
        ("X-Forwarded-For", "192.0.2.1"),
        ("X-Forwarded-Proto", "https"),
    ],
)
def test_web_pages_and_proxies_are_refused_on_loopback(served, name, value):
    for path in ("/api/v1/models", "/v1/models", "/nowhere"):
        assert re.match(f"403 the {name} .*require_token", refusal(served.get(path, headers={name: value})))


def test_local_callers_are_served(served):
    for headers in ({"Host": "localhost:80"}, {"Host": "[::1]:80"}, {"Origin": served.url}):
        assert served.get("/api/v1/models", headers=headers).ok


def test_only_the_http_package_reads_the_servers_own_keys():
    package = Path(gpud.__file__).parent
    readers = {path.parent for path in package.rglob("*.py") if '"waitress.' in path.read_text()}
    assert readers == {package / "api" / "http"}


def test_openapi_describes_the_routes(served):
    description = served.call("GET", "/openapi.json")
    paths, schemas = description["paths"], description["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(description))) == schemas.keys()
    assert all(re.fullmatch(r"[\w.-]+", name) for name in schemas)
    for collection in ("clusters", "workers", "models", "instances"):
        assert paths[f"/api/v1/{collection}/{{name}}"].keys() == {"get", "patch", "delete"}
        assert served.items(collection)[0].keys() == schemas[collection[:-1].title()]["properties"].keys()
    assert {"/healthz", "/v1/completions", "/v1/chat/completions", "/api/v1/models/{name}/experts"} <= paths.keys()
    forward = paths["/api/v1/models/{name}/layers/{layer}/forward"]["post"]
    assert forward["requestBody"]["content"].keys() == {"application/json", "application/octet-stream"}

    for path, operations in paths.items():
        for method, operation in operations.items():
            in_path = [parameter["name"] for parameter in operation["parameters"] if parameter["in"] == "path"]
            assert operation["summary"] and in_path == re.findall(r"{(\w+)}", path)
            assert method != "get" or in_path or served.get(path).ok
