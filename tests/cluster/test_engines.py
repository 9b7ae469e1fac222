"""Outside engines, with a fake one: on the controller's own worker, and on one that fetches its files."""

import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests

from tests.support.cluster import QUICK, Traffic
from tests.support.daemons import CHECKPOINTS, Daemons, wait_for
from tests.support.engines import FAKE, alive, write_config, write_gguf
from tests.support.hub import Hub

SECRET = "hunter2-of-the-model"
ENTRY = {
    "command": [*FAKE, "--facts", "{name} {devices} {gpus} {context}"],
    "version_route": "/version",
    "key_variable": "FAKE_KEY",
    "overhead": "1MB",
    "allow_parameters": ["--note TEXT", "--fail", "--stubborn", "--escape"],
    "allow_env": ["SECRET"],
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    config = write_config(folder / "gpud.toml", fake=ENTRY, touchy=ENTRY | {"hang_seconds": 1})
    with Daemons(folder) as daemons, Hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "0", "PRIVATE": "of-the-daemon"}
        options = {"devices": "cpu=1GiB", "labels": "at=near", "drain_seconds": 600, "env": env}
        near = daemons.start("near", "--config", config, **options | QUICK | {"missed_heartbeats": 30})
        join = {"GPUD_TOKEN": (near.folder / "join.token").read_text().strip()}
        options = {"devices": "cpu=1GiB", "labels": "at=far", "local_weights": False, "env": join}
        far = daemons.start("far", "--config", config, "--join", near.url, **options)
        near.token = far.token = (near.folder / "admin.token").read_text().strip()
        yield SimpleNamespace(near=near, far=far, hub=hub, gguf=write_gguf(folder / "tiny.gguf"))


@pytest.fixture
def pool(shared):
    def deploy(at, source=shared.gguf, state="ready", **fields):
        fields = {"name": "m", "backend": "fake", "worker_selector": {"at": at} if at else {}} | fields
        return shared.near.deploy(source, state, **fields)

    yield SimpleNamespace(**vars(shared), deploy=deploy)
    for daemon in (shared.near, shared.far):
        if daemon.process.poll() is not None:
            daemon.start()
    for model in shared.near.items("models"):
        shared.near.call("DELETE", f"/api/v1/models/{model['name']}")
    wait_for(lambda: not any(w["devices"][0]["used_bytes"] for w in shared.near.items("workers")))
    wait_for(lambda: not any(psutil.Process(daemon.process.pid).children() for daemon in (shared.near, shared.far)))
    wait_for(lambda: not list((shared.far.folder / "engine-files").glob("*")))


def ask(daemon, **fields):
    return daemon.call("POST", "/v1/completions", {"model": "m", **fields})


def events(reply):
    return [line.removeprefix("data: ") for line in reply.iter_lines(1, True) if line]


def instance(pool, **wanted):
    def found():
        return next((item for item in pool.near.items("instances") if wanted.items() <= item.items()), None)

    return wait_for(found, explain=lambda: f"{pool.near.items('instances')}\n{pool.near.log}\n{pool.far.log}")


def lines(pool, name="m-0"):
    return pool.near.call("GET", f"/api/v1/instances/{name}/logs")["lines"]


