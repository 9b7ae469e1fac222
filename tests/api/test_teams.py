"""Keys' limits, usage, aliases and the access log, on one daemon."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from gpud.cli import main
from tests.support.cluster import metric
from tests.support.daemons import expected, wait_for

SECRET = "words for the model alone"
ASK = {"model": "mixtral", "prompt": SECRET, "max_tokens": 3, "ignore_eos": True}
CHAT = {"model": "mixtral", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
FORWARD = {name: expected("mixtral")["forward"][name] for name in ("hidden_states", "topk_ids", "topk_weights")}
FORWARD_PATH = f"/api/v1/models/%s/layers/{expected('mixtral')['forward']['layer']}/forward"


@pytest.fixture
def new_key(served):
    """Makes a key, and returns the options for a request with it."""

    def create(name, **limits):
        names.append(name)
        return {"headers": {"X-Api-Key": served.call("POST", "/api/v1/keys", {"name": name, **limits})["key"]}}

    names = []
    yield create
    for name in names:
        served.call("DELETE", f"/api/v1/keys/{name}")


@pytest.fixture
def aliased(served):
    served.call("PATCH", "/api/v1/models/mixtral", {"aliases": ["prod"]})
    yield
    served.call("PATCH", "/api/v1/models/mixtral", {"aliases": []})


def cli(daemon, *arguments):
    return CliRunner().invoke(main, [*arguments, "--url", daemon.url]).output


def usage_of(daemon, key):
    (row,) = daemon.call("GET", f"/api/v1/usage?key={key}")["items"]
    return row


def logged(daemon, key, count):
    def lines():
        found = [line for line in daemon.log.splitlines() if f'request key="{key}"' in line]
        return found if len(found) == count else None

    pattern = r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)'
    return [{name: json.loads(value) for name, value in re.findall(pattern, line)} for line in wait_for(lines, 60)]


def test_usage_is_what_the_client_was_told_in_every_dialect(served, new_key):
    key, told = new_key("dialects"), []
    assert served.record("keys", "dialects")["last_used_at"] is None
    for path, body in [
        ("/v1/completions", ASK | {"n": 2}),
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"model": "mixtral", "input": SECRET, "max_output_tokens": 16}),
    ]:
        body |= {"temperature": 0}
        usage = served.post(path, body, **key).json()["usage"]
        told += 2 * [sum(n for name, n in usage.items() if name.endswith("tokens") and name != "total_tokens")]
        assert served.post(path, body | {"stream": True}, **key).ok  # which need not carry its usage
    assert served.post("/v1/completions", ASK | {"max_tokens": "many"}, **key).status_code == 400
    row = usage_of(served, "dialects")
    assert (row["model"], row["requests"], row["total_tokens"]) == ("mixtral", 8, sum(told))
    assert metric(served, "gpud_usage_output_tokens_total", key_name="dialects") == row["output_tokens"]
    assert served.record("keys", "dialects")["last_used_at"]
    assert re.search(rf"dialects +mixtral +8 +{row['input_tokens']} ", cli(served, "usage", "--key", "dialects"))
    lines = logged(served, "dialects", 9)
    assert sum(line["input_tokens"] + line["output_tokens"] for line in lines) == sum(told)
    assert sorted(line["status"] for line in lines) == [200] * 8 + [400] and SECRET not in served.log


def test_a_name_stays_one_field_of_the_access_log(served, new_key):
    name = 'x" status=200\n\x1b[2J\u2028request key="other"'
    assert served.post("/v1/completions", ASK | {"model": name}, **new_key("odd")).status_code == 404
    (line,) = logged(served, "odd", 1)
    assert (line["asked_for"], line["status"], line["outcome"]) == (name, 404, "refused")
    assert served.call("GET", "/api/v1/usage?key=odd")["items"] == []


def test_a_key_that_has_had_its_tokens_is_told_when_to_come_back(served, new_key):
    key = new_key("thrifty", tokens_per_day=5, max_concurrency=1)
    assert served.post("/v1/completions", ASK, **key).ok
    for path, body in (("/v1/completions", ASK), ("/v1/messages", CHAT), (FORWARD_PATH % "mixtral", FORWARD)):
        reply = served.post(path, body, **key)
        assert (reply.status_code, reply.json()["error"]["code"]) == (429, "tokens_per_day_exceeded")
        back = datetime.now(UTC) + timedelta(seconds=int(reply.headers["Retry-After"]))
        assert (back.hour, back.minute) == (0, 0)
    assert {line["asked_for"] for line in logged(served, "thrifty", 4)} == {"mixtral"}
    assert served.post("/api/v1/models/mixtral/lease", {}, **key).status_code == 403
    cli(served, "keys", "change", "thrifty", "--lift", "tokens_per_day")
    for stream in (False, True) * 3:  # a request's place is free by the time its client has the answer
        assert served.post("/v1/completions", ASK | {"stream": stream}, **key).ok


def test_a_key_sees_and_reaches_only_its_models(served, new_key, aliased):
    def listed(key):
        return {model["id"]: model["root"] for model in served.get("/v1/models", **key).json()["data"]}

    def statuses(key, name):
        asks = [("/v1/completions", ASK | {"model": name}), (FORWARD_PATH % name, FORWARD)]
        replies = [served.post(*ask, **key) for ask in asks] + [served.get(f"/api/v1/models/{name}/origin", **key)]
        return {reply.status_code for reply in replies}

    own, alias, other = (new_key(f"for-{name}", models=[name]) for name in ("mixtral", "prod", "other"))
    assert (listed(own), listed(alias)) == ({"mixtral": "mixtral", "prod": "mixtral"}, {"prod": "mixtral"})
    assert listed(other) == {} and served.get("/v1/models/mixtral", **other).status_code == 404
    assert statuses(own, "prod") == statuses(own, "mixtral") == statuses(alias, "prod") == {200}
    assert statuses(alias, "mixtral") == statuses(other, "prod") == statuses(other, "absent") == {403}
    assert "mixtral" not in served.post("/v1/completions", ASK | {"model": "other"}, **other).text
    assert served.post("/v1/completions", ASK | {"model": None}).json()["model"] == "mixtral"
    assert usage_of(served, "for-prod")["model"] == "mixtral"


def test_an_expired_key_is_refused_until_it_is_extended(served, new_key):
    key = new_key("brief", expires_at="2999-01-01T02:00:00+02:00")
    assert served.record("keys", "brief")["expires_at"] == "2999-01-01T00:00:00Z"
    assert served.call("PATCH", "/api/v1/keys/brief", {"expires_at": "2020-01-01T00:00:00Z"})["state"] == "expired"
    reply = served.post("/v1/completions", ASK, **key)
    assert reply.status_code == 401 and "expired at 2020-01-01T00:00:00Z" in reply.text
    assert " ready " in cli(served, "keys", "change", "brief", "--expires-at", "1h")
    assert served.post("/v1/completions", ASK, **key).ok


@pytest.mark.parametrize(
    "limit",
    [
        {"models": []},
        {"expires_at": "2020-01-01T00:00:00Z"},
        {"expires_at": "2999-01-01T00:00:00"},
        {"expires_at": "9999-12-31T23:59:59-12:00"},
        {"max_concurrency": 0},
        {"tokens_per_day": 2**63},
        {"last_used_at": "2999-01-01T00:00:00Z"},
    ],
)
def test_a_bad_limit_is_refused_by_name(served, limit):
    reply = served.post("/api/v1/keys", {"name": "bad", **limit})
    assert reply.status_code == 400 and next(iter(limit)) in reply.text


def test_an_alias_means_one_model_and_never_moves_to_one_that_cannot_answer(served, aliased):
    stopped = {"source": served.record("models", "mixtral")["source"], "name": "stopped", "replicas": 0}
    for clash in ({"name": "prod"}, {"aliases": ["prod"]}, {"aliases": ["mixtral"]}):
        assert served.post("/api/v1/models", stopped | clash).status_code == 409
    served.call("POST", "/api/v1/models", stopped)
    try:
        assert "so requests would fail" in cli(served, "alias", "set", "prod", "stopped")
        assert json.loads(cli(served, "alias", "list", "--json")) == [{"alias": "prod", "model": "mixtral"}]
    finally:
        served.call("DELETE", "/api/v1/models/stopped")
    assert "Removed prod" in cli(served, "alias", "remove", "prod")
    assert served.post("/v1/completions", ASK | {"model": "prod"}).status_code == 404
