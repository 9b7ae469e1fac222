"""Data folders of a pool that was serving under an earlier release, and their checkpoints as they were then.

`python -m tests.support.upgrade CHECKOUT VERSION` has that checkout of gpud write tests/data/upgrades/VERSION.
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS, DATA, Daemons

UPGRADES = DATA / "upgrades"
WORKERS = {"reader": {"labels": "disk=own"}, "fetcher": {"local_weights": False}}
"""Beside the controller's own. `reader` has all of `qwen`, and each of the three has the experts of `glm`."""


def make_checkpoints(folder):
    shutil.copytree(CHECKPOINTS / "qwen3_moe", folder / "qwen", copy_function=shutil.copyfile)
    altered(folder / "glm", "deepseek_v3", model_type="glm4_moe_lite")
    return [path for name in ("qwen", "glm") for path in (folder / name).iterdir()]


def lay_out(version, folder):
    """As if that release had run in `folder`."""
    shutil.copytree(UPGRADES / version, folder, dirs_exist_ok=True)
    then = json.loads((folder / "then.json").read_text())
    for path in make_checkpoints(folder):
        os.utime(path, ns=(0, then["times"][str(path.relative_to(folder))]))
    for path in folder.glob("*/target.json"):
        path.write_text(path.read_text().replace(then["folder"], str(folder)))
    with closing(sqlite3.connect(folder / "controller" / "gpud.db")) as db, db:
        db.execute("UPDATE models SET folder = replace(folder, ?, ?)", [then["folder"], str(folder)])


def main(checkout, version):
    old = {"launcher": (sys.executable, "-P", "-m", "gpud"), "env": {"PYTHONPATH": checkout}}
    with tempfile.TemporaryDirectory() as name, Daemons(name) as daemons:
        folder = Path(name)
        times = {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in make_checkpoints(folder)}
        controller = daemons.start("controller", **old)
        for worker, settings in WORKERS.items():
            daemons.start(worker, "--join", controller.url, **old, **settings)
            controller.wait_state("workers", worker, "ready")
        controller.deploy(folder / "qwen", max_context=128, worker_selector={"disk": "own"})
        controller.deploy(folder / "glm", backend="experts", expert_copies=3)
        for daemon in daemons.all:
            daemon.stop()
            shutil.copytree(
                daemon.folder, UPGRADES / version / daemon.name, ignore=shutil.ignore_patterns("lock", "url")
            )
    (UPGRADES / version / "then.json").write_text(json.dumps({"folder": name, "times": times}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
