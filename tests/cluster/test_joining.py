"""Tokens, refusals at the door, and how weights reach a worker."""

import os
import shutil
import socket
import stat

import pytest

from gpud.protocol.wire import PROTOCOL
from tests.support.cluster import ALL, EXPERT_BYTES, EXPERTS, FORWARD, GREEDY, HEAD, MODEL, WHOLE, Pool, fault
from tests.support.daemons import CHECKPOINTS, wait_for

pytestmark = pytest.mark.slow


def refusal(worker):
    assert worker.launch().process.wait(60) == 1
    return worker.log


def test_tokens_from_joining_to_revoking(daemons, tmp_path):
    pool = Pool(daemons, require_token=True)
    controller = pool.controller
    files = {role: controller.folder / f"{role}.token" for role in ("admin", "join", "scrape")}
    tokens = {role: path.read_text().strip() for role, path in files.items()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files.values()} == {0o600}
    controller.token = tokens["admin"]

    assert "needs a token" in refusal(pool.new_worker("none"))
    (tmp_path / "wrong").write_text("wrong\n")
    assert "not valid" in refusal(pool.new_worker("bad", "--token-file", tmp_path / "wrong"))
    head, _ = pool.join("--token-file", files["join"], head=HEAD, a=ALL)
    pool.deploy()
    controller.check_greedy(MODEL, GREEDY)
    controller.check_forward(MODEL, FORWARD)
    tokens["key"] = controller.cli("keys", "create", "app").stdout.strip()
    tokens |= {"worker": (head.folder / "worker.token").read_text(), "wrong": "gpud_wrong", "none": ""}

    def admitted(daemon, method, path):
        headers = {role: {"Authorization": f"Bearer {token}".strip()} for role, token in tokens.items()}
        return {
            role for role in tokens if daemon.request(method, path, headers=headers[role]).status_code not in (401, 403)
        }

    wait_for(lambda: "key" in admitted(head, "GET", "/v1/models"))
    head.token = tokens["admin"]
    assert admitted(controller, "GET", "/api/v1/checkpoints/1/weights/expert.0") == {"worker"}
    assert admitted(controller, "GET", "/api/v1/checkpoints/2/inventory") == set()

    assert tokens["key"] not in controller.cli("keys", "list", "--json").stdout
    assert controller.cli("keys", "revoke", "app").returncode == 0
    wait_for(lambda: admitted(head, "GET", "/v1/models") == admitted(controller, "GET", "/v1/models") == {"admin"})
    for role in ("admin", "join", "scrape", "key", "worker"):
        assert all(tokens[role] not in daemon.log for daemon in daemons.all)

    # A worker that is deleted learns of it, even if it could not enrol again.
    assert stat.S_IMODE((controller.folder / "gpud.db").stat().st_mode) == 0o600
    assert controller.stop() == 0
    files["join"].unlink()
    head.freeze()
    controller.start()
    controller.wait_state("workers", "head", "not_ready")
    assert controller.request("DELETE", "/api/v1/workers/head").status_code == 204
    head.thaw()
    wait_for(lambda: head.call("GET", "/v1/models")["data"] == [])

    # A command on the controller's machine finds the token by itself.
    controller.token = None
    advice = controller.cli("status").stderr
    assert "GPUD_TOKEN" in advice and "GPUD_DATA_DIR" in advice
    assert MODEL in controller.cli("status", GPUD_DATA_DIR=str(controller.folder)).stdout


def test_impostors_are_refused_with_the_cause(daemons):
    pool = Pool(daemons)
    (worker,) = pool.join(a=WHOLE)
    pool.deploy()
    assert "the name 'a' is taken" in refusal(pool.new_worker("twin", "--name", "a"))
    assert "no cluster named 'nowhere'" in refusal(pool.new_worker("astray", cluster="nowhere"))
    clone = pool.new_worker("clone")
    shutil.copytree(worker.folder, clone.folder)
    assert "is a clone" in refusal(clone)
    reply = pool.controller.post("/api/v1/enrol", {"protocol": 99, "something": "else"})
    assert reply.status_code == 409
    assert f"protocol 99 and the receiver {PROTOCOL}" in reply.text
    assert [(record["name"], record["state"]) for record in pool.controller.items("workers")] == [("a", "ready")]
    pool.controller.check_greedy(MODEL, GREEDY)


def test_cluster_traffic_ignores_http_proxy(daemons):
    with socket.create_server(("127.0.0.1", 0)) as recorder:
        proxy = f"http://127.0.0.1:{recorder.getsockname()[1]}"
        env = dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), proxy) | {"no_proxy": "", "NO_PROXY": ""}
        pool = Pool(daemons, env=env)
        pool.join(head=HEAD | {"env": env}, a=ALL | {"env": env})
        pool.deploy()
        assert pool.controller.cli("chat", "hello", "--max-tokens", 2, **env).returncode == 0
        recorder.setblocking(False)
        with pytest.raises(BlockingIOError):
            recorder.accept()


def test_a_worker_fetches_only_its_own_experts_unless_it_has_the_checkpoint(daemons):
    pool = Pool(daemons)
    fetcher, bounded, local = pool.join(
        a={"experts": 5}, b={"experts": 6, "weight_cache": 2 * EXPERT_BYTES}, c={"experts": 5, "local_weights": True}
    )
    pool.deploy(backend="experts")
    pool.controller.check_forward(MODEL, FORWARD)
    cached = [sum(path.stat().st_size for path in (w.folder / "weights").iterdir()) for w in (fetcher, bounded, local)]
    assert cached == [5 * EXPERT_BYTES, 2 * EXPERT_BYTES, 0]


def test_verify_finds_a_damaged_copy_and_a_changed_checkpoint_is_refused(daemons, tmp_path):
    pool, folder = Pool(daemons), shutil.copytree(CHECKPOINTS / MODEL, tmp_path / "copy")
    (worker,) = pool.join(a=ALL | {"weight_cache": 0})  # so it has no sound copy to give
    with fault(worker, "flip-a-bit"):
        pool.deploy(source=folder, backend="experts")
    done = pool.controller.cli("verify", MODEL)
    assert done.returncode == 1
    assert f"1 faults, in {EXPERTS} copies checked:\nlayer 1, expert 1 on a/cpu differs" in done.stderr

    with (shard := folder / "model-00002-of-00003.safetensors").open("r+b") as stream:
        stream.seek(-9, os.SEEK_END)
        stream.write(b"edit")
    pool.join(b=ALL | {"local_weights": True})
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"expert_copies": 2})
    wait_for(lambda: "has changed on disk" in pool.wait_model("degraded")["state_message"])
    assert shard.name in pool.controller.cli("verify", MODEL).stderr
    wait_for(lambda: sorted(pool.copies()) == [["a"]] + [["a", "b"]] * (EXPERTS - 1))  # all but the one that was edited
    pool.controller.check_forward(MODEL, FORWARD)