@pytest.mark.parametrize("at", ["near", "far"])
def test_requests_pass_through_as_they_are_and_secrets_stay_in(pool, at):
    near, home = pool.near, getattr(pool, at)
    model = pool.deploy(at, backend_parameters=["--note={port}; $(x) é"], env={"SECRET": SECRET})
    record = instance(pool, state="running")
    assert (record["worker"], record["version"], record["devices"]) == (at, "1.2.3", ["cpu"])
    assert (model["env"], near.record("workers", at)["backends"]) == ({"SECRET": "[hidden]"}, ["fake", "touchy"])
    # The weights, the overhead, and 512 tokens of keys and values for 2 layers of 2 heads of 16.
    claim = pool.gguf.stat().st_size + 10**6 + 512 * 256
    assert near.record("workers", at)["devices"][0]["used_bytes"] == claim

    odd = {"model": "m", "messages": 7, "best_of": 9, "grammar": {"é": [None]}}
    for daemon in (near, home):
        reply = daemon.call("POST", "/v1/chat/completions", odd)
        assert reply["request"].pop("cache_salt")
        assert (reply["request"], reply["route"]) == (odd, "/v1/chat/completions")
        assert [model["id"] for model in daemon.call("GET", "/v1/models")["data"]] == ["m"]
        streamed = events(daemon.post("/v1/completions", {"stream": True}, stream=True))
        assert (streamed[0], streamed[-1]) == (": a comment", "[DONE]")
        assert [json.loads(event)["choices"][0]["delta"]["content"] for event in streamed[1:-1]] == ["a", "b", "c"]
        for route in ("responses", "messages", "messages/count_tokens", "embeddings", "rerank"):
            assert daemon.call("POST", f"/v1/{route}", odd)["route"] == f"/v1/{route}"
            assert daemon.post(f"/v1/{route}", {"act": "overflow"}).json()["error"]["code"] == "context_length_exceeded"
        refusal = daemon.post("/v1/completions", {"act": "refuse"})
        assert (refusal.status_code, refusal.json()["error"]["message"]) == (400, "no such thing as [hidden]")
        assert daemon.post("/v1/completions", {}, headers={"Authorization": ""}).status_code == 401

    path, *arguments = reply["argv"]
    assert arguments == ["--port", str(record["port"]), "--facts", "m cpu 0 512", "--note", "{port}; $(x) é"]
    assert record["command"][-7:] == reply["argv"]
    assert Path(path).read_bytes() == pool.gguf.read_bytes() and (path == str(pool.gguf)) == (at == "near")
    assert (reply["env"]["SECRET"], reply["env"]["CUDA_VISIBLE_DEVICES"]) == (SECRET, "")
    assert not [name for name in reply["env"] if name.startswith(("GPUD_", "HF_", "PRIVATE"))]
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(f"http://127.0.0.1:{record['port']}/v1/completions", json={}).status_code == 401

    printed = near.cli("logs", "m").stdout
    assert "'SECRET': '[hidden]'" in printed and "'FAKE_KEY': '[hidden]'" in printed
    processes = psutil.Process(home.process.pid).children(recursive=True)
    seen = [printed, near.log, pool.far.log, home.get("/metrics").text, *(" ".join(p.cmdline()) for p in processes)]
    seen += [near.get(f"/api/v1/{name}").text for name in ("models", "instances", "workers", "events")]
    assert not [text for text in seen if SECRET in text or reply["env"]["FAKE_KEY"] in text]
    key = near.call("POST", "/api/v1/keys", {"name": at})["key"]
    for daemon in (near, home):
        options = {"headers": {"Authorization": f"Bearer {key}"}}
        wait_for(lambda: daemon.get("/v1/models", **options).ok)  # noqa: B023
        assert daemon.get("/api/v1/instances/m-0/logs", **options).status_code == 403


