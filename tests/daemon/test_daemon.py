"""One daemon's life: starting, stopping, and coming back."""

import json
import re
import socket
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from gpud.config import Backend, Coordinator, Settings, load_settings
from tests.support.cluster import GREEDY, MODEL
from tests.support.daemons import CHECKPOINTS, expected, wait_for

EXAMPLE = Path(__file__).parents[2] / "conf" / "gpud.toml"


def failure(daemon):
    assert daemon.launch().process.wait(60) == 1
    assert not daemon.tracebacks
    return daemon.log


def test_what_was_deployed_comes_back_after_a_kill_and_after_a_stop(daemons):
    daemon = daemons.start("solo", "--model", CHECKPOINTS / MODEL)
    daemon.deploy("olmoe")
    daemon.wait_state("models", MODEL, "ready")
    wait_for(lambda: "loaded 16 experts (294.9 kB) in " in daemon.log)
    ids = [instance["id"] for instance in daemon.items("instances")]
    for end in (daemon.kill, daemon.stop):
        end()
        daemon.start()
        for model in (MODEL, "olmoe"):
            daemon.wait_state("models", model, "ready")
            daemon.check_greedy(model, expected(model)["greedy"])
        assert [instance["id"] for instance in daemon.items("instances")] == ids

    body = {"model": MODEL, "prompt": "a", "max_tokens": 4000, "n": 128, "ignore_eos": True, "stream": True}
    with daemon.post("/v1/completions", body, stream=True) as stream:
        daemon.process.terminate()
        wait_for(lambda: "a second signal stops at once" in daemon.log)
        daemon.process.terminate()
        *_, last, _ = filter(None, stream.iter_lines())
    assert "is stopping" in json.loads(last[6:])["error"]["message"]
    assert daemon.process.wait(30) == 0


def test_numba_is_not_loaded_before_a_model_needs_it():
    """It would nearly double an idle daemon's memory."""
    subprocess.run(
        [sys.executable, "-c", "import sys, gpud.daemon.service; assert 'numba' not in sys.modules"], check=True
    )


def test_a_start_that_cannot_work_names_the_cause(daemons):
    first = daemons.start()
    assert "is in use by another gpud" in failure(daemons.new("solo"))
    assert "Address already in use" in failure(daemons.new("port", listen=first.settings["listen"]))
    assert "'bitsandbytes' is not supported" in failure(
        daemons.new("bitsandbytes", "--model", CHECKPOINTS / "bitsandbytes")
    )
    assert first.get("/healthz").ok
    first.stop()
    with closing(sqlite3.connect(first.folder / "gpud.db")) as db, db:
        db.execute("INSERT INTO _sqlite_migrations (migration_set, name, applied_at) VALUES ('gpud', '999_later', '')")
    assert "written by a newer gpud" in failure(first)


def test_a_missing_gpu_shows_as_failed_and_the_rest_serves(daemons):
    daemon = daemons.start(devices="cuda:99,cpu=64MiB")
    gpu, cpu = daemon.record("workers", "solo")["devices"]
    assert (gpu["state"], cpu["state"], cpu["budget_bytes"]) == ("failed", "ready", 64 * 2**20)
    assert gpu["state_message"]
    daemon.deploy(MODEL, speculation="off")  # wrong drafts are routed too
    daemon.check_greedy(MODEL, GREEDY)

    def routed():
        return sum(expert["tokens"] for expert in daemon.call("GET", f"/api/v1/models/{MODEL}/experts")["experts"])

    # Two experts for each token in each of two layers, but the last layer skips all of a prompt but its end.
    steps = len(GREEDY["token_ids"])
    wait_for(lambda: routed() == 2 * (len(GREEDY["prompt"]) - 1 + 2 * steps), explain=routed)


def test_ipv6_loopback(daemons):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    daemon = daemons.start(listen="[::1]:0")
    daemon.deploy(MODEL)
    daemon.check_forward(MODEL, expected(MODEL)["forward"])


def test_the_example_config_has_every_setting_at_its_default(tmp_path):
    lines = [line.removeprefix("#") for line in EXAMPLE.read_text().splitlines() if not re.match(r"# \S", line)]
    (path := tmp_path / "all.toml").write_text("\n".join(lines))
    assert tomllib.loads(path.read_text()).keys() == set(Settings.__struct_fields__)
    settings = load_settings(str(path), {}, {})
    for name in set(Settings.__struct_fields__) - {"name", "coordinators", "backends"}:
        assert getattr(settings, name) == getattr(Settings(), name), name
    assert tomllib.loads(path.read_text())["coordinators"][0].keys() == set(Coordinator.__struct_fields__)
    assert settings.coordinators == [Coordinator(url=settings.coordinators[0].url)]
    assert list(settings.backends) == ["llama.cpp", "vllm", "sglang"]
    assert tomllib.loads(path.read_text())["backends"]["llama.cpp"].keys() == set(Backend.__struct_fields__)
