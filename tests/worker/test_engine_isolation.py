"""Only gpud reaches an outside engine, and an engine whose files hang says so."""

import contextlib
import itertools
import json
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpud.config import Backend, Settings
from gpud.device.interface import PAGE_TOKENS
from gpud.experts.budget import Budget
from gpud.http import open_connection
from gpud.protocol.wire import DeviceInfo, InstanceTarget
from gpud.worker.external.instance import EngineInstance
from gpud.worker.weights.read_watch import ReadWatch
from tests.support.daemons import wait_for
from tests.support.engines import FAKE

needs_namespaces = pytest.mark.skipif(
    subprocess.run("unshare --map-root-user --net true", shell=True, capture_output=True).returncode != 0,
    reason="this machine allows no user namespaces",
)
ON_SOCKET = [*FAKE[:-2], "--uds", "{socket}"]


@pytest.fixture
def start():
    reads, started = ReadWatch(itertools.count().__next__), []

    def start(files=lambda _: Path("model"), context=512, kv_tokens=512, **entry):
        worker = SimpleNamespace(
            settings=Settings(backends={"fake": Backend(**entry)}),
            budgets={"cpu": Budget(10, lambda: None)},
            cpu=SimpleNamespace(threads=1),
            reads=reads,
            on_change=lambda: None,
        )
        model = SimpleNamespace(id=1, name="m", engine=SimpleNamespace(backend="fake", parameters=[], env={}))
        sizes = {"context": context, "kv_pages": kv_tokens // PAGE_TOKENS, "step_tokens": 1, "claim_bytes": 1}
        instance = EngineInstance(
            model, InstanceTarget(id=1, name="m-0", attempt=0, device="cpu", **sizes), worker, None
        )
        instance.start(SimpleNamespace(path=files), {"cpu": DeviceInfo(name="cpu", budget_bytes=10)})
        started.append(instance)
        return instance

    start.reads = reads
    yield start
    for instance in started:
        instance.stop()
        instance.ended.wait()


def settled(instance):
    wait_for(lambda: instance.report().state != "starting")
    return instance.report()


def post(endpoint, **body):
    connection = open_connection(endpoint.address, 60)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return contextlib.closing(connection.getresponse())


@pytest.mark.parametrize(
    "entry",
    [
        {"command": ON_SOCKET},
        pytest.param({"command": FAKE}, marks=needs_namespaces),
        pytest.param({"command": FAKE, "key_variable": "VLLM_API_KEY"}, marks=needs_namespaces),
    ],
    ids=["socket", "no key", "partial key"],
)
def test_an_engine_that_no_key_guards_has_no_port_on_the_machine(start, tmp_path, entry):
    instance = start(**entry, version_route="/version")
    report = settled(instance)
    assert (report.state, report.version) == ("running", "1.2.3"), report.message
    with instance.serve() as endpoint:
        folder = Path(endpoint.address).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        with post(endpoint, prompt="x" * 10**6) as reply:
            facts = json.load(reply)
        assert facts["request"] == {"prompt": "x" * 10**6}
        if report.port:
            with socket.socket() as neighbour, pytest.raises(ConnectionRefusedError):
                neighbour.connect(("127.0.0.1", report.port))
        with post(endpoint, stream=True, until=str(tmp_path / "never")) as reply:
            assert reply.readline() == b": a comment\r\n"
        wait_for(lambda: "the client has left" in instance.log.read().lines)
    instance.stop()
    wait_for(lambda: not folder.exists())


def test_an_entry_can_ask_for_the_machines_network(start):
    report = settled(start(command=FAKE, private_network=False))
    socket.create_connection(("127.0.0.1", report.port)).close()


@needs_namespaces
def test_where_namespaces_are_forbidden_the_engine_is_not_started(start, tmp_path, monkeypatch):
    """The reaper runs in a user namespace of this test's, which allows no network namespace below it."""
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nexec unshare --map-root-user sh -c '{forbid}' - '{sys.executable}' \"$@\"\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    instance = start(command=FAKE)
    report = settled(instance)
    assert report.state == "error" and "a network of its own" in report.message
    assert "private_network = false" in report.message
    assert not [line for line in instance.log.read().lines if line.startswith("starting with")]


@pytest.mark.parametrize(
    ("context", "kv_tokens", "told"), [(512, 2560, "5 2560"), (300, 1216, "2 600"), (32, 32, "1 32")]
)
def test_the_slots_fit_the_claimed_cache(start, context, kv_tokens, told):
    instance = start(
        command=["false", "{path} {socket}", "{slots} {slots_context}"], context=context, kv_tokens=kv_tokens
    )
    assert wait_for(lambda: instance.report().command)[-1] == told


def test_files_that_hang_fail_the_instance_and_its_next_tries_until_they_move(start):
    released = threading.Event()
    first = start(lambda _: released.wait(), command=ON_SOCKET)
    try:
        wait_for(lambda: [start.reads.look() for _ in range(70)] and first.report().state == "error")
        assert "fetching its files has stood still" in first.report().message
        first.stop()
        second = start(command=ON_SOCKET)
        wait_for(second.ended.is_set)
        assert second.report().message == first.report().message
    finally:
        released.set()
    wait_for(lambda: start.reads.look() or not start.reads.hung)
    assert settled(start(command=ON_SOCKET)).state == "running"
