"""Downloads that are stopped, that go on, and that cannot fit."""

import os
import shutil
import sys

import pytest

from tests.support.daemons import CHECKPOINTS, expected, wait_for
from tests.support.hub import Hub

pytestmark = pytest.mark.slow

SHARD = "model-00002-of-00003.safetensors"
SMALL_CHUNKS = "import huggingface_hub.constants as c; c.DOWNLOAD_CHUNK_SIZE = 1000"
ONLY_XET = "import huggingface_hub.constants as c; c.MAX_HTTP_DOWNLOAD_SIZE = 100_000"
DISK = """
import os, shutil, types
free = lambda: int(open(os.environ["HF_HOME"] + ".free").read())
shutil.disk_usage = lambda _: types.SimpleNamespace(total=10**6, free=free())
"""


@pytest.fixture
def hub():
    with Hub() as made:
        made.publish("org/tiny", "1" * 40, CHECKPOINTS / "qwen3_moe")
        yield made


@pytest.fixture
def deploy(daemons, hub, tmp_path):
    """Starts a daemon that first runs some code, and has it download."""

    def start(code):
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        env |= dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(tmp_path / "hf"))
        daemon = daemons.start(env=env, launcher=(sys.executable, "-c", f"{code}\nfrom gpud.cli import main; main()"))
        daemon.call("POST", "/api/v1/models", {"source": "org/tiny", "max_context": 128})
        return daemon

    return start


def partial_files(tmp_path):
    return list((tmp_path / "hf").glob("*/blobs/*incomplete"))


def wait_halfway(hub, tmp_path):
    """Until only the held shard is missing. Returns what there is of it."""

    def halfway():
        whole = sum(len(path.name) == 64 for path in (tmp_path / "hf").glob("*/blobs/*"))
        parts = [path for path in partial_files(tmp_path) if len(path.name) > 64]
        return whole == 2 and hub.downloads[SHARD] and parts and os.stat(parts[0]).st_size > 0 and parts[0]

    return wait_for(halfway)


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_download_goes_on_where_it_was_killed_and_leaves_nothing(deploy, hub, tmp_path, spoilt):
    hub.held = SHARD
    daemon = deploy(SMALL_CHUNKS)
    part = wait_halfway(hub, tmp_path)
    daemon.kill()
    hub.release()
    size = part.stat().st_size
    shutil.copy(part, str(part).replace(".gpud.", ".0a1b2c3d."))  # as the hub's library leaves them
    if spoilt:
        part.write_bytes(bytes(size))
    daemon.start().wait_state("models", "tiny", "ready")
    daemon.check_greedy("tiny", expected("qwen3_moe")["greedy"])
    assert (SHARD, size) in hub.ranges and hub.downloads[SHARD] == 2 + spoilt
    assert partial_files(tmp_path) == []


@pytest.mark.parametrize("code", [SMALL_CHUNKS, ONLY_XET], ids=["http", "process"])
def test_removing_the_model_stops_its_download_and_deletes_the_part(deploy, hub, tmp_path, code):
    hub.held = SHARD
    daemon = deploy(code)
    wait_halfway(hub, tmp_path)
    daemon.call("DELETE", "/api/v1/models/tiny")
    wait_for(lambda: not partial_files(tmp_path))
    hub.release()
    daemon.deploy("org/tiny", max_context=128)
    assert hub.downloads[SHARD] == 2 and partial_files(tmp_path) == []


def test_the_process_for_a_huge_file_cleans_up_after_a_daemon_that_was_killed(deploy, hub, tmp_path):
    hub.held = SHARD
    daemon = deploy(ONLY_XET)
    scratch = wait_halfway(hub, tmp_path)
    daemon.process.kill()
    wait_for(lambda: not scratch.exists())


def test_what_cannot_fit_on_the_disk_is_refused_before_any_weight_is_fetched(deploy, hub, tmp_path):
    (free := tmp_path / "hf.free").write_text("400000")
    daemon = deploy(DISK)
    assert "which has 350.0 kB to spare" in daemon.wait_state("models", "tiny", "error")["state_message"]
    assert all(name.endswith(".json") for name in hub.downloads)
    free.write_text("900000")
    daemon.stop()
    daemon.start().wait_state("models", "tiny", "ready")