def test_an_engine_is_measured_like_any_instance(pool):
    pool.deploy("far")
    ask(pool.near)
    events(pool.near.post("/v1/completions", {"stream": True}, stream=True))
    events(pool.near.post("/v1/completions", {"stream": True, "act": "die"}, stream=True))
    wanted = {"requests_total": 3, "request_failures_total": 1, "prompt_tokens_total": 10, "output_tokens_total": 15}
    wanted |= {"time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 2}

    def scraped():
        found = re.findall(r'(?m)^gpud_(\w+){.*model_instance_name="m-0".*} (\S+)$', pool.far.get("/metrics").text)
        return {name: float(value) for name, value in found if name in wanted}

    wait_for(lambda: scraped() == wanted, explain=scraped)
    wait_for(
        lambda: re.search('gpud_model_info{.*runtime="fake",runtime_version="1.2.3"', pool.near.get("/metrics").text)
    )


def test_an_engine_that_dies_or_hangs_is_restarted_and_keeps_its_log(pool):
    pool.deploy("far", backend="touchy")
    pids = ask(pool.near, act="say", prompt="a user's words")["pids"]
    *_, last, done = events(pool.near.post("/v1/completions", {"stream": True, "act": "die"}, stream=True))
    assert "was lost while it was answering" in json.loads(last)["error"]["message"] and done == "[DONE]"
    instance(pool, state="running", restart_count=1)
    assert not any(map(alive, pids))
    assert {"a user's words", "[gpud] the engine exited with status 3; see `gpud logs m-0`"} <= set(lines(pool))
    assert "a user's words" not in pool.near.log + pool.far.log

    pool.near.call("PATCH", "/api/v1/models/m", {"restart_on_error": False})  # so that the error stays to be seen
    pids = ask(pool.near, act="sicken")["pids"]
    assert "has not passed its health check for 1 s" in instance(pool, state="error")["state_message"]
    wait_for(lambda: not any(map(alive, pids)))


def test_a_start_that_fails_says_why_and_a_change_mends_it(pool):
    options = {"backend_parameters": ["--fail"], "env": {"SECRET": SECRET}, "restart_on_error": False}
    model = pool.deploy("near", state="error", **options)
    assert re.search(r"exited with status 1: .*out of memory; see `gpud logs m-0`", model["state_message"])
    pool.near.call("PATCH", "/api/v1/models/m", {"backend_parameters": [], "env": model["env"]})
    instance(pool, name="m-1", state="running")
    assert ask(pool.near)["env"]["SECRET"] == SECRET
    assert pool.near.request("PATCH", "/api/v1/models/m", {"backend_parameters": ["--host=::"]}).status_code == 400
    assert pool.near.record("models", "m")["backend_parameters"] == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"backend": "vllm"}, "'vllm' is unknown .* builtin, experts, fake, touchy"),
        ({"backend_parameters": ["--port=1"]}, "'--port' is not allowed; .*--note TEXT.*backends.fake of worker near"),
        ({"env": {"LD_PRELOAD": SECRET}}, "'LD_PRELOAD' is not allowed; the entry allows SECRET"),
        ({"expert_copies": 2}, "holds its own experts"),
        ({"max_context": 513}, "limit is 512"),
        ({"source": __file__}, "not a GGUF file"),
        ({"kv_cache_bytes": "2GiB", "dry_run": True}, "needs 2.15 GB on the host, where .* has 1.07 GB free"),
    ],
)
def test_a_bad_deploy_is_refused_with_its_cause(pool, fields, cause):
    reply = pool.near.post("/api/v1/models", {"source": str(pool.gguf), "backend": "fake"} | fields)
    assert reply.status_code in (400, 409) and re.search(cause, reply.json()["error"]["message"]), reply.text
    assert SECRET not in reply.text and not pool.near.items("models")


def test_a_drain_waits_for_open_requests_and_loses_none(pool, tmp_path):
    source = CHECKPOINTS / "qwen3_moe_awq"
    pool.deploy("", source)
    before, gate = instance(pool, state="running"), tmp_path / "gate"
    pids = ask(pool.near)["pids"]
    with pool.near.post("/v1/completions", {"stream": True, "until": str(gate)}, stream=True):
        pass
    wait_for(lambda: "the client has left" in lines(pool))
    stream = pool.near.post("/v1/completions", {"stream": True, "until": str(gate)}, stream=True)
    with Traffic(lambda: ask(pool.near), 1):
        pool.near.call("POST", f"/api/v1/workers/{before['worker']}/drain")
        instance(pool, name="m-0", state="paused")
    assert all(map(alive, pids))
    gate.touch()
    assert "error" not in "".join(streamed := events(stream)) and streamed[-1] == "[DONE]"
    pool.near.wait_state("workers", before["worker"], "maintenance")
    pool.near.call("PATCH", f"/api/v1/workers/{before['worker']}", {"maintenance": False})
    assert instance(pool, state="running")["worker"] != before["worker"]
    for name in ("config.json", "model.safetensors"):
        assert (Path(ask(pool.near)["argv"][0]) / name).read_bytes() == (source / name).read_bytes()


