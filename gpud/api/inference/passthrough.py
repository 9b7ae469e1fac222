"""An OpenAI request for an outside engine: passed on as it is, and measured on its way back."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import flask
import msgspec
from msgspec import Struct

from gpud.api.inference.relay import Relay, Upstream
from gpud.engine.meter import Meter, Stopwatch
from gpud.errors import Busy, GpudError, Invalid, Unavailable, message_in
from gpud.worker.external.instance import EngineEndpoint, EngineInstance


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(Struct):
    index: int = 0
    text: str | None = None
    delta: dict[str, Any] | None = None

    @property
    def has_token(self) -> bool:
        return bool(self.text) or any(value for key, value in (self.delta or {}).items() if key != "role")


class _Reply(Struct):
    """As much of a reply, or of one event, as is measured."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Tally:
    """One request's part in a meter."""

    def __init__(self, meter: Meter) -> None:
        meter.requests.inc()
        self.failed = False
        self._meter, self._usage, self._events = meter, _Usage(), 0
        self._first, self._watches = Stopwatch(meter), dict[int, Stopwatch]()

    def see(self, data: bytes) -> None:
        try:
            reply = msgspec.json.decode(data.removeprefix(b"data:"), type=_Reply)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return  # a comment, or something else that the client gets all the same
        self._usage, self.failed = reply.usage or self._usage, self.failed or reply.error is not None
        for choice in reply.choices if data.startswith(b"data:") else ():
            if choice.has_token:
                self._watches.setdefault(choice.index, copy.copy(self._first)).tick()
                self._events += 1

    def close(self, abandoned: bool) -> None:
        meter, usage = self._meter, self._usage
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        meter.prompt_tokens.inc(max(usage.prompt_tokens or 0, 0))
        meter.cached_tokens.inc(max(cached or 0, 0))
        meter.output_tokens.inc(max(usage.completion_tokens or self._events, 0))
        meter.failures.inc(self.failed and not abandoned)


def pass_through(
    relay: Relay, instance: EngineInstance, path: str, body: bytes, abandoned: Callable[[], bool]
) -> flask.Response:
    with contextlib.ExitStack() as stack:
        door = stack.enter_context(instance.serve())
        tally = _Tally(door.meter)
        stack.callback(lambda: tally.close(abandoned()))
        upstream = Upstream(f"instance {door.name}", door.address, door.key, partial(_refusal, door), tally.see)
        try:
            response = relay.send(upstream, path, body, abandoned)
        except GpudError as error:
            tally.failed = error.status >= 500
            raise
        response.call_on_close(stack.pop_all().close)
        return response


def _refusal(door: EngineEndpoint, status: int, body: bytes) -> GpudError:
    """In gpud's own shape."""
    message = door.secrets.hide(message_in(body))[:4096] or f"the engine answered with status {status}"
    if status in (401, 403):  # which is not the caller's fault
        return GpudError(f"the engine of {door.name} refused gpud's key; check key_variable in its entry")
    kinds: dict[int, type[GpudError]] = {429: Busy, 501: Invalid, 503: Unavailable}
    return kinds.get(status, Invalid if 400 <= status < 500 else GpudError)(message)
