"""Models that release 0.1.0 deployed serve on, from the data folders that it wrote."""

import socket
import tarfile
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from gpud.checkpoint.manifest import read_manifest
from gpud.config import Settings
from gpud.control.models.checkpoints import Checkpoints
from gpud.control.placement.footprint import measure
from gpud.control.state import ClusterState
from gpud.control.store.store import Store
from gpud.errors import BadCheckpoint
from gpud.protocol import wire
from gpud.worker.weights.saved import SavedCheckpoint
from tests.support.daemons import expected, gpud, wait_for
from tests.support.upgrade import WORKERS, lay_out

GREEDY, FORWARD = expected("qwen3_moe")["greedy"], expected("deepseek_v3")["forward"]


@pytest.fixture(autouse=True)
def folders(tmp_path):
    lay_out("0.1.0", tmp_path)


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "controller" / "gpud.db")) as opened:
        yield opened


def start(store):
    return Checkpoints(ClusterState(store, Settings(), time.monotonic))


def edit(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("restored", [False, True])
def test_they_serve_on_with_workers_that_start_before_their_controller(daemons, tmp_path, restored):
    if restored:
        with tarfile.open(backup := tmp_path / "backup.tar", "w") as tar:
            tar.add((tmp_path / "controller").rename(tmp_path / "lost"), ".")
        assert gpud("restore", backup, "--data-dir", tmp_path / "controller").returncode == 0
    cached = {path.stat().st_ino for path in (tmp_path / "fetcher" / "weights").iterdir()}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    reader, fetcher = (daemons.start(name, "--join", f"http://{address}", **WORKERS[name]) for name in WORKERS)
    wait_for(lambda: "qwen-0 runs" in reader.log, explain=lambda: reader.log)
    wait_for(lambda: "qwen on cpu: loaded 16" in reader.log and "glm on cpu: loaded 8" in reader.log)
    reader.check_greedy("qwen", GREEDY)

    controller = daemons.start("controller", listen=address)
    for name in ("qwen", "glm"):
        controller.wait_state("models", name, "ready")
    controller.check_greedy("qwen", GREEDY)
    controller.check_forward("glm", FORWARD)
    assert "All 24 resident copies match" in controller.cli("verify", "glm").stdout
    assert [instance["name"] for instance in controller.items("instances")] == ["qwen-0"]
    assert reader.log.count("qwen on cpu: loaded") == 1
    assert {path.stat().st_ino for path in (fetcher.folder / "weights").iterdir()} == cached != set()


def test_a_footprint_is_measured_again_once_the_disk_is_there_and_from_then_on_without_it(store, tmp_path):
    def spoil():
        model = store.models.named("qwen")
        with store.transaction():
            store.models.change(model, pinned=replace(model.pinned, footprint=replace(right, fixed_bytes=1)))

    def measured():
        model, (instance,) = store.models.named("qwen"), store.instances
        return model.pinned.footprint == right and instance.placement.memory == model.sizing.instance_memory("cpu", 128)

    right, number = measure(read_manifest(tmp_path / "qwen")), store.models.named("qwen").id
    spoil()
    (tmp_path / "qwen").rename(tmp_path / "away")
    checkpoints = start(store)
    with pytest.raises(BadCheckpoint, match="model-00001"):
        checkpoints.inventory(number)
    (tmp_path / "away").rename(tmp_path / "qwen")
    assert checkpoints.inventory(number).fingerprint == store.models.named("qwen").pinned.fingerprint
    assert measured()

    spoil()
    (tmp_path / "qwen").rename(tmp_path / "away")
    start(store)
    assert measured()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("config.json", b"1e-06", b"1e-05"), ("model-00002-of-00003.safetensors", b"\x3c", b"\x3d")],
)
def test_a_checkpoint_that_was_changed_before_the_upgrade_is_refused(store, tmp_path, file, old, new):
    target = wire.decode((tmp_path / "reader" / "target.json").read_bytes(), wire.Target).models[0]
    saved = SavedCheckpoint(tmp_path / "reader", target)
    assert saved.inventory_from_0_1_0().fingerprint == target.fingerprint
    edit(tmp_path / "qwen" / file, old, new)
    assert saved.inventory_from_0_1_0() is None
    with pytest.raises(BadCheckpoint, match=f"changed on disk since qwen was deployed .{file}"):
        start(store).inventory(target.id)
