"""An outside engine's command line, environment, log and processes."""

import io
import json
import os
import signal
import socket
import sys

import psutil
import pytest

from gpud.config import Backend
from gpud.errors import Invalid
from gpud.protocol.wire import DeviceInfo, EngineTarget
from gpud.worker.external.address import EngineAddress
from gpud.worker.external.log import LONGEST_LINE, MOST_CHARACTERS, EngineLog, Secrets
from gpud.worker.external.process import EngineProcess, plan_launch
from tests.support.daemons import wait_for
from tests.support.engines import FAKE, alive

ALLOWED = ("--max-num-seqs N", "--seed N", "--eager")


def plan(parameters=(), env=None, command=("engine", "{path}"), gpus=(), port=1, **fields):
    entry = Backend(command=list(command), **{"allow_parameters": ALLOWED, "allow_env": ("A",)} | fields)
    wish = EngineTarget(
        backend="x",
        parameters=list(parameters),
        env=env or {},
        format="gguf",
        files={},
        entry="",
        restart_on_error=True,
    )
    offers = [DeviceInfo(name=f"cuda:{n}", budget_bytes=0) for n in gpus]
    return plan_launch(entry, wish, {"path": "/my models/{port}"}, offers, EngineAddress(port))


def test_only_the_entrys_own_text_is_filled():
    launch = plan(["--seed", "-1", "--eager", "--max-num-seqs={port}=x y"], {"A": "{path}"})
    assert launch.command == ["engine", "/my models/{port}", "--seed", "-1", "--eager", "--max-num-seqs", "{port}=x y"]
    assert launch.environment["A"] == "{path}"
    launch = plan(command=["engine", '{"a": {"b": {port}}}'], env={"A": "asked"})
    assert json.loads(launch.command[1]) == {"a": {"b": 1}}


@pytest.mark.parametrize(
    "parameters",
    [
        ["--host", "0.0.0.0"],
        ["--host=0.0.0.0"],
        ["--max-num", "1"],
        ["--max_num_seqs", "1"],
        ["--max-num-seqs.x", "1"],
        ["--SEED", "1"],
        ["--seed 1 --host ::"],
        ["--seed"],
        ["--seed="],
        ["--seed", "--host=::"],
        ["--seed=--host"],
        ["--seed", "-1x"],
        ["--seed", " --host"],
        ["--seed", "@flags.txt"],
        ["--seed", "1\0"],
        ["--seed", "1", "2"],
        ["--eager", "/another/model"],
        ["--eager=--host"],
        ["--"],
        [""],
    ],
)
def test_what_the_entry_does_not_allow_is_refused(parameters):
    with pytest.raises(Invalid, match="backend_parameters"):
        plan(parameters)


@pytest.mark.parametrize("env", [{"B": "secret"}, {"A=secret": ""}, {"A": "secret\0"}, {"a": "secret"}])
def test_a_refused_variable_is_named_without_its_value(env):
    with pytest.raises(Invalid, match="env: ") as caught:
        plan(env=env)
    assert "secret" not in str(caught.value)


def test_nothing_is_allowed_by_default():
    with pytest.raises(Invalid, match="allows none"):
        plan(["--eager"], allow_parameters=())


def test_an_engine_sees_only_its_own_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert plan(gpus=[1, 3]).environment["CUDA_VISIBLE_DEVICES"] == "1,3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, GPU-ab,2")
    assert plan(gpus=[0, 1]).environment["CUDA_VISIBLE_DEVICES"] == "7,GPU-ab"


def test_the_log_is_bounded_and_can_be_followed():
    log = EngineLog()
    for n in range(30_000):
        log.add(f"line {n}")
    everything = log.read()
    assert 1000 < len(everything.lines) < 30_000 and sum(map(len, everything.lines)) < MOST_CHARACTERS
    assert log.read(tail=2).lines == log.read(after=29_998).lines == ["line 29998", "line 29999"]
    assert log.read(after=everything.next).lines == log.read(tail=0).lines == []
    assert log.read(after=10**6) == everything


def test_the_log_holds_no_secret_and_no_terminal_code():
    log, values = EngineLog(), ["1", 'pass"wo\\rd', "first line\nsecond line", "pässword"]
    text = f"\x1b[31mred\x1b[0m 1\x07\n{values[1:]}\n{json.dumps(values[1:])}\n{values[2]}\n"
    log.capture(io.StringIO(text + "x" * (LONGEST_LINE - 4) + values[1] + "\nend"), Secrets(values))
    first, *middle, long, end = log.read().lines
    assert (first, long, end) == ("red 1", "[a very long line is left out]", "end")
    assert len(middle) == 4 and not [line for line in middle if "line" in line or "ss" in line]


def run(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = EngineProcess(plan(command=[*FAKE, *arguments], port=port, key_variable="FAKE_KEY"), EngineLog(), bool)

    def listening():
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    wait_for(listening)
    (reaper,) = [child for child in psutil.Process().children() if "gpud.worker.external.reaper" in child.cmdline()]
    return process, port, reaper, [child.pid for child in reaper.children(recursive=True)]


def test_closing_ends_every_descendant_even_outside_the_group():
    process, port, _, pids = run("--escape")
    assert len(pids) == 3 and process.exposed_at(port) is None
    process.close()
    assert not any(map(alive, pids))


def test_the_group_dies_with_a_killed_reaper():
    process, port, reaper, pids = run("--host", "0.0.0.0", "--stubborn")
    exposed = process.exposed_at(port)
    os.kill(reaper.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, pids)))
    process.close()
    assert (exposed, process.outcome) == ("0.0.0.0", "was killed by SIGKILL")


def test_a_missing_program_is_named():
    log = EngineLog()
    process = EngineProcess(plan(command=[f"{sys.executable}-absent"]), log, bool)
    process.close()
    assert log.read().lines == [f"cannot run {sys.executable}-absent: No such file or directory"]
