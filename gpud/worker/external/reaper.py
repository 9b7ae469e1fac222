"""Stands between a worker and an outside engine, so that no process of the engine outlives the worker.

It leads a new process group, and reads the command and its environment as one line of JSON. When its standard input
ends, however the worker went, or when the engine ends, it ends every descendant and exits with the engine's status.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading

import psutil

GRACE_SECONDS = 3.0
"""From SIGTERM to SIGKILL."""
CANNOT_RUN = 127
_PR_SET_CHILD_SUBREAPER = 36


def main() -> int:
    command, environment = json.loads(sys.stdin.buffer.readline())
    # Descendants that leave the group and lose their parent come to this process, where they can be found.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    try:
        engine = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[_tripwire()])
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        return CANNOT_RUN

    def await_worker() -> None:
        os.read(sys.stdin.fileno(), 1)
        over.set()

    def await_engine() -> None:
        engine.wait()
        over.set()

    threading.Thread(target=await_worker, daemon=True).start()
    (waiter := threading.Thread(target=await_engine)).start()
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
