"""An idle daemon: its time to ready, memory and CPU, and the time that each command takes."""

import argparse
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

from scripts.benchmarks.timing import spread
from tests.support.daemons import CHECKPOINTS, Daemon, Daemons, clean_environment

ROOT = Path(__file__).parent.parent.parent
COMMANDS = (["--version"], ["--help"], ["status"], ["status", "--json"], ["keys", "list"], ["inspect", "olmoe"])
# The checkout must not stand in for the installed package.
ISOLATED = {"PYTHONPATH": ""}


def install(folder: Path) -> Path:
    """gpud as pip installs it, in a venv that borrows this one's libraries."""
    source, venv = folder / "source", folder / "venv"
    shutil.copytree(ROOT / "gpud", source / "gpud", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin/python", "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed", source]
    subprocess.run(pip, cwd=folder, env=clean_environment(**ISOLATED), check=True)
    return venv / "bin/gpud"


def seconds_to_ready(daemon: Daemon) -> float:
    """The kernel holds the connection until the daemon answers, so this costs the daemon almost nothing."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        daemon.settings["listen"] = f"127.0.0.1:{free.getsockname()[1]}"
    daemon.url = f"http://{daemon.settings['listen']}"
    began = time.perf_counter()
    daemon.launch()
    while True:
        assert daemon.process.poll() is None, daemon.log
        try:
            if daemon.get("/readyz").ok:
                return time.perf_counter() - began
        except OSError:
            pass
        time.sleep(0.01)


def usage(processes: list[psutil.Process]) -> tuple[float, int]:
    """Seconds on a core, and the times that one was taken. The scheduler counts in nanoseconds, not in ticks."""
    files = [path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]
    rows = [path.read_text().split() for path in files]
    return sum(int(row[0]) for row in rows) / 1e9, sum(int(row[2]) for row in rows)


def report_rest(daemon: Daemon, label: str, seconds: float) -> None:
    time.sleep(3)
    main = psutil.Process(daemon.process.pid)
    processes = [main, *main.children(recursive=True)]
    before = usage(processes)
    time.sleep(seconds)
    busy, wakes = ((new - old) / seconds for new, old in zip(usage(processes), before, strict=True))
    memory, threads = sum(p.memory_info().rss for p in processes), sum(p.num_threads() for p in processes)
    print(f"{label}: {memory / 1e6:.0f} MB, {busy:.2%} of a core, {wakes:.0f} wake-ups a second, {threads} threads")


def command_seconds(command: list[object], daemon: Daemon) -> float:
    environment, began = clean_environment(GPUD_URL=daemon.url, **ISOLATED), time.perf_counter()
    subprocess.run(command, cwd=CHECKPOINTS, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="a gpud to measure, such as the single executable")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=30, help="of rest")
    parser.add_argument("--model", help="also measure the rest with this model deployed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        program = options.program.absolute() if options.program else install(Path(folder))
        starts = []
        for run in range(options.runs):  # each is a first start, which also makes the database and the tokens
            if run:
                daemons.all[-1].stop()
            daemon = daemons.new(f"idle-{run}", launcher=[program], env=ISOLATED, devices="")
            starts.append(seconds_to_ready(daemon))
        print(f"ready after {spread(starts, 2)} s")
        report_rest(daemon, "idle", options.seconds)

        timed = {"python -c pass": [sys.executable, "-c", "pass"]}
        timed |= {" ".join(["gpud", *words]): [program, *words] for words in COMMANDS}
        for label, command in timed.items():
            print(f"{label}: {spread((1000 * command_seconds(command, daemon) for _ in range(options.runs)), 0)} ms")
        if options.model:
            daemon.deploy(options.model)
            report_rest(daemon, "idle with a model", options.seconds)
        daemon.stop()


if __name__ == "__main__":
    main()