def test_one_gguf_of_a_repository_is_downloaded(pool, tmp_path):
    for name in ("tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"):
        write_gguf(tmp_path / name)
    pool.hub.publish("org/tiny", "a" * 40, tmp_path)
    unsure = pool.near.cli("deploy", "org/tiny", "--backend", "fake")
    assert "among: tiny-Q4_K_M.gguf, tiny-Q8_0.gguf" in unsure.stderr and pool.near.items("models") == []
    model = pool.deploy("near", "org/tiny:q8_0")
    assert (model["revision"], set(pool.hub.downloads)) == ("a" * 40, {"tiny-Q8_0.gguf"})
    assert ask(pool.near)["argv"][0].endswith(f"{'a' * 40}/tiny-Q8_0.gguf")
    pool.hub.publish("org/dense", "b" * 40, CHECKPOINTS / "qwen3_moe_awq")
    assert pool.deploy("far", "org/dense", name="dense")["revision"] == "b" * 40


@pytest.mark.slow
def test_no_process_outlives_a_killed_worker_and_its_instance_goes_elsewhere(pool):
    pool.deploy("far", backend_parameters=["--stubborn", "--escape"])
    pids, copy = ask(pool.near)["pids"], Path(ask(pool.near)["argv"][0]).stat()
    pool.far.kill()
    wait_for(lambda: not any(map(alive, pids)))
    pool.far.start()
    wait_for(lambda: pool.far.post("/v1/completions", {}).ok)
    assert Path(ask(pool.far)["argv"][0]).stat().st_mtime_ns == copy.st_mtime_ns

    # Its reaper is killed as well, as by a pattern that matches both.
    pool.near.call("PATCH", "/api/v1/models/m", {"backend_parameters": []})
    wait_for(lambda: (reply := pool.near.post("/v1/completions", {})).ok and len(reply.json()["pids"]) == 2)
    pids, doomed = ask(pool.near)["pids"], instance(pool, state="running")["name"]
    pool.far.freeze()
    os.kill(psutil.Process(pids[0]).ppid(), signal.SIGKILL)
    pool.far.kill()
    wait_for(lambda: not any(map(alive, pids)))
    wait_for(lambda: instance(pool)["name"] != doomed)
    pool.near.call("PATCH", "/api/v1/models/m", {"worker_selector": {}})
    instance(pool, state="running", worker="near")
    assert f"so its instances are deleted: {doomed}" in pool.near.log


@pytest.mark.slow
def test_a_worker_restarts_its_engine_while_the_controller_is_away(pool):
    pool.deploy("far")
    first = ask(pool.far)["pids"][0]
    pool.near.kill()
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not alive(first) and pool.far.post("/v1/completions", {}).ok)
    second = ask(pool.far)["pids"][0]
    pool.near.start()
    instance(pool, name="m-0", state="running")
    assert ask(pool.near)["pids"][0] == second != first


@pytest.mark.slow
def test_a_controller_without_tokens_runs_no_engine(daemons, tmp_path):
    controller = daemons.start("controller", "--no-worker")
    daemons.start("w", "--join", controller.url, "--config", write_config(tmp_path / "gpud.toml", fake=ENTRY))
    reply = controller.post("/api/v1/models", {"source": str(CHECKPOINTS / "mixtral"), "backend": "fake"})
    assert reply.status_code == 409 and "require_token = true" in reply.text
