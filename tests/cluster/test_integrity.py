"""A deployed model is its files as they were at the deploy."""

import json
import os
import shutil

import pytest

from gpud.checkpoint.manifest import read_manifest
from tests.support.cluster import ALL, CONTEXT, EXPERTS, GREEDY, HEAD, MODEL, WHOLE, Pool
from tests.support.daemons import CHECKPOINTS, expected, gpud, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CHECKPOINTS / MODEL, tmp_path / "files" / MODEL)


def overwrite(folder, weight, data=None):
    """With zeros by default, keeping the file's size and time as a failing disk would. Returns what was there."""
    span = read_manifest(folder).weight(weight).under(folder).spans[0]
    status, before = os.stat(span.file), span.read()
    with open(span.file, "r+b") as stream:
        stream.seek(span.offset)
        stream.write(data or bytes(span.size))
    os.utime(span.file, ns=(status.st_atime_ns, status.st_mtime_ns))
    return before


def test_every_replica_has_the_text_files_and_config_of_the_deploy_also_after_a_restore(daemons, folder, tmp_path):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    pool = Pool(daemons)
    pool.join(a=WHOLE)
    pool.deploy(source=folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}Edited: {{ m.content }}{% endfor %}")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    (backup := tmp_path / "backup.tar").write_bytes(pool.controller.get("/api/v1/backup").content)
    pool.controller.stop()
    assert gpud("restore", backup, "--data-dir", pool.controller.folder).returncode == 0

    pool.controller.start()
    pool.join(b=WHOLE | {"local_weights": True})
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"replicas": 2})
    wait_for(lambda: pool.wait_model("ready")["ready_replicas"] == 2)
    for worker in pool.workers.values():
        chat = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        assert worker.call("POST", "/v1/chat/completions", chat)["usage"]["prompt_tokens"] == len("Hello")
        worker.check_greedy(MODEL, GREEDY)


@pytest.mark.parametrize(("weight", "title"), [("expert.9", "layer 1, expert 1"), ("embedding", "weight embedding")])
def test_bytes_that_rot_after_the_deploy_stop_serving_and_say_why(daemons, folder, weight, title):
    daemon = daemons.start()
    daemon.deploy(folder, max_context=CONTEXT)
    wait_for(lambda: "hashed its weights" in daemon.log)
    daemon.stop()
    sound = overwrite(folder, weight)
    model = daemon.start().wait_state("models", MODEL, "error", saying=f"{weight} does not have the recorded hash")
    assert f"{folder}/model-0000" in model["state_message"]
    assert f"{title} does not have the recorded hash" in daemon.cli("verify", MODEL).stderr

    overwrite(folder, weight, sound)
    daemon.wait_state("models", MODEL, "ready")
    daemon.check_greedy(MODEL, GREEDY)
    assert daemon.log.count("hashed its weights") == 1


def test_no_cached_prefix_is_reused_once_another_worker_has_found_an_expert_wrong(daemons, folder):
    def cached_tokens():
        reply = head.call("POST", "/v1/completions", {"model": MODEL, "prompt": [1] * 70, "max_tokens": 1})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    pool = Pool(daemons)
    head, holder = pool.join(head=HEAD, holder=ALL | {"local_weights": True})
    pool.deploy(source=folder)
    wait_for(lambda: "hashed its weights" in pool.controller.log)
    assert [cached_tokens(), cached_tokens()] == [0, 64]

    holder.kill()
    sound = overwrite(folder, "expert.9")
    holder.start()
    pool.wait_model("error", saying="expert.9 does not have the recorded hash")
    overwrite(folder, "expert.9", sound)
    pool.wait_model("ready")
    assert [cached_tokens(), cached_tokens()] == [0, 64]
    assert head.log.count(" runs on ") == 1


def test_a_worker_keeps_one_copy_over_many_deploys_and_starts_from_it_alone(daemons):
    pool, name = Pool(daemons), "qwen3_moe_fused"  # whose experts a load transposes
    (worker,) = pool.join(a=WHOLE)
    pool.deploy(source=name)
    cached = {path.stat().st_ino for path in (worker.folder / "weights").iterdir()}
    pool.controller.call("DELETE", f"/api/v1/models/{MODEL}")
    wait_for(lambda: not list(worker.folder.glob("checkpoints/*")))
    pool.deploy(source=name)
    assert f"All {EXPERTS} resident copies match" in pool.controller.cli("verify", MODEL).stdout
    assert {path.stat().st_ino for path in (worker.folder / "weights").iterdir()} == cached

    pool.controller.stop()
    worker.kill()
    worker.start()
    wait_for(lambda: worker.post("/v1/completions", {"model": MODEL, "prompt": "a", "max_tokens": 1}).ok)
    worker.check_greedy(MODEL, expected(name)["greedy"])
