"""Stands between a worker and an outside engine, so that no process of the engine outlives the worker.

It leads a new process group, and reads an `EngineCommand` as one line of JSON. When its standard input ends, however
the worker went, or when the engine ends, it ends every descendant and exits with the engine's status.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import psutil

from gpud.worker.external.network import enter_own_network, forward

GRACE_SECONDS = 3.0
"""From SIGTERM to SIGKILL."""
CANNOT_RUN = 127
_PR_SET_CHILD_SUBREAPER = 36
_NO_NETWORK = (
    "cannot give the engine a network of its own, without which other users could reach it: {cause}. Allow user "
    "namespaces for gpud, or in its entry use {{socket}} for {{port}}, or set private_network = false"
)


class EngineCommand(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    own_network: bool
    port: int | None
    socket: str | None
    """In a private folder, which goes with the engine. If there is a port too, this leads to it."""


def main() -> int:
    command = EngineCommand(**json.loads(sys.stdin.buffer.readline()))
    try:
        return _run(command)
    finally:
        if command.socket:
            shutil.rmtree(os.path.dirname(command.socket), ignore_errors=True)


def _run(command: EngineCommand) -> int:
    try:
        if command.own_network:
            enter_own_network()
    except OSError as error:
        print(_NO_NETWORK.format(cause=error.strerror), flush=True)
        return CANNOT_RUN
    if command.socket and command.port:
        forward(command.socket, command.port)
    # Descendants that leave the group and lose their parent come to this process, where they can be found.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    try:
        engine = subprocess.Popen(
            command.arguments, env=command.environment, stdin=subprocess.DEVNULL, pass_fds=[_tripwire()]
        )
    except OSError as error:
        print(f"cannot run {command.arguments[0]}: {error.strerror}", flush=True)
        return CANNOT_RUN

    def await_worker() -> None:
        os.read(sys.stdin.fileno(), 1)
        over.set()

    def await_engine() -> None:
        engine.wait()
        over.set()

    threading.Thread(target=await_worker, daemon=True).start()
    waiter = threading.Thread(target=await_engine)
    waiter.start()
    over.wait()
    living = _signal_descendants(signal.SIGTERM)
    waiter.join(GRACE_SECONDS)
    if waiter.is_alive():
        engine.kill()
        waiter.join()
    while living:  # one may fork while the others are killed
        living = _signal_descendants(signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.wait()
    return engine.returncode if engine.returncode >= 0 else 128 - engine.returncode


def _tripwire() -> int:
    """A pipe for the engine to hold. Should this process be killed too, the kernel itself then kills the group."""
    held, _ = os.pipe()
    fcntl.fcntl(held, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(held, fcntl.F_SETFL, os.O_ASYNC)
    return held


def _signal_descendants(number: int) -> int:
    """Returns how many there were."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return len(descendants)


if __name__ == "__main__":
    sys.exit(main())
