"""A chat template, run in a process of its own (`sandbox.py`) that starts with the first chat."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpud.errors import Invalid, Unavailable
from gpud.sizes import format_size

SECONDS = 5.0
"""Of CPU time for one prompt, so that a busy machine does not count against a template."""
MEMORY_BYTES = 512 * 2**20
INPUT_BYTES = 16 * 2**20
"""Messages, tools and variables, as JSON. A million tokens take about a quarter of this."""


class Template:
    def __init__(self, source: str, seconds: float = SECONDS) -> None:
        self.source = source
        self._seconds = seconds
        self._lock = threading.Lock()
        self._sandbox: _Sandbox | None = None

    def reads(self, variable: str) -> bool:
        with self._lock:
            return variable in self._running().names

    def render(self, variables: Mapping[str, Any]) -> str:
        line = _encode(variables)
        with self._lock:
            prompt: str = self._running().ask(line)
        return prompt

    def _running(self) -> "_Sandbox":
        if not self._sandbox or self._sandbox.process.poll() is not None:
            self._sandbox = _Sandbox(self.source, self._seconds)
        return self._sandbox


class _Sandbox:
    def __init__(self, source: str, seconds: float) -> None:
        self._seconds = seconds
        limits = json.dumps([seconds, MEMORY_BYTES, 2 * INPUT_BYTES])
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sandbox.py"), limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a traceback could quote a prompt
            start_new_session=True,  # Ctrl-C is for the daemon, which finishes its requests first
        )
        weakref.finalize(self, _end, self.process)
        self.names = frozenset(self.ask(_encode(source)))

    def ask(self, line: bytes) -> Any:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(line)
            self.process.stdin.flush()
        if not (answer := self.process.stdout.readline()).endswith(b"\n"):
            if (status := self.process.wait()) == -signal.SIGPROF:
                raise Invalid(f"the chat template took more than {self._seconds:g} s on these messages")
            raise Unavailable(f"the process that runs the chat template ended with status {status}")
        reply = msgspec.json.decode(answer)
        if "error" in reply:
            raise Invalid(f"the chat template {reply['error']}")
        return reply["result"]


def _encode(value: object) -> bytes:
    try:
        line = msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise Invalid(f"the chat template or a special token is not Unicode text: {error.reason}") from None
    if len(line) > INPUT_BYTES:
        raise Invalid(f"messages, tools and chat_template_kwargs may have {format_size(INPUT_BYTES)} in all")
    return line + b"\n"


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
