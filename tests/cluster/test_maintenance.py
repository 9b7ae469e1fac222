"""Draining, resuming, rebalancing and deleting workers, under traffic."""

import contextlib
import itertools
import json
from collections import Counter

import pytest

from tests.support.cluster import ALL, EXPERTS, FORWARD, HEAD, MODEL, QUICK, WHOLE, Pool, Traffic, fault
from tests.support.daemons import wait_for

pytestmark = pytest.mark.slow


def test_a_rolling_restart_fails_no_request(daemons):
    pool = Pool(daemons)
    workers, controller = pool.join(a=WHOLE, b=WHOLE, c=WHOLE), pool.controller
    pool.deploy(replicas=2)
    controller.call("PATCH", "/api/v1/workers/a", {"labels": {"rack": "7"}})
    with Traffic.greedy(controller), Traffic.forward(controller):
        for worker in workers:
            done = controller.cli("drain", worker.name)
            assert done.returncode == 0, done.stderr
            assert worker.name not in [*pool.holders(), *pool.instances().values()]
            assert worker.stop() == 0
            worker.start()
            assert controller.record("workers", worker.name)["state"] == "maintenance"
            assert controller.cli("resume", worker.name).stdout == f"{worker.name} is ready.\n"
            assert pool.wait_model("ready")["ready_replicas"] == 2

    controller.call("PATCH", "/api/v1/workers/a", {"maintenance": True})
    for daemon in (workers[0], controller):
        daemon.kill()
    for daemon in (controller, workers[0]):
        daemon.start()
    record = controller.record("workers", "a")
    assert (record["state"], record["labels"]) == ("maintenance", {"rack": "7"})


def test_a_drain_lets_a_running_stream_finish(daemons):
    pool = Pool(daemons, drain_seconds=600)
    pool.join(a=WHOLE, b=WHOLE)
    pool.deploy()
    (name,) = pool.instances().values()
    body = {"prompt": "a", "max_tokens": 120, "n": 128, "ignore_eos": True, "stream": True}
    with pool.controller.post(
        "/v1/completions", body | {"stream_options": {"include_usage": True}}, stream=True
    ) as stream:
        with fault(pool.workers[name], "steps-hang"):
            pool.controller.call("POST", f"/api/v1/workers/{name}/drain")
            pool.controller.wait_state("instances", f"{MODEL}-0", "paused")
            assert pool.controller.record("workers", name)["state"] == "draining"
        *_, usage, _ = filter(None, stream.iter_lines())
    assert json.loads(usage[6:])["usage"]["completion_tokens"] == 120 * 128
    pool.controller.wait_state("workers", name, "maintenance")


def test_an_impossible_or_failing_drain_leaves_the_model_serving(daemons):
    pool = Pool(daemons)
    controller = pool.controller
    pool.join(head=HEAD, a=ALL, b={"experts": 5})
    pool.deploy()
    before = pool.copies()
    with Traffic.greedy(controller) as traffic:
        for name in ("a", "head"):
            reply = controller.post(f"/api/v1/workers/{name}/drain")
            assert reply.status_code == 409
            assert "it needs" in reply.text
            assert " free" in reply.text
        (spare,) = pool.join(c=ALL)
        moves = controller.call("POST", "/api/v1/workers/a/drain", {"dry_run": True})["moves"]
        assert [(move["from"], move["to"], move["experts"]) for move in moves] == [("a/cpu", "c/cpu", EXPERTS)]
        assert (pool.copies(), controller.record("workers", "a")["state"]) == (before, "ready")

        with fault(spare, "loads-fail"):
            controller.call("POST", "/api/v1/workers/a/drain")
            wait_for(lambda: controller.record("workers", "c")["experts"]["failed"])
            traffic.flows()
            spare.kill()
        controller.wait_state("workers", "c", "unreachable", "not_ready")
        traffic.flows()
        spare.start()
        controller.wait_state("workers", "c", "ready")
        controller.call("POST", "/api/v1/workers/a/drain")
        controller.wait_state("workers", "a", "maintenance")
    assert "a" not in pool.holders()


@pytest.mark.parametrize("by", ["bytes", "traffic"])
def test_rebalancing_and_deleting_workers_with_nearly_full_budgets(daemons, by):
    pool = Pool(daemons)
    controller = pool.controller
    workers = pool.join(a={"experts": 9}, b={"experts": 7})
    pool.deploy(backend="experts")
    assert "experts backend" in controller.post("/v1/completions", {"model": MODEL, "prompt": "a"}).text

    def ask():
        controller.check_forward(MODEL, FORWARD)
        for worker in controller.items("workers"):
            assert worker["devices"][0]["used_bytes"] <= worker["devices"][0]["budget_bytes"]

    workers += pool.join(c={"experts": 9})
    assert pool.holders() == ["a", "b"]
    if by == "traffic":
        controller.check_forward(
            MODEL, {key: rows * 100 for key, rows in FORWARD.items()} | {"layer": FORWARD["layer"]}
        )
    with contextlib.ExitStack() as stack:
        # The plan depends on the tokens so far, so it is made first, and its loads wait until requests flow.
        with fault(workers[0], "loads-hang"), fault(workers[1], "loads-hang"), fault(workers[2], "loads-hang"):
            moves = controller.call("POST", f"/api/v1/models/{MODEL}/rebalance", {"dry_run": True})["moves"]
            assert "c/cpu" in controller.cli("rebalance", MODEL).stdout
            assert f"rebalancing by {by}" in controller.log
            assert controller.cli("rebalance", MODEL, "--dry-run").stdout == "Nothing has to move.\n"
            stack.enter_context(Traffic(ask))
        planned = Counter(a=9, b=7)
        for move in moves:
            planned.update(
                {end[0]: sign * move["experts"] for end, sign in ((move["from"], -1), (move["to"], 1)) if end}
            )
        assert planned["c"] and (planned.total() > EXPERTS) == (by == "traffic"), "hot experts get more copies"
        wait_for(lambda: Counter(itertools.chain(*pool.copies())) == planned, explain=lambda: (planned, pool.copies()))
        assert all(pool.copies())

        assert controller.request("DELETE", "/api/v1/workers/a").status_code == 202
        wait_for(lambda: controller.get("/api/v1/workers/a").status_code == 404)
        wait_for(lambda: "was deleted" in pool.workers["a"].log)
    assert pool.holders() == ["b", "c"]
    assert controller.cli("verify", MODEL).stdout == f"All {EXPERTS} resident copies match the checkpoint.\n"


def test_a_pending_model_names_its_selector_and_is_placed_when_a_worker_joins(daemons):
    pool = Pool(daemons, **QUICK)
    pool.controller.call("POST", "/api/v1/clusters", {"name": "lab"})
    pool.join(plain=WHOLE, other=WHOLE | {"labels": "disk=fast", "cluster": "lab"})
    pool.deploy("pending", worker_selector={"disk": "fast"})
    (match,) = pool.join(fast=WHOLE | {"labels": "disk=fast"})
    pool.wait_model("ready")
    assert pool.holders() == list(pool.instances().values()) == ["fast"]
    match.kill()
    pool.wait_model("pending", saying="disk=fast")


def test_a_goodbye_spares_the_wait(daemons):
    pool = Pool(daemons, missed_heartbeats=1000, grace_seconds=1000)
    pool.join(a=WHOLE, b=WHOLE)
    pool.deploy()
    (name,) = pool.instances().values()
    assert pool.workers[name].stop() == 0
    assert pool.controller.record("workers", name)["state"] == "not_ready"
    pool.wait_model("ready")
    assert name not in pool.instances().values()
