"""Limits, usage and aliases across real daemons."""

import contextlib
import http.client
import json
from types import SimpleNamespace

import pytest

from tests.support.cluster import PATIENT, Traffic, metric
from tests.support.daemons import Daemons, wait_for
from tests.support.engines import FAKE, write_config, write_gguf

pytestmark = pytest.mark.slow

ASK = {"model": "mixtral", "prompt": "count me", "max_tokens": 4, "ignore_eos": True}
LONG = ASK | {"max_tokens": 100, "n": 64}
WATCHED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    config = write_config(folder / "gpud.toml", fake={"command": FAKE, "key_variable": "FAKE_KEY", "overhead": "1MB"})
    with Daemons(folder) as daemons:
        controller = daemons.start("controller", "--no-worker", require_token=True, **PATIENT)
        joining = ("--join", controller.url, "--token-file", controller.folder / "join.token")
        worker = daemons.start("worker", *joining, "--config", config, max_batch=2)
        controller.token = worker.token = (controller.folder / "admin.token").read_text().strip()
        controller.deploy("mixtral")
        yield SimpleNamespace(controller=controller, worker=worker, folder=folder)


def new_key(pair, name, **limits):
    key = {
        "headers": {
            "Authorization": "Bearer " + pair.controller.call("POST", "/api/v1/keys", {"name": name, **limits})["key"]
        }
    }
    wait_for(lambda: pair.worker.get("/v1/models", **key).ok)
    return key


def usage_of(pair, key):
    rows = pair.controller.call("GET", f"/api/v1/usage?key={key}")["items"]
    return [sum(row[name] for row in rows) for name in ("requests", "input_tokens", "output_tokens")]


def events(reply):
    return (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith(b"data: {"))


def test_limits_hold_on_whichever_daemon_a_key_is_used(pair):
    def code(daemon, key):
        return daemon.post("/v1/completions", ASK, **key).json().get("error", {}).get("code")

    key = new_key(pair, "daily", tokens_per_day=10**4)
    assert pair.controller.post("/v1/completions", ASK | {"prompt": [[1] * 100] * 100}, **key).ok
    wait_for(lambda: pair.worker.post("/v1/completions", {"model": "absent"}, **key).status_code == 429)
    assert code(pair.worker, key) == code(pair.controller, key) == "tokens_per_day_exceeded"
    assert pair.worker.post("/v1/completions", ASK, **new_key(pair, "narrow", models=["other"])).status_code == 403


def test_an_alias_moves_and_its_old_model_goes_with_no_failed_request(pair):
    def ask(daemon):
        return lambda: answered_by.add(
            (daemon.name, daemon.call("POST", "/v1/completions", ASK | {"model": "prod"})["model"])
        )

    answered_by = set()
    pair.controller.deploy("mixtral", name="old", aliases=["prod"])
    with Traffic(ask(pair.controller)), Traffic(ask(pair.worker)):
        pair.controller.call("PATCH", "/api/v1/models/mixtral", {"aliases": ["prod"]})
        assert pair.controller.record("models", "old")["aliases"] == []
        pair.controller.call("DELETE", "/api/v1/models/old")
        wait_for(lambda: len(answered_by) == 4)
    assert [model["id"] for model in pair.worker.call("GET", "/v1/models")["data"]] == ["mixtral", "prod"]


def test_an_outside_engines_tokens_are_counted_and_its_stream_is_unchanged(pair):
    pair.controller.deploy(write_gguf(pair.folder / "tiny.gguf"), name="tiny", backend="fake", aliases=["outside"])
    key = new_key(pair, "outside")
    for daemon in (pair.controller, pair.worker):
        assert daemon.post("/v1/completions", {"model": "outside"}, **key).json()["request"]["model"] == "tiny"
        for options in ({}, {"include_usage": True}):
            body = {"model": "outside", "stream": True, "stream_options": options}
            reply = daemon.post("/v1/chat/completions", body, **key)
            assert ("usage" in reply.text) == bool(options) and "gpud" not in reply.text
    wait_for(lambda: usage_of(pair, "outside") == [6, 6 * 5, 6 * 7], 60, lambda: usage_of(pair, "outside"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_relayed_request_whose_client_leaves_is_counted(pair, stream):
    name = f"leaves-{stream}"
    key, before = new_key(pair, name), metric(pair.worker, "gpud_output_tokens_total")
    body = json.dumps(LONG | {"stream": stream})
    with contextlib.closing(http.client.HTTPConnection(pair.controller.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", body, **key)
        wait_for(lambda: metric(pair.worker, "gpud_output_tokens_total") > before + 10)
    wait_for(lambda: f'key="{name}"' in pair.controller.log)
    count, prompt, output = usage_of(pair, name)
    assert count == 1 and prompt > 0 and 0 < output < 6400
    assert 'outcome="abandoned"' in pair.controller.log.partition(f'key="{name}"')[2] and name not in pair.worker.log


def test_usage_equals_what_clients_were_told_through_deaths_and_restarts(pair):
    controller, worker, key, told = pair.controller, pair.worker, new_key(pair, "steady"), []

    def ask(*daemons):
        for daemon in daemons:
            told.append(wait_for(lambda d=daemon: d.post("/v1/completions", ASK, **key).json().get("usage")))
            told.append(list(events(daemon.post("/v1/completions", ASK | WATCHED, **key)))[-1]["usage"])

    ask(worker, controller)
    controller.kill()
    ask(worker)
    worker.kill()
    worker.start()
    ask(worker)
    controller.start()
    ask(controller, worker)
    stream = events(controller.post("/v1/completions", LONG | WATCHED, stream=True, **key))
    first = next(stream)
    worker.kill()
    worker.start()
    told.append([first, *stream][-1]["usage"])
    assert told[-1]["completion_tokens"] == 6400
    assert controller.stop() == 0
    controller.start()
    sums = [len(told), *(sum(usage[name] for usage in told) for name in ("prompt_tokens", "completion_tokens"))]
    wait_for(lambda: usage_of(pair, "steady")[0] >= len(told), 60, lambda: f"{usage_of(pair, 'steady')} {sums}")
    assert usage_of(pair, "steady") == sums
