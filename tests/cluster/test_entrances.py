"""Every daemon takes requests for every model, with the controller or without, and behind a proxy."""

import itertools
import json

import pytest

from tests.support.cluster import GREEDY, MODEL, PATIENT, WHOLE, GuardedPool, Traffic
from tests.support.daemons import Daemons, wait_for
from tests.support.engines import FAKE, write_config, write_gguf
from tests.support.proxy import haproxy, restart_in_turn

pytestmark = pytest.mark.slow

ASK = {"model": MODEL, "prompt": "count me", "max_tokens": 4, "ignore_eos": True}
CHAT = {"model": "alias", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4, "temperature": 0}
TEMPLATE = "{% for message in messages %}{{ message.content }}, says its own template{% endfor %}"
NO_ROOM = {"experts": 1, "labels": "holds=nothing"}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """`home` has a builtin model and an outside engine's. `door` holds nothing, and `lab` is of another cluster."""
    folder = tmp_path_factory.mktemp("entrances")
    config = write_config(folder / "gpud.toml", fake={"command": FAKE, "key_variable": "FAKE_KEY", "overhead": "1MB"})
    with Daemons(folder) as daemons:
        made = GuardedPool(daemons, **PATIENT)
        made.controller.call("POST", "/api/v1/clusters", {"name": "lab"})
        home = {"devices": "cpu=1GB", "labels": "holds=all"}
        made.join("--config", config, home=home, door=NO_ROOM, lab=NO_ROOM | {"cluster": "lab"})
        chosen = {"worker_selector": {"holds": "all"}}
        made.deploy(aliases=["alias"], chat_template=TEMPLATE, **chosen)
        made.controller.deploy(write_gguf(folder / "tiny.gguf"), backend="fake", **chosen)
        yield made


def new_key(pool, name, **limits):
    key = pool.controller.call("POST", "/api/v1/keys", {"name": name, **limits})["key"]
    headers = {"Authorization": f"Bearer {key}"}
    wait_for(lambda: all(worker.get("/v1/models", headers=headers).ok for worker in pool.workers.values()))
    return headers


def stored_entry(worker, name):
    """Of the directory in its data folder, once that has an instance for the model."""

    def running():
        entry = json.loads((worker.folder / "directory.json").read_text())["models"].get(name)
        return entry if entry and entry["running"] else None

    wait_for((worker.folder / "directory.json").exists)
    return wait_for(running)


def chat_at(daemon):
    reply = daemon.call("POST", "/v1/chat/completions", CHAT)
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]


def test_a_worker_that_holds_nothing_answers_also_after_a_restart_without_the_controller(pool):
    controller, door = pool.controller, pool.workers["door"]
    expected, models = chat_at(controller), controller.call("GET", "/v1/models")

    def check():
        door.check_greedy(MODEL, GREEDY)
        assert chat_at(door) == expected
        assert door.post("/v1/completions", {"model": "tiny", "prompt": "x"}).ok
        assert door.call("GET", "/v1/models") == models
        absent = door.post("/v1/completions", {"model": "absent", "prompt": "x"})
        assert absent.status_code == 404 and MODEL in absent.text

    for name in (MODEL, "tiny"):
        stored_entry(door, name)
    check()
    controller.kill()
    check()
    door.kill()
    door.start()
    check()
    controller.start()
    for name in pool.workers:
        controller.wait_state("workers", name, "ready")


def test_a_model_can_be_asked_at_any_daemon_as_soon_as_it_is_ready(pool):
    pool.deploy(name="fresh", worker_selector={"holds": "all"})
    pool.workers["door"].check_greedy("fresh", GREEDY)
    pool.controller.call("DELETE", "/api/v1/models/fresh")
    wait_for(lambda: pool.workers["door"].post("/v1/completions", ASK | {"model": "fresh"}).status_code == 404)


def test_a_keys_limits_hold_at_each_entrance_and_its_usage_is_counted_once(pool):
    controller, home, door = pool.controller, pool.workers["home"], pool.workers["door"]
    key = new_key(pool, "team", models=[MODEL], tokens_per_day=1000)
    told = [daemon.post("/v1/completions", ASK, headers=key).json()["usage"] for daemon in (door, home, controller)]
    assert door.post("/v1/completions", {"model": "tiny"}, headers=key).status_code == 403
    told.append(door.post("/v1/completions", ASK | {"prompt": [[1] * 100] * 10}, headers=key).json()["usage"])
    for daemon in (door, home, controller):
        wait_for(lambda d=daemon: d.post("/v1/completions", {"model": "absent"}, headers=key).status_code == 429)

    def counted():
        rows = controller.call("GET", "/api/v1/usage?key=team")["items"]
        return sum(row["requests"] for row in rows), sum(row["total_tokens"] for row in rows)

    wait_for(lambda: counted()[0] >= len(told))
    assert counted() == (len(told), sum(usage["total_tokens"] for usage in told))


def test_revoking_a_key_ends_a_stream_that_a_worker_has_passed_on(pool):
    key = new_key(pool, "doomed")
    endless = ASK | {"max_tokens": 120, "n": 128, "stream": True, "logprobs": 20}
    door = pool.workers["door"]
    with door.post("/v1/completions", endless, headers=key, stream=True) as stream:
        pool.controller.call("DELETE", "/api/v1/keys/doomed")
        wait_for(lambda: door.get("/v1/models", headers=key).status_code == 401)
        *_, error, _ = filter(None, stream.iter_lines())
    assert b"revoked" in error


def test_what_lets_one_worker_call_another_opens_nothing_else(pool):
    door, home = pool.workers["door"], pool.workers["home"]
    entry = stored_entry(door, MODEL)
    (server,) = entry["running"]
    shown, text = {"Authorization": f"Bearer {server['token']}"}, f"/api/v1/model-texts/{entry['id']}"
    assert "tokenizer.json" in home.get(text, headers=shown).json()["files"]
    assert [home.get(path, headers=shown).status_code for path in ("/metrics", "/api/v1/peer-keys")] == [403, 403]
    for other in (pool.controller, pool.workers["lab"], door):
        assert other.post("/v1/completions", ASK, headers=shown).status_code == 401
    assert home.get(text, headers=new_key(pool, "client")).status_code == 403


def test_another_clusters_worker_knows_nothing_of_the_model(pool):
    lab = pool.workers["lab"]
    assert lab.post("/v1/completions", ASK).status_code == 404
    assert lab.call("GET", "/v1/models")["data"] == []
    wait_for((lab.folder / "directory.json").exists)
    assert "relay." not in (lab.folder / "directory.json").read_text()


def test_every_daemon_is_restarted_in_turn_behind_haproxy_and_no_request_fails(daemons):
    def stream():
        body = {"prompt": GREEDY["prompt"], "max_tokens": len(GREEDY["token_ids"]), "temperature": 0, "stream": True}
        reply = proxy.post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
        assert reply.ok and '"error"' not in reply.text, reply.text
        events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        tokens = (choice.get("token_ids", []) for event in events for choice in event["choices"])
        assert list(itertools.chain(*tokens)) == GREEDY["token_ids"]

    pool = GuardedPool(daemons, **PATIENT)
    workers = pool.join(a=WHOLE, b=WHOLE)
    pool.deploy()
    with haproxy(pool.controller, workers) as proxy, Traffic(stream) as streams, Traffic.greedy(proxy) as whole:
        assert proxy.record("models", MODEL)["state"] == "ready"
        restart_in_turn(pool, proxy, lambda: (streams.flows(), whole.flows()))
