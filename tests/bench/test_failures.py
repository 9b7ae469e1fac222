"""Benchmarks on a worker of their own, while processes and models fail."""

import json
import sys

import pytest

from gpud.bench.records import RESULTS
from tests.bench.test_api import PATH, generator_of
from tests.support.cluster import ALL, GREEDY, HEAD, MODEL, QUICK, WHOLE, Pool, fault
from tests.support.daemons import DATA, wait_for
from tests.support.engines import alive, write_config

SMALL = {"model": MODEL, "input_tokens": 8, "output_tokens": 4, "total_requests": 3}
ENDLESS = SMALL | {"request_rate": 0.001}


def begin(pool, name, fields):
    pool.controller.call("POST", PATH, {"name": name} | fields)
    return generator_of(pool.controller, name)


def failure(pool, name):
    record = pool.controller.wait_state("benchmarks", name, "error", "completed")
    assert record["state"] == "error" and {record[key] for key in (*RESULTS, "raw_metrics", "pid")} == {None}
    return record["state_message"]


def test_a_target_that_hangs_or_refuses_gives_an_error_and_no_figures(daemons):
    pool = Pool(daemons)
    (worker,) = pool.join(a=WHOLE)
    pool.deploy(restart_on_error=False)
    with fault(worker, "steps-hang"):
        pool.controller.call("POST", PATH, {"name": "hung", "timeout_seconds": 0.5, "request_rate": 100_000} | SMALL)
        assert failure(pool, "hung") == f"{MODEL} hangs: 3 requests got no token in 0.5 s"
    pool.controller.check_greedy(MODEL, GREEDY)  # or the step that hung would fail before the next benchmark exists
    with fault(worker, "steps-fail"):
        pool.controller.call("POST", PATH, {"name": "refused"} | SMALL)
        assert "injected: steps-fail" in failure(pool, "refused")


@pytest.mark.slow
def test_a_run_goes_on_through_a_restart_of_the_controller_and_outlives_its_model_and_worker(daemons):
    pool = Pool(daemons)
    controller, (head, _) = pool.controller, pool.join(a=HEAD, b=ALL)
    pool.deploy()
    turns = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
    (controller.folder / "datasets" / "long.jsonl").write_text(f"{json.dumps({'conversations': turns})}\n" * 40_000)
    with fault(head, "steps-hang"):
        generator = begin(pool, "through", SMALL | {"timeout_seconds": 600})
        controller.call("POST", PATH, {"name": "next", "dataset_path": "long.jsonl"} | SMALL)
        controller.kill()
        controller.start()
        pool.wait_beats(head, 2)
        assert controller.record("benchmarks", "through")["pid"] == generator.pid and generator.is_running()
        controller.kill()
    wait_for(lambda: not alive(generator.pid))
    controller.start()
    records = [controller.wait_state("benchmarks", name, "completed", "error") for name in ("through", "next")]
    assert [record["request_successful"] for record in records] == [3, 3]
    assert records[0]["snapshot"]["instances"][0]["subordinate_workers"] == ["b"]
    assert [worker["name"] for worker in records[0]["snapshot"]["workers"]] == ["a", "b"]

    generator = begin(pool, "orphan", ENDLESS)
    controller.call("DELETE", f"/api/v1/models/{MODEL}")
    assert "was removed" in failure(pool, "orphan")
    wait_for(lambda: not alive(generator.pid))
    controller.call("DELETE", "/api/v1/workers/a")
    wait_for(lambda: controller.get("/api/v1/workers/a").status_code == 404)
    assert controller.record("benchmarks", "through") == records[0]


