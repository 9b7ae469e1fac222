"""gpud works when installed away from its checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.daemons import CHECKPOINTS, expected

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_gpud_serves(tmp_path, daemons, origin):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT / "gpud", copy / "gpud", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if origin == "wheel":  # by way of an sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=copy)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *command.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    (packages,) = venv.glob("lib/python*/site-packages")
    # This lends the dependencies, but not the editable gpud: a folder named in a .pth file has its own ones ignored.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "-I", requirement, cwd=venv)
    shutil.rmtree(copy)
    assert Path(run(python, "-c", "import gpud; print(gpud.__file__)", cwd=tmp_path)).is_relative_to(packages)
    assert sorted(os.listdir(packages / "gpud/api/page/static")) == sorted(os.listdir(ROOT / "gpud/api/page/static"))

    daemon = daemons.start("installed", "--model", CHECKPOINTS / "olmoe", launcher=[venv / "bin" / "gpud"])
    daemon.wait_state("models", "olmoe", "ready", seconds=600)
    daemon.check_greedy("olmoe", expected("olmoe")["greedy"])
    assert daemon.stop() == 0
