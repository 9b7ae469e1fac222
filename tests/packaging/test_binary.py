"""The single executable, with an empty PATH and away from the checkout."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.daemons import CHECKPOINTS, Daemons, expected, wait_for
from tests.support.hub import Hub

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


class Box:
    """A machine with the executable, a home and a temporary folder, and nothing else."""

    def __init__(self, folder, binary):
        self.folder, self.binary = folder, binary
        self.home, self.tmp = folder / "home", folder / "tmp"
        self.home.mkdir()
        self.tmp.mkdir()

    def launcher(self, **variables):
        """Of the test's own environment, only the settings get through."""
        variables = {"PATH": "", "HOME": self.home, "TMPDIR": self.tmp} | variables
        dropped = [f"--unset={name}" for name in os.environ if not name.startswith("GPUD_")]
        return ["env", *dropped, *(f"{name}={value}" for name, value in variables.items()), self.binary]

    def run(self, *arguments, **variables):
        command = [*self.launcher(**variables), *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def kernels(self):
        return {path: path.stat().st_mtime_ns for path in self.home.rglob("*.nb[ic]")}


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    path = tmp_path_factory.mktemp("dist") / "gpud"
    command = [ROOT / "scripts/build-binary", "cpu", "--python", sys.executable, "--output", path]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    yield path
    path.unlink()


@pytest.fixture
def box(tmp_path, binary):
    yield Box(tmp_path, binary)
    shutil.rmtree(tmp_path / "tmp")


def python_of(daemon):
    (child,) = psutil.Process(daemon.process.pid).children()
    return child


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_serves_a_checkpoint_and_compiles_its_kernels_once(box, daemons):
    with Hub() as hub:
        hub.publish("lab/olmoe", "a" * 40, CHECKPOINTS / "olmoe")
        daemon = daemons.start("données", "--model", "lab/olmoe", launcher=box.launcher(HF_ENDPOINT=hub.url))
        daemon.wait_state("models", "olmoe", "ready", seconds=600)
    daemon.check_greedy("olmoe", expected("olmoe")["greedy"])
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "ignore_eos": True}
    assert daemon.call("POST", "/v1/chat/completions", chat)["usage"]["completion_tokens"] == 2
    for path in ("/", "/openapi.json", "/metrics", "/api/v1/backup"):
        assert daemon.get(path).status_code == 200
    load = {"name": "brief", "model": "olmoe", "input_tokens": 4, "output_tokens": 2, "total_requests": 2}
    daemon.call("POST", "/api/v1/benchmarks", load)  # its generator is a child process, as the chat template's is
    assert daemon.wait_state("benchmarks", "brief", "completed", "error")["request_successful"] == 2
    assert "données" in box.run("status", "--url", daemon.url).stdout

    mapped = {region.path for region in python_of(daemon).memory_maps()}
    assert not [path for path in mapped if path.startswith((str(ROOT), sys.prefix, sys.base_prefix + "/lib/python"))]
    (unpacked,) = box.tmp.iterdir()
    assert list(unpacked.rglob("readline.*")), "gpud chat needs it at a terminal"
    for page in (ROOT / "gpud/api/page/static").iterdir():
        assert (unpacked / page.relative_to(ROOT)).read_bytes() == page.read_bytes()
    assert daemon.stop() == 0
    assert not list(box.tmp.iterdir())

    compiled = box.kernels()
    assert compiled
    daemon.start().wait_state("models", "olmoe", "ready", seconds=600)
    daemon.check_greedy("olmoe", expected("olmoe")["greedy"])
    assert box.kernels() == compiled


def test_kill_9_ends_the_daemon_and_the_next_start_clears_its_files(box, daemons):
    killed, living = (daemons.start(name, launcher=box.launcher()) for name in ("killed", "living"))
    (box.tmp / "_MEIforeign").mkdir()
    before, python = set(box.tmp.iterdir()), python_of(killed)
    killed.kill()
    wait_for(lambda: has_ended(python))
    killed.start()
    after = set(box.tmp.iterdir())
    assert len(before - after) == len(after - before) == 1
    assert box.tmp / "_MEIforeign" in after
    assert living.stop() == killed.stop() == 0
    assert list(box.tmp.iterdir()) == [box.tmp / "_MEIforeign"]


def test_systemd_reaches_the_daemon_through_the_bootloader(box):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices, Daemons(box.folder) as daemons:
        notices.bind("")
        notices.settimeout(120)

        def hear(notice):
            wait_for(lambda: notice in notices.recv(4096).split())

        address = "@" + notices.getsockname()[1:].decode()
        *env, binary = box.launcher(NOTIFY_SOCKET=address, WATCHDOG_USEC=400_000)
        daemon = daemons.new("unit", launcher=[*env, "/bin/sh", "-c", 'WATCHDOG_PID=$$ exec "$0" "$@"', binary])
        daemon.launch()
        hear(b"READY=1")
        hear(b"WATCHDOG=1")
        daemon.process.send_signal(signal.SIGHUP)
        hear(b"RELOADING=1")
        hear(b"READY=1")
        daemon.process.terminate()
        hear(b"STOPPING=1")
        assert daemon.process.wait(30) == 0


@pytest.mark.parametrize("own", [{}, {"LD_LIBRARY_PATH": "/opt/engine/lib"}])
def test_an_outside_engine_gets_none_of_the_bundled_libraries(box, daemons, own):
    seen, config = box.folder / "seen", box.folder / "gpud.toml"
    script = f'echo "${{LD_LIBRARY_PATH-unset}}" >{seen}; read -r _ <{box.folder}/never'
    os.mkfifo(box.folder / "never")
    (box.folder / "engine").write_text(script)
    config.write_text('[backends.probe]\ncommand = ["/bin/sh", "engine", "{path}", "{port}"]\noverhead = "1MiB"\n')
    daemon = daemons.start("solo", "--config", config, launcher=box.launcher(**own))
    daemon.token = (daemon.folder / "admin.token").read_text().strip()
    daemon.call("POST", "/api/v1/models", {"source": str(CHECKPOINTS / "olmoe"), "backend": "probe"})
    found = wait_for(lambda: seen.exists() and seen.read_text().strip(), explain=lambda: daemon.log)
    assert found == own.get("LD_LIBRARY_PATH", "unset")

    family = psutil.Process(daemon.process.pid).children(recursive=True)
    assert len(family) == 3  # Python, the reaper and the engine: no second bootloader
    daemon.kill()
    wait_for(lambda: all(map(has_ended, family)))


def test_it_runs_its_own_modules_and_no_others(box):
    assert "version" in box.run("-m", "gpud", "--version").stdout
    refused = box.run("-m", "http.server")
    assert (refused.returncode, "only gpud's own modules" in refused.stderr) == (1, True)


@pytest.mark.skipif(not shutil.which("systemd-sysusers"), reason="needs systemd's tools")
def test_it_installs_itself(box):
    root = box.folder / "root"
    done = box.run("install", "--root", root, PATH=os.defpath)
    assert done.returncode == 0, done.stderr
    assert (root / "etc/systemd/system/gpud-moe.service").read_text() == (ROOT / "systemd/gpud-moe.service").read_text()
    assert (root / "opt/gpud-moe/bin/gpud").stat().st_size == box.binary.stat().st_size
    shutil.rmtree(root)
