"""One run of an outside engine: its command line, its environment, and its processes."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import psutil

from gpud.config import PLACEHOLDER, Backend, is_loopback
from gpud.protocol.wire import DeviceInfo, EngineTarget
from gpud.tokens import new_token
from gpud.worker.external import reaper
from gpud.worker.external.address import EngineAddress
from gpud.worker.external.log import EngineLog, Secrets

INHERITED = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "CUDA_HOME")
"""The rest of the daemon's environment may hold secrets, or settings that would make an engine listen elsewhere."""


class Launch(NamedTuple):
    """All that one run is started with."""

    command: list[str]
    environment: dict[str, str]
    key: str
    """Empty for an engine that takes none."""
    secrets: Secrets
    address: EngineAddress


def plan_launch(
    entry: Backend, wish: EngineTarget, values: Mapping[str, object], gpus: Sequence[DeviceInfo], address: EngineAddress
) -> Launch:
    """`values` fill the entry's placeholders. What came through the API is checked again, and never filled."""
    values = {**values, "port": address.port, "socket": address.socket}

    def fill(text: str) -> str:
        return PLACEHOLDER.sub(lambda match: str(values[match[1]]), text)

    command = [*map(fill, entry.command), *entry.offer.arguments(wish.parameters, wish.env)]
    environment = {name: os.environ[name] for name in INHERITED if name in os.environ}
    environment |= {name: fill(text) for name, text in entry.env.items()} | wish.env
    environment |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": _visible(gpus)}
    key = new_token() if entry.key_variable else ""
    if entry.key_variable:
        environment[entry.key_variable] = key
    fixed = [text for text in entry.env.values() if not PLACEHOLDER.search(text)]
    return Launch(command, environment, key, Secrets([key, *fixed, *wish.env.values()]), address)


def _visible(gpus: Sequence[DeviceInfo]) -> str:
    """gpud's own numbers count within the GPUs that it was shown."""
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    numbers = [int(gpu.name.removeprefix("cuda:")) for gpu in gpus]
    return ",".join(shown.split(",")[n].strip() if shown else str(n) for n in numbers)


class EngineProcess:
    """A started engine: its reaper, under which all its processes run, and the threads that read and await that."""

    def __init__(self, launch: Launch, log: EngineLog, on_end: Callable[[], None]) -> None:
        self.ended = threading.Event()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", "-m", reaper.__name__],
            env={name: value for name, value in os.environ.items() if not name.startswith("GPUD_")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._reaper.stdin and self._reaper.stdout
        self._lifeline = self._reaper.stdin
        output = io.TextIOWrapper(self._reaper.stdout, "utf-8", "replace")

        def capture() -> None:
            with output:
                log.capture(output, launch.secrets)

        def wait() -> None:
            self._reaper.wait()
            reader.join(1.0)  # for the last words, unless a process that got away holds the pipe
            self.ended.set()
            on_end()

        reader = threading.Thread(target=capture, name="engine-log", daemon=True)
        reader.start()
        threading.Thread(target=wait, name="engine-wait", daemon=True).start()
        command = reaper.EngineCommand(launch.command, launch.environment, **launch.address._asdict())
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(json.dumps(command._asdict()).encode() + b"\n")
            self._lifeline.flush()

    @property
    def outcome(self) -> str:
        """Once it has ended."""
        status = self._reaper.returncode
        number = -status if status < 0 else status - 128
        if number in set(signal.Signals):
            return f"was killed by {signal.Signals(number).name}"
        return f"exited with status {status}"

    def exposed_at(self, port: int) -> str | None:
        """An address beyond loopback on which one of its processes serves that port."""
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._reaper.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    for held in process.net_connections("tcp"):
                        host = held.laddr.ip.removeprefix("::ffff:") if held.status == psutil.CONN_LISTEN else ""
                        if host and held.laddr.port == port and not is_loopback(host):
                            return host
        return None

    def close(self) -> None:
        """Returns once all its processes are gone, and their memory with them."""
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()
        self.ended.wait()
