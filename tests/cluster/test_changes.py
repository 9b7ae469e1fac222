"""Changes, stalls and revocations, with real workers and an open request."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import ALL, CONTEXT, GREEDY, MODEL, PATIENT, WHOLE, Pool, fault, metric
from tests.support.daemons import wait_for

pytestmark = pytest.mark.slow
PATH = f"/api/v1/models/{MODEL}"


def test_an_open_request_outlasts_a_missed_ping_and_each_change(daemons):
    pool = Pool(daemons, **PATIENT)
    controller = pool.controller
    (holder,) = pool.join(holder=ALL)
    (head,) = pool.join(head={"instances": 1})
    pool.deploy()

    def miss_a_ping():
        head.freeze()
        controller.wait_state("workers", "head", "unreachable")
        head.thaw()
        controller.wait_state("workers", "head", "ready")

    def ask_the_impossible():
        reply = controller.request("PATCH", PATH, {"kv_cache_bytes": 10**12})
        assert reply.status_code == 409 and "free" in reply.text

    def shorten_the_context():
        controller.call("PATCH", PATH, {"max_context": CONTEXT - 32})
        controller.wait_state("instances", f"{MODEL}-0", "paused")

    def remove():
        controller.call("DELETE", PATH)
        assert controller.items("models") == controller.items("instances") == []
        assert controller.call("GET", "/v1/models")["data"] == []
        wait_for(lambda: head.call("GET", "/v1/models")["data"] == [])
        pool.deploy("pending")

    for disturb in (miss_a_ping, ask_the_impossible, shorten_the_context, remove):
        with ThreadPoolExecutor() as threads, fault(head, "steps-hang"):
            answer = threads.submit(controller.check_greedy, MODEL, GREEDY)
            wait_for(lambda: metric(head, "gpud_running_sequences") or metric(head, "gpud_queue_length"))
            disturb()
            pool.wait_beats(holder, 3)
            assert not answer.done()
        answer.result()
        pool.wait_model("ready")
    controller.check_greedy(MODEL, GREEDY)


def test_a_worker_that_starts_without_the_controller_takes_the_newest_keys_from_a_peer(daemons):
    pool = Pool(daemons, require_token=True, **PATIENT)
    controller = pool.controller
    controller.token = (controller.folder / "admin.token").read_text().strip()

    def status(worker, key):
        return worker.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code

    old = controller.call("POST", "/api/v1/keys", {"name": "old"})["key"]
    late, peer = pool.join("--token-file", controller.folder / "join.token", late=WHOLE, peer=WHOLE)
    wait_for(lambda: peer.url.removeprefix("http://") in (late.folder / "target.json").read_text())
    late.kill()
    controller.call("DELETE", "/api/v1/keys/old")
    new = controller.call("POST", "/api/v1/keys", {"name": "new"})["key"]
    wait_for(lambda: status(peer, new) == 200)
    controller.kill()
    assert peer.get("/api/v1/peer-keys", headers={"Authorization": f"Bearer {new}"}).status_code == 403

    peer.freeze()
    late.start()
    assert (status(late, old), status(late, new)) == (200, 401)
    peer.thaw()
    wait_for(lambda: status(late, new) == 200)
    assert status(late, old) == 401
