"""What an eavesdropper on the switch learns, with the released commands and default settings."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpud.checkpoint.extent import Extent
from gpud.checkpoint.manifest import read_manifest
from gpud.tokens import lookup_hash
from tests.support import unencrypted
from tests.support.cluster import ALL, FORWARD, GREEDY, HEAD, MODEL, Pool, metric
from tests.support.daemons import CHECKPOINTS, Daemons, clean_environment, wait_for
from tests.support.engines import FAKE, write_config, write_gguf
from tests.support.namespaces import SWITCH, Recording, run_on_switch

HOSTS = ("head", "a", "b")
PROMPT = "the-private-prompt"
CLIENT = """
import gpud, json, sys
{preamble}
case = json.load(sys.stdin)
with gpud.ExpertClient("{model}", "http://{controller}:8620") as client:
    client.forward(case["layer"], case["hidden_states"], case["topk_ids"], case["topk_weights"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["encrypted", "control"])
def test_a_recording_holds_no_token_key_or_prompt_unless_encryption_is_taken_out(tmp_path, mode):
    run_on_switch(__name__, HOSTS, tmp_path, mode)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found == dict.fromkeys(found, mode == "control")


def scenario(prefix, folder, mode):
    """The controller is on the switch, as is this process, whose own calls to it so pass no port."""
    folder, recording = Path(folder), Recording()
    gpud = (sys.executable, "-m", "gpud") if mode == "encrypted" else (sys.executable, unencrypted.__file__)
    settings = {} if mode == "encrypted" else {"encrypt_channel": False}
    entry = {"command": FAKE, "key_variable": "FAKE_KEY", "overhead": "1MB"}
    with Daemons(folder) as daemons:
        pool = Pool(daemons, launcher=gpud, listen="0.0.0.0:8620", **settings)
        controller = pool.controller
        controller.url, controller.token = f"http://{SWITCH}:8620", read(controller, "admin.token")
        key = controller.call("POST", "/api/v1/keys", {"name": "app"})["key"]
        rooms = {"head": dict(HEAD), "a": dict(ALL), "b": ALL | {"proxy_mode": "tunnel"}}
        for n, host in enumerate(HOSTS, 2):
            rooms[host] |= settings | {"listen": f"10.86.20.{n}:8620", "launcher": (*on(prefix, host), *gpud)}
        head, a, b = pool.join("--token-file", controller.folder / "join.token", **rooms)

        pool.deploy()
        controller.call("PATCH", f"/api/v1/models/{MODEL}", {"expert_copies": 2})
        pool.wait_copies(2)
        controller.check_greedy(MODEL, GREEDY)
        controller.check_forward(MODEL, FORWARD)
        assert controller.get("/metrics/proxy/b").ok
        for worker in (head, a, b):
            worker.url, worker.token = worker.url.replace("http:", "https:"), controller.token
            worker.request = verifying(worker.request, controller.folder / "ca.pem")
        assert sum(metric(worker, "gpud_weight_fetch_bytes_total", source="worker") for worker in (a, b)) > 0
        wait_for(lambda: a.post("/v1/completions", {"model": MODEL, "prompt": "a", "max_tokens": 1}).ok)
        run_benchmark(controller)
        preamble = "from tests.support.unencrypted import take_out_tls; take_out_tls()" if mode == "control" else ""
        subprocess.run(
            [
                *on(prefix, "head"),
                sys.executable,
                "-c",
                CLIENT.format(preamble=preamble, model=MODEL, controller=SWITCH),
            ],
            input=json.dumps(FORWARD).encode(),
            env=clean_environment(GPUD_TOKEN=key),
            check=True,
        )

        room = {"devices": "cpu=1GB", "listen": "10.86.20.4:8630", "launcher": b.launcher}
        config = write_config(folder / "gpud.toml", fake=entry)
        pool.join("--token-file", controller.folder / "join.token", "--config", config, c=room | settings)
        controller.deploy(write_gguf(folder / "tiny.gguf"), backend="fake")
        controller.call("POST", "/v1/completions", {"model": "tiny", "prompt": PROMPT, "act": "say"})
        (instance,) = (record["name"] for record in controller.items("instances") if record["model"] == "tiny")
        wait_for(lambda: PROMPT in controller.get(f"/api/v1/instances/{instance}/logs").text)
    recorded = recording.finish()
    found = {name: bool(re.search(pattern, recorded)) for name, pattern in secrets_of(pool, key).items()}
    (folder / "found.json").write_text(json.dumps(found))


def secrets_of(pool, key):
    """As patterns. Each crosses the network in the scenario."""
    controller, head = pool.controller, pool.workers["head"]
    with contextlib.closing(sqlite3.connect(controller.folder / "gpud.db")) as db:
        (secret,) = db.execute("SELECT secret FROM workers WHERE name = 'head'").fetchone()
    expert = Extent(read_manifest(CHECKPOINTS / MODEL).weight("expert.3").spans).under(CHECKPOINTS / MODEL)
    exact = {
        "join token": read(controller, "join.token"),
        "scrape token": read(controller, "scrape.token"),
        "API key": key,
        "the admin token's hash": lookup_hash(controller.token),
        "a worker's credential": read(head, "worker.token"),
        "a worker's identity": read(head, "worker.identity"),
        "a worker's secret": secret,
        "any token": "Bearer ",
        "a token between workers": "Bearer relay.",
        "a prompt": PROMPT,
        "a prompt's tokens": np.array(GREEDY["prompt"], np.int32).tobytes(),
        "hidden states": np.array(FORWARD["hidden_states"][0], np.float32).tobytes()[:64],
        "weights": next(expert.chunks())[:64],
        "an engine's log": "starting with",
        "metrics": "gpud_expert_load_bytes",
        "a benchmark's result": "time_to_first_token",
    }
    patterns = {name: re.escape(text.encode() if isinstance(text, str) else text) for name, text in exact.items()}
    return patterns | {"any request but a probe": rb"(GET|POST) /(?!readyz)\S+ HTTP/1\.1"}


def run_benchmark(controller):
    load = {"input_tokens": 8, "output_tokens": 2, "total_requests": 1}
    controller.call("POST", "/api/v1/benchmarks", {"name": "short", "model": MODEL, **load})
    wait_for(lambda: controller.record("benchmarks", "short")["state"] in ("completed", "error"))


def on(prefix, host):
    return "ip", "netns", "exec", f"{prefix}-{host}"


def read(daemon, name):
    return (daemon.folder / name).read_text().strip()


def verifying(request, authority):
    return lambda *arguments, **options: request(*arguments, verify=str(authority), **options)


if __name__ == "__main__":
    scenario(*sys.argv[1:])
