"""Who may call each route, and where secrets must never show."""

import base64
import contextlib
import json
import re
import socket
import sqlite3
from types import SimpleNamespace

import psutil
import pytest
import requests

from gpud.api.http.access import Access
from gpud.control.fleet.credentials import logs_token
from gpud.tokens import INFER, forwarding_token, relay_token
from tests.support.daemons import Daemons, wait_for
from tests.support.engines import FAKE, write_config, write_gguf
from tests.support.routes import all_routes

PROMPT, VALUE, OWN = "the-private-prompt", "the-models-private-value", "the-daemons-private-value"
EVERYONE = "everyone"
# Beside the admin, who alone may call a route that is not here.
RULES = {
    "GET /(healthz?|readyz|static/.*|api/v1/authority|)": EVERYONE,
    "GET /openapi.json": {"infer", "scrape"},
    "GET /metrics.*": {"scrape"},
    "GET /v1/.*": {"infer"},
    "POST /v1/.*": {"infer", "relay"},
    r"\w+ /api/v1/models/.*/(forward|lease|origin)": {"infer"},
    "GET /api/v1/instances/<name>/logs": {"logs"},
    "POST /api/v1/enrol": {"join"},
    r"\w+ /api/v1/(exchange|usage-reports|checkpoints/.*|runs.*)": {"worker"},
}
ON_WORKERS = r"GET /(healthz?|readyz|openapi.json|metrics|api/v1/instances/<name>/logs)|\w+ /v1/.*"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A controller and a worker with an outside engine. Both log at debug level, and have a port for metrics."""
    folder = tmp_path_factory.mktemp("access")
    entry = {"command": FAKE, "key_variable": "FAKE_KEY", "overhead": "1MB", "allow_env": ["SECRET"]}
    with Daemons(folder) as daemons:

        def start(name, *arguments, **settings):
            own = {"log_level": "debug", "metrics_listen": f"127.0.0.1:{free_port()}", "env": {"HF_TOKEN": OWN}}
            return daemons.start(name, *arguments, **own | settings)

        controller = start("controller", "--no-worker", require_token=True)
        arguments = ("--join", controller.url, "--token-file", controller.folder / "join.token")
        worker = start("worker", *arguments, "--config", write_config(folder / "gpud.toml", fake=entry))
        tokens = {
            role: (controller.folder / f"{role}.token").read_text().strip() for role in ("admin", "join", "scrape")
        }
        controller.token = worker.token = tokens["admin"]
        tokens |= {name: controller.call("POST", "/api/v1/keys", {"name": name})["key"] for name in ("key", "revoked")}
        controller.call("DELETE", "/api/v1/keys/revoked")
        controller.deploy("mixtral")
        controller.deploy(write_gguf(folder / "tiny.gguf"), backend="fake", env={"SECRET": VALUE})
        with contextlib.closing(sqlite3.connect(controller.folder / "gpud.db")) as db:
            secret = base64.b64decode(db.execute("SELECT secret FROM workers").fetchone()[0])
        tokens |= {"forwarding": forwarding_token(secret), "logs": logs_token(SimpleNamespace(secret=secret))}
        tokens |= {"relay": relay_token(secret, 0), "relay to another": relay_token(b"its secret", 0)}
        tokens |= {"worker": (worker.folder / "worker.token").read_text().strip(), "wrong": "gpud_wrong-but-private"}
        yield SimpleNamespace(controller=controller, worker=worker, tokens=tokens)


def test_every_route_with_every_token(pair):
    common = {"admin": "admin", "scrape": "scrape", "key": "infer"}
    on_controller = common | {"join": "join", "worker": "worker"}
    on_worker = common | {"forwarding": "infer", "logs": "logs", "relay": "relay"}
    doors = [
        (pair.controller.url, on_controller, ".*"),
        (f"http://{pair.controller.settings['metrics_listen']}", on_controller, "GET /metrics.*"),
        (pair.worker.url, on_worker, ON_WORKERS),
        (f"http://{pair.worker.settings['metrics_listen']}", on_worker, "GET /metrics"),
    ]
    lines = [f"{method} {path}" for method, path in all_routes()]
    assert all(any(re.fullmatch(pattern, line) for line in lines) for pattern in RULES)
    with requests.Session() as session:
        session.trust_env = False
        for (url, roles, present), line in ((door, line) for door in doors for line in lines):
            allowed = next((who for pattern, who in RULES.items() if re.fullmatch(pattern, line)), set())
            method, path = re.sub("<.*?>", "0", line).split()
            here = re.fullmatch(present, line)
            for name, token in (pair.tokens | {"none": ""}).items():
                if not here and name not in ("admin", "none"):
                    continue
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                reply = session.request(method, url + path, headers=headers, timeout=120)
                case, role = (url, line, name, reply.text[:200]), roles.get(name)
                if not here:
                    assert reply.status_code == (404 if role else 401), case
                elif allowed == EVERYONE or role == "admin" or role in allowed:
                    # A worker's credential opens only what is assigned to that worker, and there is no id 0.
                    assert reply.status_code < 500 and reply.status_code != 401, case
                    assert reply.status_code != 403 or "not assigned to this worker" in reply.text, case
                else:
                    assert reply.status_code == (403 if role else 401), case
                    assert "not assigned" not in reply.text, case


def test_no_token_prompt_or_environment_value_is_shown(pair):
    controller, worker = pair.controller, pair.worker
    chat = {"messages": [{"role": "user", "content": PROMPT}]}
    for model, stream in ((model, stream) for model in ("mixtral", "tiny") for stream in (False, True)):
        asked = {"model": model, "max_tokens": 2, "stream": stream}
        assert controller.post("/v1/completions", asked | {"prompt": PROMPT}).ok
        assert controller.post("/v1/chat/completions", asked | chat).ok
    for bad in (
        {"prompt": PROMPT * 1000},
        {"prompt": [PROMPT, 1]},
        {"model": "tiny", "prompt": PROMPT, "act": "refuse"},
    ):
        assert controller.post("/v1/completions", {"model": "mixtral"} | bad).status_code == 400
    for token in pair.tokens.values():
        for daemon in (controller, worker):
            daemon.get(f"/nowhere/{token}?token={token}", headers={"Authorization": f"Bearer {token}"})
    (engine,) = controller.call("GET", "/api/v1/instances?model=tiny")["items"]
    engine_key = controller.call("POST", "/v1/completions", {"model": "tiny"})["env"]["FAKE_KEY"]

    (datasets := controller.folder / "datasets").mkdir(exist_ok=True)
    turns = [{"from": "human", "value": PROMPT}, {"from": "gpt", "value": "Yes"}]
    (datasets / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    shown = {}
    for model in ("mixtral", "tiny"):
        load = {"dataset": "sharegpt", "dataset_path": "chats.json", "output_tokens": 2, "total_requests": 10_000}
        controller.call("POST", "/api/v1/benchmarks", {"name": model, "model": model, **load})
        assert wait_for(lambda name=model: controller.record("benchmarks", name)["pid"])
        wait_for(lambda name=model: controller.record("benchmarks", name)["progress"])
        children = psutil.Process(worker.process.pid).children(recursive=True)
        shown[f"arguments beside {model}"] = str([child.cmdline() for child in children])
        assert "gpud.bench.generator" in shown[f"arguments beside {model}"]
        controller.call("POST", f"/api/v1/benchmarks/{model}/stop")
    controller.call("PATCH", "/api/v1/models/tiny", {"restart_on_error": False})
    shown["engine's log"] = controller.get(f"/api/v1/instances/{engine['name']}/logs").text
    assert "starting with" in shown["engine's log"]
    controller.call("PATCH", "/api/v1/models/tiny", {"env": {"SECRET": VALUE + "-2"}})

    paths = [path for method, path in all_routes() if method == "GET" and path != "/api/v1/backup"]
    for path in {path.replace("<name>", name) for path in paths for name in ("mixtral", "tiny", "worker", "key")}:
        shown[path] = controller.get(path).text
    assert '"env":["SECRET"]' in shown["/api/v1/benchmarks/tiny"] and "env" in shown["/api/v1/events"]
    shown |= {"worker's metrics": worker.get("/metrics").text, "worker's log": worker.log, "log": controller.log}
    secrets = pair.tokens | {"prompt": PROMPT, "model's": VALUE, "daemon's": OWN, "engine's": engine_key}
    assert [(place, name) for place, text in shown.items() for name, secret in secrets.items() if secret in text] == []


def new_key(pair, name):
    """Its header, once the worker knows it."""
    headers = {"Authorization": f"Bearer {pair.controller.call('POST', '/api/v1/keys', {'name': name})['key']}"}
    wait_for(lambda: pair.worker.get("/v1/models", headers=headers).ok)
    return headers


def test_a_key_has_one_prefix_cache_of_its_own_at_every_entrance(pair):
    def cached(daemon, headers):
        body = {"model": "mixtral", "prompt": "a start of its own " * 4, "max_tokens": 1}
        return daemon.post("/v1/completions", body, headers=headers).json()["usage"]["prompt_tokens_details"]

    def salt(daemon, headers, **fields):
        reply = daemon.post("/v1/completions", {"model": "tiny", **fields}, headers=headers)
        return reply.json()["request"]["cache_salt"]

    own, other = new_key(pair, "own"), new_key(pair, "other")
    own_id = Access(bool, lambda _: INFER, list).identify(own.get).id
    pretender = other | {"X-Gpud-Caller": own_id}
    asks = [(pair.controller, own), (pair.worker, own), (pair.worker, pretender)]
    assert [cached(*ask)["cached_tokens"] for ask in asks] == [0, 64, 0]
    first, *rest = [salt(*ask) for ask in [*asks, (pair.controller, pretender)]]
    assert [found == first for found in rest] == [True, False, False]
    assert first not in (salt(pair.worker, other, cache_salt=first), salt(pair.worker, own, cache_salt="x"))


def test_revoking_a_key_ends_its_streams_on_every_daemon(pair, tmp_path):
    doomed = new_key(pair, "doomed")
    endless = {"model": "mixtral", "prompt": "x", "n": 128, "max_tokens": 3000, "ignore_eos": True, "stream": True}
    waiting = {"model": "tiny", "stream": True, "until": str(tmp_path / "never")}
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(daemon.post("/v1/completions", body, headers=doomed, stream=True))
            for daemon in (pair.controller, pair.worker)
            for body in (endless, waiting)
        ]
        pair.controller.call("DELETE", "/api/v1/keys/doomed")
        for stream in streams:
            *_, error, done = filter(None, stream.iter_lines())
            assert b"revoked" in error and done == b"data: [DONE]"