@pytest.mark.slow
def test_a_worker_that_freezes_restarts_and_stops(daemons):
    pool = Pool(daemons, heartbeat_seconds=0.5, grace_seconds=600)
    controller, (worker,) = pool.controller, pool.join(a=WHOLE)
    pool.deploy()
    generator = begin(pool, "cut", ENDLESS)
    controller.call("POST", PATH, {"name": "patient"} | SMALL)
    controller.wait_state("benchmarks", "patient", "queued")

    worker.freeze()
    assert "worker a is lost" in controller.wait_state("benchmarks", "cut", "unreachable")["state_message"]
    controller.wait_state("benchmarks", "patient", "unreachable")
    worker.thaw()
    assert controller.wait_state("benchmarks", "cut", "running")["pid"] == generator.pid
    controller.wait_state("benchmarks", "patient", "queued")

    worker.kill()
    wait_for(lambda: not alive(generator.pid))
    worker.start()
    assert failure(pool, "cut") == "worker a restarted during the run"
    assert controller.wait_state("benchmarks", "patient", "completed", "error")["request_successful"] == 3

    generator = begin(pool, "last", ENDLESS)
    worker.stop()
    assert not alive(generator.pid) and failure(pool, "last") == "worker a was stopped"


@pytest.mark.slow
def test_a_worker_that_is_given_up(daemons):
    pool = Pool(daemons, **QUICK)
    (worker,) = pool.join(a=WHOLE)
    pool.deploy()
    begin(pool, "running", ENDLESS)
    pool.controller.call("POST", PATH, {"name": "waiting"} | SMALL)
    worker.kill()
    assert "worker a is lost" in failure(pool, "running") and "worker a is lost" in failure(pool, "waiting")
    reply = pool.controller.post(PATH, {"name": "late"} | SMALL)
    assert reply.status_code == 409 and "needs a running instance" in reply.text


@pytest.mark.slow
def test_the_controllers_own_worker_measures_only_its_own_instance(daemons):
    """The other replica hangs. A restart of this daemon ends the run."""
    pool = Pool(daemons)
    pool.controller.stop()
    pool.controller.arguments.remove("--no-worker")
    controller, (other,) = pool.controller.start(), pool.join(a=WHOLE)
    pool.deploy(replicas=2)
    with fault(other, "steps-hang"):
        controller.call("POST", PATH, {"name": "own", "worker": "controller"} | SMALL | {"total_requests": 8})
        assert controller.wait_state("benchmarks", "own", "completed", "error")["request_successful"] == 8
    generator = begin(pool, "cut", ENDLESS | {"worker": "controller"})
    controller.kill()
    wait_for(lambda: not alive(generator.pid))
    controller.start()
    assert failure(pool, "cut") == "worker controller restarted during the run"


@pytest.mark.slow
def test_outside_engines_that_work_hang_and_refuse(daemons, tmp_path):
    entry = {"command": [sys.executable, "-m", "tests.bench.target", "{port}", "{path}"], "allow_env": ["PASSWORD"]}
    entry |= {"env": {"PYTHONPATH": str(DATA.parent.parent)}, "overhead": "1MB"}
    daemon = daemons.start("solo", "--config", write_config(tmp_path / "gpud.toml", other=entry))
    daemon.token = (daemon.folder / "admin.token").read_text().strip()
    records = {}
    for name, timeout in (("works", 60), ("hangs", 0.5), ("refuses", 60)):
        daemon.deploy(MODEL, name=name, backend="other", env={"PASSWORD": "hunter2"}, max_context=128)
        daemon.call("POST", PATH, SMALL | {"name": name, "model": name, "timeout_seconds": timeout})
        records[name] = daemon.wait_state("benchmarks", name, "completed", "error")
    assert [record["request_successful"] for record in records.values()] == [3, None, None]
    assert "got no token" in records["hangs"]["state_message"] and "out of order" in records["refuses"]["state_message"]
    assert records["works"]["inter_token_latency_mean"] > 0, "the worker passes each token on as it comes"
    (instance,) = records["works"]["snapshot"]["instances"]
    assert (instance["backend"], instance["env"]) == ("other", ["PASSWORD"]) and "hunter2" not in json.dumps(records)
    assert str(instance["ports"][0]) in instance["command"]
