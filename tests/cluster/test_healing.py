"""Workers die, freeze and hang while every answer is checked."""

import json
import re

import pytest

from tests.support.cluster import (
    ALL,
    GREEDY,
    HEAD,
    MODEL,
    PATIENT,
    QUICK,
    WHOLE,
    Pool,
    Traffic,
    allow_steps,
    fault,
    metric,
)
from tests.support.daemons import wait_for


def test_with_two_copies_no_loss_fails_a_request_and_redundancy_returns(daemons):
    pool = Pool(daemons)
    head, *_ = pool.join(head=HEAD, a=ALL, b=ALL, c=ALL)
    pool.deploy(expert_copies=2)
    instances = pool.instances()
    assert pool.controller.record("instances", f"{MODEL}-0")["subordinate_workers"] == pool.holders()
    with Traffic.greedy(pool.controller) as calls, Traffic.forward(pool.controller):
        victim = pool.workers[pool.holders()[0]]
        victim.kill()
        pool.wait_copies(2, without=victim.name)
        wait_for(lambda: metric(head, "gpud_expert_failovers_total") >= 1)
        victim.start()
        calls.flows()

        # Whichever copy the routers prefer, one of these two freezes is in the middle of their calls.
        for victim in [pool.workers[name] for name in pool.holders()]:
            victim.freeze()
            pool.wait_copies(2, without=victim.name)
            calls.flows()
            victim.thaw()  # its late replies must count for nothing
            pool.controller.wait_state("workers", victim.name, "ready")
            pool.wait_copies(2)
    pool.wait_model("ready")
    assert pool.instances() == instances


def test_with_one_copy_requests_wait_for_healing(daemons):
    pool = Pool(daemons)
    pool.join(head=HEAD, a={"experts": 9}, b={"experts": 10}, c={"experts": 8})
    pool.deploy()
    assert pool.holders() == ["a", "b"]
    with Traffic.greedy(pool.controller), Traffic.forward(pool.controller):
        pool.workers["b"].kill()
        pool.wait_copies(1, without="b")
    assert pool.holders() == ["a", "c"]


def test_without_room_to_heal_a_request_is_refused_with_the_reason(daemons):
    pool = Pool(daemons, heal_seconds=0.5)
    _, holder = pool.join(head=HEAD | {"heal_seconds": 0.5}, a=ALL)
    pool.deploy()
    holder.kill()
    for stream in (False, True):
        reply = pool.controller.post("/v1/completions", {"prompt": "hello", "stream": stream})
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
        assert "has no live copy" in reply.json()["error"]["message"]
    pool.wait_model("pending", saying="does not fit")
    assert pool.controller.record("instances", f"{MODEL}-0")["state"] == "paused"
    assert pool.controller.record("clusters", "default")["state"] == "degraded"
    holder.start()
    pool.wait_model("ready")
    # The new routes may take longer than heal_seconds to reach the instance.
    wait_for(lambda: pool.controller.post("/v1/completions", {"prompt": "hello", "max_tokens": 1}).ok)
    pool.controller.check_greedy(MODEL, GREEDY)


def test_a_worker_whose_compute_hangs_is_routed_around_and_marked(daemons):
    pool = Pool(daemons)
    _, first, second = pool.join(head=HEAD, a={"experts": 9}, b=ALL)
    pool.deploy(expert_copies=2, state="degraded")
    pool.join(c=ALL)
    pool.wait_copies(2)
    with Traffic.greedy(pool.controller), fault(second, "compute-hangs"):
        before = pool.controller.wait_state("workers", "b", "unreachable")["heartbeat_at"]
        wait_for(lambda: pool.controller.record("workers", "b")["heartbeat_at"] > before)
    pool.controller.wait_state("workers", "b", "ready")
    assert first.process.poll() is None


@pytest.mark.parametrize("loss", ["kill", "freeze"])
def test_a_lost_instance_passes_its_streams_on_and_runs_elsewhere(daemons, loss):
    pool = Pool(daemons, **QUICK)
    pool.join(a=WHOLE, b=WHOLE, c=WHOLE)
    pool.deploy(expert_copies=2)
    ((lost, name),) = pool.instances().items()
    victim = pool.workers[name]
    body = {"prompt": "a", "max_tokens": 120, "n": 8, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with fault(victim, "steps-counted"):
        allow_steps(victim, 2)
        with pool.controller.post("/v1/completions", body, stream=True) as stream:
            pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"replicas": 2})
            wait_for(lambda: pool.controller.record("models", MODEL)["ready_replicas"] == 2)
            getattr(victim, loss)()
            *_, last, done = filter(None, stream.iter_lines())
            assert done == b"data: [DONE]" and json.loads(last[6:])["usage"]["completion_tokens"] == 8 * 120
    with Traffic.greedy(pool.controller):
        wait_for(lambda: lost not in pool.instances())
        assert pool.wait_model("ready")["ready_replicas"] == 2
    assert name not in pool.instances().values()
    assert re.search(rf"worker {name} is \w+ \(last heartbeat 20.*deleted: {MODEL}-0", pool.controller.log)


def test_a_failed_instance_restarts_unless_told_not_to(daemons):
    pool = Pool(daemons)
    (worker,) = pool.join(a=WHOLE)
    pool.deploy(restart_on_error=False)
    with fault(worker, "steps-fail"):
        reply = pool.controller.post("/v1/completions", {"prompt": "hello"})
    assert reply.status_code == 503
    assert "injected: steps-fail" in reply.json()["error"]["message"]
    assert "injected: steps-fail" in pool.wait_model("error")["state_message"]
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"restart_on_error": True})
    pool.wait_model("ready")
    instance = pool.controller.record("instances", f"{MODEL}-0")
    assert instance["restart_count"] == 1
    assert instance["last_restart_at"]
    pool.controller.check_greedy(MODEL, GREEDY)


def test_slow_compilers_and_slow_or_failing_loads_stop_no_heartbeat(daemons):
    pool = Pool(daemons, **PATIENT)
    (worker,) = pool.join(a=ALL)
    with fault(worker, "loads-fail"):
        with fault(worker, "loads-hang"):
            with fault(worker, "compiler-hangs"):
                pool.deploy("loading", backend="experts")
                pool.wait_beats(worker, 6)
            pool.wait_beats(worker, 6)
        assert "injected: loads-fail" in pool.wait_model("error")["state_message"]
    pool.wait_model("ready")
    assert "not_ready" not in pool.controller.log
