"""A chat template, run in processes of its own (`sandbox.py`) that start when chats need them."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpud.engine.text.turns import CallerTurns
from gpud.errors import Invalid, Unavailable
from gpud.sizes import format_size

SECONDS = 5.0
"""Of CPU time for one prompt, so that a busy machine does not count against a template."""
MEMORY_BYTES = 512 * 2**20
INPUT_BYTES = 16 * 2**20
"""Messages, tools and variables, as JSON. A million tokens take about a quarter of this."""
PROCESSES = 4
"""At most, for one template. A second starts only when two callers ask at once."""


class TemplateFailed(Invalid):
    """The template raised an error, which other input might avoid."""

    def __init__(self, message: str, on_purpose: bool) -> None:
        super().__init__(message)
        self.on_purpose = on_purpose


class Template:
    """Renders prompts within limits of time and memory. One caller's slow prompts do not hold up another's."""

    def __init__(self, source: str, seconds: float = SECONDS) -> None:
        self.source = source
        self._seconds = seconds
        self._turns = CallerTurns(PROCESSES)
        self._lock = threading.Lock()
        self._idle: list[_Sandbox] = []
        self._names: frozenset[str] | None = None

    def reads(self, variable: str) -> bool:
        if self._names is None:
            with self._sandbox("") as sandbox:
                return variable in sandbox.names
        return variable in self._names

    def render(self, variables: Mapping[str, Any], caller: str = "", most_bytes: int = INPUT_BYTES) -> str:
        with self._sandbox(caller) as sandbox:
            prompt: str = sandbox.ask(_encode(variables, most_bytes))
        return prompt

    @contextlib.contextmanager
    def _sandbox(self, caller: str) -> Iterator["_Sandbox"]:
        with self._turns.take(caller):
            with self._lock:
                self._idle = [sandbox for sandbox in self._idle if sandbox.process.poll() is None]
                idle = self._idle.pop() if self._idle else None
            sandbox = idle or _Sandbox(self.source, self._seconds)
            self._names = sandbox.names
            try:
                yield sandbox
            finally:
                with self._lock:
                    self._idle.append(sandbox)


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
        self.names = frozenset(self.ask(_encode(source, INPUT_BYTES)))

    def ask(self, line: bytes) -> Any:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(line)
            self.process.stdin.flush()
        answer = self.process.stdout.readline()
        if not answer.endswith(b"\n"):
            status = self.process.wait()
            if status == -signal.SIGPROF:
                raise Invalid(f"the chat template took more than {self._seconds:g} s on these messages")
            raise Unavailable(f"the process that runs the chat template ended with status {status}")
        reply = msgspec.json.decode(answer)
        if "result" in reply:
            return reply["result"]
        message = f"the chat template {reply['error']}"
        raise Invalid(message) if reply["cause"] == "limit" else TemplateFailed(message, reply["cause"] == "refusal")


def _encode(value: object, most_bytes: int) -> bytes:
    try:
        line = msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise Invalid(f"the chat template or a special token is not Unicode text: {error.reason}") from None
    if len(line) > most_bytes:
        raise Invalid(f"messages, tools and chat_template_kwargs may have {format_size(INPUT_BYTES)} in all")
    return line + b"\n"


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
