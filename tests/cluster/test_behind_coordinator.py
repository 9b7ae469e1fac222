"""No change cuts a stream that passes through a coordinator. A fake engine holds each stream open until told."""

from types import SimpleNamespace

import pytest
import requests

from tests.support.cluster import PATIENT, Traffic
from tests.support.coordinator import MotorServer, unreadable_metrics
from tests.support.daemons import Daemons, wait_for
from tests.support.engines import FAKE, write_config, write_gguf

pytestmark = pytest.mark.slow
MODEL_PATH = "/api/v1/models/m"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("behind")
    entry = {"command": FAKE, "key_variable": "FAKE_KEY", "overhead": "1MB"}
    config = write_config(folder / "worker.toml", fake=entry)
    with Daemons(folder) as daemons, MotorServer(later=True) as motor:
        table = f'[[coordinators]]\nurl = "{motor.url}"\nallow_from = ["127.0.0.1"]\nset_seconds = 0.5\n'
        (folder / "main.toml").write_text(config.read_text() + table)
        options = {"devices": "cpu=1GiB", "labels": "room=cold aisle"}
        main = daemons.start("main", "--config", folder / "main.toml", drain_seconds=600, **options | PATIENT)
        token = main.folder / "join.token"
        daemons.start("other", "--config", config, "--join", main.url, "--token-file", token, **options)
        main.token = (main.folder / "admin.token").read_text().strip()
        yield SimpleNamespace(main=main, motor=motor, gguf=write_gguf(folder / "tiny.gguf"))


@pytest.fixture
def pool(shared, tmp_path):
    """With two replicas, each of which has two streams open."""
    main, motor, gate = shared.main, shared.motor, tmp_path / "gate"
    main.deploy(shared.gguf, name="m", backend="fake", replicas=2)
    wait_for(lambda: len(set(motor.ports().values())) == 2)
    streams = [ask(motor, stream=True, until=str(gate)) for _ in range(4)]

    def finish():
        gate.touch()
        assert [whole(stream) for stream in streams] == [True] * 4

    yield SimpleNamespace(**vars(shared), finish=finish, first=set(motor.active))
    gate.touch()
    main.request("DELETE", MODEL_PATH)
    wait_for(lambda: not motor.active)
    main.call("PATCH", "/api/v1/workers/main", {"maintenance": False})


def ask(motor, **fields):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{motor.url}/v1/completions", json={"model": "m", **fields}, stream=True, timeout=300)


def whole(reply):
    return reply.ok and reply.text.count('"content"') == 3 and reply.text.endswith("data: [DONE]\n\n")


def await_two_sets(motor):
    """By then the coordinator has been told whatever it was going to be told."""
    before = len(motor.heard)
    wait_for(lambda: [event for event, _, _ in motor.heard[before:]].count("set") >= 2)


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (("PATCH", MODEL_PATH, {"replicas": 1}), 1),
        (("PATCH", MODEL_PATH, {"max_context": 256}), 0),
        (("POST", "/api/v1/workers/main/drain"), 1),
    ],
    ids=["scale down", "replace", "drain"],
)
def test_open_streams_finish_and_new_ones_neither_fail_nor_keep_the_instance(pool, change, left):
    def another():
        assert whole(ask(pool.motor, stream=True)) and ask(pool.motor).ok

    with Traffic(another, 3):
        pool.main.call(*change)
        wait_for(lambda: "paused" in [instance["state"] for instance in pool.main.items("instances")])
        await_two_sets(pool.motor)
        assert pool.first <= pool.motor.active.keys()
        pool.finish()
        wait_for(lambda: len(pool.first & pool.motor.active.keys()) == left)


@pytest.mark.parametrize(
    "change", [("DELETE", MODEL_PATH), ("PATCH", MODEL_PATH, {"replicas": 0})], ids=["remove", "stop"]
)
def test_the_last_instances_finish_their_streams_too(pool, change):
    pool.main.call(*change)
    await_two_sets(pool.motor)
    pool.finish()
    wait_for(lambda: not pool.motor.active)


def test_a_coordinator_gets_no_metric_with_a_users_text(pool):
    wait_for(lambda: "cold aisle" in pool.main.get("/metrics").text)
    text = pool.main.get("/metrics", headers={"Authorization": None}).text
    assert "gpud_requests_total{" in text and unreadable_metrics(text) == []
