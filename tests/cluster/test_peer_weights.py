"""Weights from other workers, with tokens on and the controller's files gone."""

import os
import shutil

import pytest

from tests.support.cluster import ALL, EXPERT_BYTES, EXPERTS, FORWARD, GREEDY, MODEL, WHOLE, Pool, metric
from tests.support.daemons import CHECKPOINTS, wait_for
from tests.support.engines import FAKE, write_config, write_gguf

pytestmark = pytest.mark.slow


def guarded_pool(daemons):
    pool = Pool(daemons, require_token=True)
    pool.controller.token = (pool.controller.folder / "admin.token").read_text().strip()

    def join(*arguments, **rooms):
        started = pool.join("--token-file", pool.controller.folder / "join.token", *arguments, **rooms)
        for worker in started:
            worker.token = pool.controller.token
        return started

    return pool, join


def fetched(worker):
    return [metric(worker, "gpud_weight_fetch_bytes_total", source=source) for source in ("worker", "controller")]


def test_healing_takes_experts_and_dense_weights_from_a_sound_cache(daemons, tmp_path):
    (pool, join), folder = guarded_pool(daemons), shutil.copytree(CHECKPOINTS / MODEL, tmp_path / "model")
    liar, sound = join(a=WHOLE, b=WHOLE)
    pool.deploy(source=folder, replicas=2, expert_copies=2)
    everything = sum(fetched(sound))
    assert everything > EXPERTS * EXPERT_BYTES
    shutil.rmtree(folder)
    for file in (liar.folder / "weights").iterdir():
        file.write_bytes(bytes(file.stat().st_size))

    (newcomer,) = join(c=WHOLE)
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"replicas": 3, "expert_copies": 3})
    pool.wait_copies(3)
    wait_for(lambda: [record["state"] for record in pool.controller.items("instances")] == ["running"] * 3)
    assert fetched(newcomer) == [everything, 0]
    liar.kill(), sound.kill()
    newcomer.check_greedy(MODEL, GREEDY)


def test_a_worker_gives_any_weight_of_a_checkpoint_on_its_own_disk(daemons, tmp_path):
    (pool, join), folder = guarded_pool(daemons), shutil.copytree(CHECKPOINTS / MODEL, tmp_path / "model")
    join(a=ALL | {"local_weights": True})
    pool.deploy(source=folder, backend="experts")
    wait_for(lambda: "hashed its weights" in pool.controller.log)
    for file in folder.iterdir():
        os.utime(file, (0, 0))  # the controller now refuses them
    (newcomer,) = join(b=ALL)
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"expert_copies": 2})
    pool.wait_copies(2)
    assert fetched(newcomer) == [EXPERTS * EXPERT_BYTES, 0]
    pool.controller.check_forward(MODEL, FORWARD)


def test_an_outside_engines_files_come_from_another_worker(daemons, tmp_path):
    (pool, join), file = guarded_pool(daemons), write_gguf(tmp_path / "tiny.gguf")
    entry = {"command": FAKE, "key_variable": "FAKE_KEY", "overhead": "1MB"}
    config, size = ("--config", write_config(tmp_path / "gpud.toml", fake=entry)), file.stat().st_size
    join(*config, a={"devices": "cpu=1GB"})
    pool.deploy(source=file, backend="fake")
    file.unlink()
    (newcomer,) = join(*config, b={"devices": "cpu=1GB"})
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"replicas": 2})
    wait_for(lambda: [record["state"] for record in pool.controller.items("instances")] == ["running"] * 2)
    assert fetched(newcomer) == [size, 0]
