"""Real daemons with `channel = "ucx"`, on shared memory and on TCP."""

import re
import sys

import psutil
import pytest

from tests.support.cluster import ALL, GREEDY, HEAD, MODEL, PATIENT, Pool, Traffic, metric
from tests.support.daemons import wait_for

pytestmark = pytest.mark.slow


def upgrades(caller, name):
    return caller.log.count(f"calling worker {name} through UCX")


@pytest.mark.parametrize(("allowed", "chosen"), [("sm,tcp", "/memory"), ("tcp", "tcp/")], ids=["memory", "tcp"])
def test_answers_outlast_workers_that_are_killed_or_frozen_and_a_controller_that_restarts(daemons, allowed, chosen):
    pool, ucx = (
        Pool(daemons, **PATIENT),
        {"channel": "ucx", "env": {"UCX_TLS": allowed, "UCX_LOG_LEVEL": "info", "UCX_LOG_FILE": "stderr"}},
    )
    head, *holders = pool.join(head=HEAD | ucx, a=ALL | ucx, b=ALL | ucx)
    pool.deploy(expert_copies=2)
    pool.wait_copies(2)
    wait_for(lambda: upgrades(head, "a") and upgrades(head, "b"), explain=lambda: head.log)
    with Traffic.greedy(head) as traffic:
        for victim, strike, heal in zip(holders, ("freeze", "kill"), ("thaw", "start"), strict=True):
            before = upgrades(head, victim.name)
            traffic.flows()
            getattr(victim, strike)()
            traffic.flows()
            getattr(victim, heal)()
            pool.controller.wait_state("workers", victim.name, "ready")
            pool.wait_copies(2)
            if strike == "kill":
                wait_for(lambda: upgrades(head, victim.name) > before, explain=lambda: head.log)  # noqa: B023
        assert metric(head, "gpud_expert_failovers_total") >= 1

        before = upgrades(head, "a")
        pool.controller.kill()
        wait_for(lambda: "no exchange with the controller" in head.log)
        pool.controller.start()
        wait_for(lambda: upgrades(head, "a") > before, explain=lambda: head.log)
        traffic.flows()
    assert chosen in re.findall(r"tag\(.*?\)", head.log)[0]
    head.kill()
    assert [holder.stop() for holder in holders] == [0, 0]


def test_workers_with_and_without_ucx_serve_together_and_status_shows_which_has_it(daemons):
    pool = Pool(daemons, **PATIENT)
    head, holder, _ = pool.join(head=HEAD | {"channel": "ucx"}, a=ALL | {"channel": "ucx"}, b=ALL)
    pool.deploy(expert_copies=2)
    wait_for(lambda: upgrades(head, "a"), explain=lambda: head.log)
    head.check_greedy(MODEL, GREEDY)
    rows = [line.split() for line in pool.controller.cli("status").stdout.splitlines()[1:4]]
    assert {row[0]: row[4] for row in rows} == {"head": "ucx", "a": "ucx", "b": "zeromq"}
    process = psutil.Process(holder.process.pid)
    wait_for(lambda: process.cpu_percent(0.5) < 10, 60)  # it sleeps between calls
    holder.kill()
    head.check_greedy(MODEL, GREEDY)
    assert not upgrades(head, "b")


def test_a_worker_without_the_extra_says_what_to_install(daemons):
    code = "import sys; sys.modules['ucxx'] = None; from gpud.cli import main; main()"
    worker = daemons.new("solo", launcher=(sys.executable, "-c", code), channel="ucx").launch()
    assert worker.process.wait(300) != 0
    assert 'pip install "gpud[ucx]"' in worker.log and not worker.tracebacks
