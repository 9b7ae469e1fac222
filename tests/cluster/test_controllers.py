"""Several controllers, as real daemons on a real etcd."""

import os
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import ALL, FORWARD, GREEDY, HEAD, MODEL, PATIENT, Traffic, fault, metric
from tests.support.controllers import SharedPool
from tests.support.coordinator import MotorServer
from tests.support.daemons import CHECKPOINTS, gpud, wait_for
from tests.support.etcd import EtcdCluster

pytestmark = pytest.mark.slow


@pytest.fixture
def etcd(tmp_path):
    with EtcdCluster(tmp_path) as cluster:
        yield cluster


def create(controller, name):
    """As a client would that heeds a 503. On a busy machine the lease can end at any time."""
    path = f"/api/v1/clusters/{name}"
    wait_for(lambda: controller.post("/api/v1/clusters", {"name": name}).ok or controller.get(path).ok)
    return controller.record("clusters", name)["id"]


def make_leader(pool, wanted):
    """Returns the other controller."""
    (other,) = (controller for controller in pool.controllers.values() if controller is not wanted)
    if pool.leader(wanted) is not wanted:
        other.stop()
        wait_for(lambda: pool.leader(wanted) is wanted)
        other.start()
    return other


def test_the_pool_outlives_its_leader_a_stale_one_and_etcd(daemons, etcd, tmp_path):
    with MotorServer() as motor:
        pool = SharedPool(daemons, etcd, "--coordinator", motor.url, **PATIENT)
        first, second = pool.controllers.values()
        pool.controller = second
        pool.deploy("pending", source=shutil.copytree(CHECKPOINTS / MODEL, tmp_path / MODEL))
        wait_for(lambda: "hashed its weights" in first.log + second.log)
        with fault(first, "lacks-files"), fault(second, "lacks-files"):  # so the leader has to borrow them
            head, holder = pool.join(head=HEAD, holder=ALL)  # which are told of the second controller alone
            pool.wait_model("ready")
        instances, ids = pool.instances(), [create(first, "a"), create(second, "b")]
        key = {"Authorization": f"Bearer {second.call('POST', '/api/v1/keys', {'name': 'k'})['key']}"}
        assert second.get("/v1/models", headers=key).ok

        # The leader is killed, and the other lacks the model's files.
        make_leader(pool, first)
        shutil.rmtree(tmp_path / MODEL)
        with Traffic.greedy(second), Traffic.greedy(head), Traffic.forward(second):
            first.kill()
            ids.append(create(second, "c"))
            pool.wait_beats(head, 2)
            pool.wait_model("ready")
        assert pool.leader() is second and pool.instances() == instances
        assert second.get("/v1/models", headers=key).ok
        motor.restart()
        wait_for(lambda: motor.active.keys() == instances.keys())
        pool.join(spare=ALL)
        second.call("PATCH", f"/api/v1/models/{MODEL}", {"expert_copies": 2})
        pool.wait_copies(2)

        # The leader freezes with a write in its socket, and wakes up deposed.
        first.start()
        make_leader(pool, second)
        pool.controller = first
        with Traffic.greedy(first), ThreadPoolExecutor() as threads:
            second.freeze()
            os.waitpid(second.process.pid, os.WUNTRACED)  # its threads run on until one has taken the signal
            late = threads.submit(create, second, "late")
            ids.append(create(first, "d"))
            first.call("DELETE", "/api/v1/keys/k")
            second.thaw()
            ids.append(late.result())
        wait_for(lambda: "no longer leads" in second.log)
        wait_for(lambda: second.get("/v1/models", headers=key).status_code == 401)
        assert ids == sorted(set(ids))
        for controller in (first, second):
            assert [record["id"] for record in controller.items("clusters") if record["name"] != "default"] == ids

        # etcd dies.
        pool.wait_model("ready")
        make_leader(pool, first)
        with Traffic.greedy(second), Traffic.forward(second):
            etcd.kill()
            for controller in (first, second):
                wait_for(lambda asked=controller: metric(asked, "gpud_etcd_up") == 0)
                reply = controller.post("/api/v1/clusters", {"name": "refused"})
                assert reply.status_code == 503 and "nothing was changed, since etcd is unavailable" in reply.text
                assert etcd.urls in reply.text and controller.record("models", MODEL)["state"] == "ready"
            etcd.start()
            assert create(second, "e") > ids[-1]
        assert first.get("/api/v1/clusters/refused").status_code == 404 and pool.instances() == instances

    assert holder.log.count("experts (") == head.log.count(" runs on ") == 1
    assert not [entry for daemon in daemons.all for entry in daemon.tracebacks]
    stored = b"".join(etcd.contents().values())
    secrets = [pool.token_file(role).read_bytes().strip() for role in ("admin", "join", "scrape")]
    assert not any(text in stored for text in [*secrets, MODEL.encode(), b"PRIVATE KEY", b"127.0.0.1"])


def test_a_controller_becomes_the_first_of_several_and_another_goes_back(daemons, etcd, tmp_path):
    """With tokens off and a worker in each daemon, as on a laptop."""
    first = daemons.start("first", **PATIENT)
    first.deploy(MODEL, max_context=128)
    ids = [create(first, "alone")]
    first.stop()

    first.arguments = ["--etcd", etcd.urls]
    first.start()
    second = daemons.start("second", "--etcd", etcd.urls, "--model", CHECKPOINTS / MODEL, **PATIENT)
    assert (second.folder / "join.token").read_text() == (first.folder / "join.token").read_text()
    second.wait_state("models", MODEL, "ready")
    second.check_greedy(MODEL, GREEDY)
    second.check_forward(MODEL, FORWARD)
    wait_for(lambda: [row["requests"] for row in second.items("usage")] == [2], explain=lambda: second.items("usage"))
    assert {worker["name"] for worker in second.items("workers")} == {"first", "second"}
    assert re.search(f"^{first.url} +(leader|standby)", second.cli("status").stdout, re.MULTILINE)
    assert second.cli("backup", tmp_path / "backup.tar").returncode == 0
    with tarfile.open(tmp_path / "backup.tar") as archive:
        assert "gpud.db" in archive.getnames()

    # The first stops, and so misses what comes next.
    assert first.stop() == 0
    ids.append(create(second, "shared"))
    second.wait_state("models", MODEL, "ready")
    second.check_greedy(MODEL, GREEDY)
    assert second.stop() == 0
    first.arguments = []
    first.start()
    assert [record["id"] for record in first.items("clusters") if record["name"] != "default"] == ids
    first.wait_state("models", MODEL, "ready")
    first.check_greedy(MODEL, GREEDY)

    refused = gpud("serve", "--data-dir", second.folder, "--listen", "127.0.0.1:0", "--etcd", etcd.urls)
    assert refused.returncode == 1 and "has gone back to a single controller" in refused.stderr
    assert not [entry for daemon in daemons.all for entry in daemon.tracebacks]
