"""scripts/install and the unit, under a root prefix."""

import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from gpud.config import load_settings
from gpud.http import SYSTEM_DATA_DIR

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's tools")

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "systemd/gpud-moe.service"


class System:
    def __init__(self, folder):
        self.root, self.binary, self.token = folder / "a root", folder / "gpud-cpu", folder / "join.token"
        self.config, self.program = self.root / "etc/gpud-moe/gpud.toml", self.root / "opt/gpud-moe/bin/gpud"
        self.token.write_text("gpud_secret\n")
        self.build("1")

    def build(self, version):
        self.binary.write_text(f"#!/bin/sh\necho gpud, version {version}\n")

    def attempt(self, *options):
        command = [ROOT / "scripts/install", "--root", self.root, "--binary", self.binary, *options]
        return subprocess.run(command, cwd=self.binary.parent, capture_output=True, text=True)

    def install(self, *options):
        done = self.attempt(*options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refuses(self, *options):
        """The message. A refusal must change nothing."""
        before, done = self.files(), self.attempt(*options)
        assert (done.returncode, self.files()) == (1, before)
        return done.stderr

    def files(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def settings(self):
        return load_settings(str(self.config), {}, {})


@pytest.fixture
def system(tmp_path):
    return System(tmp_path)


def directives(name):
    lines = (line.partition("=") for line in UNIT.read_text().splitlines())
    return [value for key, _, value in lines if key == name]


def verify(unit):
    """It exits with 0 after some mistakes, so any output counts."""
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_systemd_has_nothing_to_say_about_the_unit():
    assert verify(UNIT) == (0, "")


def test_the_unit_leaves_cuda_and_the_compilers_what_they_need():
    for name in ("PrivateDevices", "DeviceAllow", "DevicePolicy", "ProtectClock", "ProcSubset"):
        assert not directives(name)
    assert not directives("MemoryDenyWriteExecute")
    variables = dict(value.split("=") for value in directives("Environment"))
    (cache,), (state,) = directives("CacheDirectory"), directives("StateDirectory")
    for name in ("HF_HOME", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR"):
        assert Path(variables[name]).is_relative_to(f"/var/cache/{cache}")
    assert load_settings(str(ROOT / "conf/system.toml"), {}, {}).data_dir == f"/var/lib/{state}" == SYSTEM_DATA_DIR


def test_a_controller_gets_a_user_a_config_and_an_enabled_unit(system):
    assert "Installed gpud 1 as `gpud`" in system.install()
    settings = system.settings()
    assert (settings.listen, settings.require_token, settings.channel_port) == ("127.0.0.1:8620", True, 8621)
    (user,) = (system.root / "etc/passwd").read_text().splitlines()
    assert user.split(":")[0] == directives("User")[0] and user.endswith("nologin")
    assert (system.root / "etc/systemd/system/multi-user.target.wants/gpud-moe.service").is_symlink()
    assert (system.root / "usr/local/bin/gpud").readlink() == Path("/opt/gpud-moe/bin/gpud")


def test_the_units_command_starts_what_was_installed(system, daemons):
    system.binary.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m gpud "$@"\n')
    system.install()
    env, program, command, *options = directives("ExecStart")[0].split()
    assert command == "serve"
    options = [f"{system.root}{word}" if word.startswith("/") else word for word in options]
    (path,) = (value.removeprefix("PATH=") for value in directives("Environment") if value.startswith("PATH="))
    launcher = [env, f"PATH={system.root}{path}", program]
    daemon = daemons.start("service", *options, launcher=launcher, channel_port=0)
    assert daemon.get("/api/v1/workers").status_code == 401
    assert daemon.cli("status").returncode == 1
    daemon.token = (daemon.folder / "admin.token").read_text().strip()
    daemon.wait_state("workers", "service", "ready")


def test_a_worker_gets_its_token_as_a_credential(system):
    system.install("--join=http://[fd00::1]:8620", "--token-file", "join.token")
    settings = system.settings()
    assert (settings.join, settings.listen) == ("http://[fd00::1]:8620", "0.0.0.0:8620")
    unit = system.root / "etc/systemd/system/gpud-moe.service"
    assert f"LoadCredential={settings.token_file}:/etc/gpud-moe/join.token" in Path(f"{unit}.d/join.conf").read_text()
    (secret,) = (path for path, content in system.files().items() if b"gpud_secret" in content)
    assert (secret, stat.S_IMODE(secret.stat().st_mode)) == (system.config.with_name("join.token"), 0o600)
    assert verify(unit) == (0, "")


@pytest.mark.parametrize("options", [[], ["--join", "first:8620", "--token-file", "join.token"]])
def test_a_second_run_upgrades_and_keeps_the_operators_config(system, options):
    system.install(*options)
    system.config.write_text(edited := system.config.read_text() + "max_batch = 8\n")
    accounts = (system.root / "etc/passwd").read_text()
    system.build("2")
    system.install(*options)
    assert (system.config.read_text(), (system.root / "etc/passwd").read_text()) == (edited, accounts)
    assert system.program.read_text() == system.binary.read_text()
    assert len(list(system.root.glob("opt/gpud-moe/release-*"))) == 1


def test_options_that_the_config_contradicts_are_refused(system):
    system.install()
    assert 'listen = "0.0.0.0:8620"' in system.refuses("--listen", "0.0.0.0:8620")
    assert 'join = "first:8620"' in system.refuses("--join", "first:8620", "--token-file", "join.token")


def test_a_program_that_does_not_run_leaves_the_old_one(system):
    system.install()
    system.binary.write_bytes(b"\x7fELF, cut short")
    assert "does not run on this machine" in system.refuses()


def test_another_products_gpud_is_left_alone(system):
    theirs = system.root / "usr/local/bin/gpud"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    for _ in range(2):
        assert "as `gpud-moe`" in system.install()
    assert theirs.read_text() == "theirs"
    assert theirs.with_name("gpud-moe").readlink() == Path("/opt/gpud-moe/bin/gpud")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--join", "http://first:8620"], "needs --token-file"),
        (["--token-file", "join.token"], "goes with --join"),
        (["--join", "first:8620", "--token-file", "absent"], "cannot read the token file"),
        (["--join", "first:8620", "--token-file", "/dev/null"], "is empty"),
        (["--join", 'first"\nworker = false', "--token-file", "join.token"], "is not like"),
        (["--listen", "8620"], "is not HOST:PORT"),
        (["--listen", "0.0.0.0:86200"], "is not HOST:PORT"),
        (["--listen"], "needs a value"),
        (["--binary", "absent"], "there is no file"),
        (["--force"], "there is no option"),
    ],
)
def test_bad_options_are_refused(system, options, message):
    assert message in system.refuses(*options)
