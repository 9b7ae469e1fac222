"""Writes tests/data/releases/VERSION: data folders with every kind of record, and what the API said of them.

Run `python -m tests.support.release` once for each release, and never change an earlier one's files.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import gpud
from tests.support.cluster import FORWARD, MODEL
from tests.support.coordinator import MotorServer
from tests.support.daemons import CHECKPOINTS, DATA, Daemons, wait_for

RELEASES = DATA / "releases"
COLLECTIONS = ("clusters", "workers", "models", "instances", "keys")
BACKEND = (
    '[backends.other]\ncommand = ["other", "{path}", "{port}"]\nallow_parameters = ["--fast"]\nallow_env = ["MODE"]'
)


def fill(daemons, motor):
    source = str(shutil.copytree(CHECKPOINTS / MODEL, daemons.folder / MODEL))
    (config := daemons.folder / "gpud.toml").write_text(BACKEND)
    controller = daemons.start("controller", "--no-worker", "--coordinator", motor.url, require_token=True)
    controller.token = (controller.folder / "admin.token").read_text().strip()
    controller.call("POST", "/api/v1/clusters", {"name": "lab", "provider": "Zoë's racks"})
    joining = ("--join", controller.url, "--token-file", controller.folder / "join.token", "--config", config)
    workers = [daemons.start(name, *joining, labels="rack=1", local_weights=False) for name in ("a", "b", "c", "d")]
    controller.call("PATCH", "/api/v1/workers/c", {"cluster": "lab", "maintenance": True, "proxy_mode": "tunnel"})
    controller.call("DELETE", "/api/v1/workers/d")
    controller.deploy(source, max_context=128, expert_copies=2, worker_selector={"rack": "1"})
    controller.deploy(source, name="pool", backend="experts")
    engine = {"backend": "other", "backend_parameters": ["--fast"], "env": {"MODE": "quick"}, "replicas": 0}
    controller.deploy(source, "stopped", name="outside", **engine)

    load = {key: np.tile(FORWARD[key], (100, 1)).tolist() for key in ("hidden_states", "topk_ids", "topk_weights")}
    controller.call("POST", f"/api/v1/models/pool/layers/{FORWARD['layer']}/forward", load)
    assert controller.call("POST", "/api/v1/models/pool/rebalance")["moves"]
    sizes = {"input_tokens": 8, "output_tokens": 4, "total_requests": 3}
    controller.call("POST", "/api/v1/benchmarks", {"name": "first", "model": MODEL, "description": "=1+1", **sizes})
    records = {"benchmark": controller.wait_state("benchmarks", "first", "completed")}
    records["key"] = controller.call("POST", "/api/v1/keys", {"name": "app"})["key"]
    wait_for(motor.ports)
    records |= {name: controller.items(name) for name in COLLECTIONS}
    records["events"] = controller.call("GET", "/api/v1/events")["items"]
    controller.stop()
    workers[0].stop()
    return records


def main():
    target = RELEASES / gpud.__version__
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons, MotorServer() as motor:
        records = fill(daemons, motor)
        for name in ("controller", "a"):
            shutil.copytree(Path(folder) / name, target / name, ignore=shutil.ignore_patterns("lock", "url", "weights"))
    (target / "records.json").write_text(json.dumps(records, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
