import json
import os
import re
import socket

import pytest
from click.testing import CliRunner

from gpud.cli import main
from tests.support.daemons import CHECKPOINTS, DEVICE, gpud

MIXTRAL = CHECKPOINTS / "mixtral"
EXPERT_BYTES = 3 * 64 * 112 * 2


def invoke(*arguments, stdin="", **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, environment, catch_exceptions=False)


@pytest.fixture
def run(daemon):
    return lambda *arguments, **options: invoke(*arguments, GPUD_URL=daemon.url, GPUD_TOKEN=None, **options)


def test_inspect():
    facts = json.loads(invoke("inspect", MIXTRAL, "--json").stdout)
    wanted = {"family": "mixtral", "layout": "per expert", "experts": 16, "expert_bytes": 16 * EXPERT_BYTES}
    assert wanted.items() <= facts.items()
    assert "layout             fused\n" in invoke("inspect", CHECKPOINTS / "granitemoe").stdout


def test_deploy_status_chat_and_remove(daemon, run):
    assert "No model is deployed" in run("status").stdout
    (portion,) = json.loads(run("deploy", MIXTRAL, "--dry-run", "--json").stdout)["devices"]
    assert (portion["device"], portion["expert_bytes"], portion["instances"]) == (DEVICE, 16 * EXPERT_BYTES, 1)
    printed = " ".join(run("deploy", MIXTRAL, "--dry-run").stdout.split())
    assert f"solo {DEVICE} 16 688.1 kB 1" in printed
    assert re.search(rf"one stream [\d,]+ overhead \(\d+% of a step\), most of it on solo/{DEVICE} 8 streams", printed)
    assert daemon.items("models") == []

    assert run("deploy", os.path.relpath(MIXTRAL), "--name", "m", "--max-context", 100).stdout == "m is ready\n"
    rows = [" ".join(line.split()) for line in run("status").stdout.splitlines()]
    assert {"m ready 1/1 16 loaded", f"m-0 running solo {DEVICE} 100 0"} <= set(rows)
    assert json.loads(run("status", "--json").stdout)["models"][0]["source"] == str(MIXTRAL)

    messages = [{"role": "system", "content": "Hush"}, {"role": "user", "content": "Hello there"}]
    reply = daemon.call("POST", "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
    chat = ("chat", "--system", "Hush", "--temperature", 0, "--max-tokens", 12)
    for result in (run(*chat, "Hello", "there"), run(*chat, "m", "Hello there"), run(*chat, stdin="Hello there\n")):
        assert result.stdout == reply["choices"][0]["message"]["content"] + "\n"
    assert "context is 100 tokens" in run("chat", "x" * 100).stderr

    assert "already exists. `gpud scale` changes it" in run("deploy", MIXTRAL, "--name", "m").stderr
    assert run("scale", "m", "--expert-copies", 2).stdout.startswith("m is degraded: 16 experts have fewer than 2")
    assert run("scale", "m", "--replicas", 0).stdout == "m is stopped\n"
    assert [(model["replicas"], model["expert_copies"]) for model in daemon.items("models")] == [(0, 2)]

    assert run("remove", "m").stdout == "Removed m.\n"
    assert daemon.items("models") == daemon.items("instances") == []


def test_a_model_that_does_not_fit_says_so(run):
    for extra in (["--dry-run"], []):
        result = run("deploy", MIXTRAL, "--kv-cache-bytes", "5GB", *extra)
        assert result.exit_code == 1 and "does not fit" in result.stderr
    assert "gpud remove mixtral" in result.stderr and run("remove", "mixtral").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", CHECKPOINTS / "bitsandbytes"], "'bitsandbytes'"),
        (["deploy", CHECKPOINTS / "bitsandbytes"], "'bitsandbytes'"),
        (["deploy", MIXTRAL, "--selector", "rack"], "LABEL=VALUE"),
        (["deploy", MIXTRAL, "--replicas", "-1"], "replicas"),
        (["remove", "absent"], "absent"),
        (["remove", ".."], "not a name"),
        (["chat"], "no message"),
        (["chat", "--model", "absent", "Hello"], "absent"),
        (["scale", "absent"], "give --replicas"),
        (["scale", "absent", "--replicas", 1], "absent"),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(run, arguments, cause):
    result = run(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1) and cause in result.stderr


def test_a_bad_setting_is_logged_as_an_error():
    result = gpud("serve", "--device", "tpu")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "ERROR devices: 'tpu' is not a device" in result.stderr


def test_a_folder_that_only_the_command_can_see_is_explained(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os.path, "abspath", str)  # so that it means another folder to the daemon
    (tmp_path / "only here").mkdir()
    assert "no such folder for the controller. It may be on another machine" in run("deploy", "./only here").stderr
    assert run("deploy", "./nowhere").stderr.endswith("no such folder\n")


def test_without_a_daemon_a_command_says_how_to_start_one():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = gpud("status", GPUD_URL=f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert result.returncode == 1 and "Connection refused. Start a daemon with `gpud serve`" in result.stderr


def test_commands_start_without_the_slow_libraries():
    """`serve` also sets OPENBLAS_NUM_THREADS, which NumPy reads as it loads."""
    done = gpud("--version", PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gpud.cli.serve" in loaded and not loaded & {"numpy", "rich", "flask"}
