"""The controller stops, stalls and is crowded, and the workers serve on."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import ALL, FORWARD, GREEDY, HEAD, MODEL, PATIENT, QUICK, WHOLE, Pool, Traffic, fault, metric
from tests.support.coordinator import MotorServer
from tests.support.daemons import CHECKPOINTS, wait_for

pytestmark = pytest.mark.slow

ABSENCE = 1.5 * (QUICK["missed_heartbeats"] * QUICK["heartbeat_seconds"] + QUICK["grace_seconds"])


def test_nothing_is_deleted_or_reloaded_when_the_controller_is_away(daemons):
    pool = Pool(daemons, **QUICK)
    controller, (head, holder) = pool.controller, pool.join(head=HEAD, a=ALL)
    pool.deploy()
    instances = pool.instances()
    with Traffic.greedy(head):
        for leave, come_back in ((controller.kill, controller.start), (controller.freeze, controller.thaw)):
            leave()
            time.sleep(ABSENCE)
            come_back()
            pool.wait_beats(head, 3)
            pool.wait_model("ready")
            assert pool.instances() == instances
    assert holder.log.count("experts (") == head.log.count(" runs on ") == 1
    assert head.log.count("no exchange") <= 6  # neither a busy loop nor a flood

    # A worker even restarts without the controller, on its stored target and cached weights.
    controller.kill()
    head.kill()
    head.start()
    wait_for(lambda: head.post("/v1/completions", {"prompt": "a", "max_tokens": 1}).ok)
    holder.kill()
    holder.settings["channel_port"] = re.findall(r"tcp://[^:]+:(\d+)", (head.folder / "target.json").read_text())[0]
    holder.start()
    head.check_greedy(MODEL, GREEDY)


@pytest.mark.parametrize("require_token", [True, False])
def test_a_worker_that_has_no_target_yet_asks_callers_to_try_again(daemons, require_token):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        worker = daemons.new("early", "--join", url, require_token=require_token).launch()
        wait_for(lambda: "listens on" in worker.log)
        worker.url, worker.token = (worker.folder / "url").read_text().strip(), "one that the controller may know"
        for reply in (worker.post("/v1/completions", {"model": MODEL, "prompt": "a"}), worker.get("/v1/models")):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
            assert "has not joined" in reply.text


def test_the_wall_clock_decides_nothing(daemons):
    pool = Pool(daemons, **PATIENT)
    (worker,) = pool.join(a=WHOLE)
    pool.deploy()
    wait_for(lambda: f"{MODEL} is ready" in pool.controller.log)
    log = pool.controller.log
    for daemon in (pool.controller, worker):
        for shift in ("clock-ahead", "clock-behind"):
            with fault(daemon, shift):
                pool.wait_beats(worker, 3)
                assert pool.controller.record("models", MODEL)["state"] == "ready"
    assert pool.controller.log == log


def test_heartbeats_writes_and_scrapes_together(daemons):
    pool = Pool(daemons, heartbeat_seconds=0.05, missed_heartbeats=200)
    pool.join(a=ALL, b=ALL)

    def work(n):
        call = pool.controller.call
        call("POST", "/api/v1/clusters", {"name": f"c{n}"})
        call("PATCH", "/api/v1/workers/a", {"labels": {"turn": str(n)}})
        call("POST", "/api/v1/models", {"source": str(CHECKPOINTS / MODEL), "name": f"m{n}", "backend": "experts"})
        assert pool.controller.get("/metrics").ok
        call("DELETE", f"/api/v1/models/m{n}")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(40)))
    assert len(pool.controller.items("clusters")) == 41
    assert "ERROR" not in pool.controller.log


def test_the_queue_for_a_dead_coordinator_stays_short(daemons):
    with MotorServer() as motor:
        daemon = daemons.start("solo", "--coordinator", motor.url)
        daemon.deploy(MODEL)
        wait_for(motor.ports)
        motor.status = 503
        for number in range(12):
            daemon.call("DELETE", f"/api/v1/instances/{MODEL}-{number}")
            last = daemon.wait_state("instances", f"{MODEL}-{number + 1}", "running")
            assert metric(daemon, "gpud_coordinator_queue_depth") <= 3
        motor.status = 200
        wait_for(lambda: motor.active.keys() == {last["id"]})


def test_memory_threads_and_descriptors_return_after_deploys_and_partitions(daemons):
    pool = Pool(daemons, **QUICK)
    head, holder, _ = pool.join(head=HEAD, a=ALL, b=ALL)
    processes = [psutil.Process(daemon.process.pid) for daemon in daemons.all]

    def cycle(times):
        for n in range(times):
            pool.deploy(expert_copies=2)
            if n % 50 == 0:
                with Traffic.greedy(pool.controller):
                    holder.freeze()
                    pool.wait_model("degraded")
                    holder.thaw()
                    pool.wait_model("ready")
            pool.controller.check_greedy(MODEL, GREEDY)
            pool.controller.check_forward(MODEL, FORWARD)
            pool.controller.call("DELETE", f"/api/v1/models/{MODEL}")
        wait_for(lambda: not any(worker["devices"][0]["used_bytes"] for worker in pool.controller.items("workers")))

    def usage():
        return [(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()) for process in processes]

    def returned():
        # The pools of loaders and probes start their threads on demand, and keep them.
        return all(
            now[0] <= then[0] + 16 and now[1] <= then[1] + 16 and now[2] <= then[2] + 8
            for now, then in zip(usage(), before, strict=True)
        )

    cycle(10)
    before = usage()
    cycle(100)
    wait_for(returned, 20, lambda: f"{before}\n{usage()}")
    assert not list(head.folder.glob("checkpoints/*"))
