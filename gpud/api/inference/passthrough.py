"""A request for an outside engine: passed on with its caller's salt, and measured on its way back."""

import contextlib
import copy
import hashlib
import re
from functools import partial

import flask

from gpud.api.http.json_bodies import Fields, as_field, parse
from gpud.api.http.request_limit import held_until_sent
from gpud.api.inference.dialect import Dialect, InferenceRequest
from gpud.api.inference.relay import Relay, Upstream
from gpud.engine.generation import TokenCounts
from gpud.engine.meter import Meter, Stopwatch
from gpud.errors import Busy, ContextExceeded, GpudError, Invalid, Unavailable, message_in
from gpud.worker.external.instance import EngineEndpoint, EngineInstance

_TOO_LONG = re.compile(rb"exceed_context_size_error|context_length_exceeded|(maximum|model's) context length")
"""As llama-server, OpenAI, vLLM and SGLang say it."""


class _Tally:
    """One request's part in a meter."""

    def __init__(self, meter: Meter, dialect: Dialect) -> None:
        meter.requests.inc()
        self.failed = False
        self._meter, self._dialect = meter, dialect
        self._counts, self._events = TokenCounts(0, 0, 0), 0
        self._first, self._watches = Stopwatch(meter), dict[int, Stopwatch]()

    def see(self, data: bytes) -> None:
        seen = self._dialect.measure(data)
        self.failed = self.failed or seen.failed
        if seen.counts:
            self._counts = TokenCounts(*map(max, self._counts, seen.counts))
        for choice in seen.choices_with_a_token:
            self._watches.setdefault(choice, copy.copy(self._first)).tick()
            self._events += 1

    def close(self, abandoned: bool) -> None:
        meter, counts = self._meter, self._counts
        meter.prompt_tokens.inc(counts.prompt)
        meter.cached_tokens.inc(counts.cached)
        meter.output_tokens.inc(counts.output or self._events)
        meter.failures.inc(self.failed and not abandoned)


def pass_through(relay: Relay, instance: EngineInstance, request: InferenceRequest, late: bool) -> flask.Response:
    fields = _salted(request)
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(instance.serve(late))
        tally = _Tally(endpoint.meter, request.dialect)
        stack.callback(lambda: tally.close(request.interest.is_over()))
        headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        title = f"instance {endpoint.name}"
        upstream = Upstream(title, endpoint.address, headers, partial(_refusal, endpoint), watch=tally.see)
        try:
            return held_until_sent(relay.send(upstream, request, fields), stack)
        except GpudError as error:
            tally.failed = error.status >= 500
            raise


def _salted(request: InferenceRequest) -> Fields:
    """vLLM and SGLang share cached prefixes only between requests with the same `cache_salt`."""
    own = parse(request.fields.get("cache_salt", b"null"), str | None, "`cache_salt`") or ""
    salt = hashlib.sha256(f"{request.caller} {own}".encode()).hexdigest()
    return request.fields | {"cache_salt": as_field(salt)}


def _refusal(endpoint: EngineEndpoint, status: int, body: bytes) -> GpudError:
    """In gpud's own shape."""
    message = endpoint.secrets.hide(message_in(body))[:4096] or f"the engine answered with status {status}"
    if status in (401, 403):  # which is not the caller's fault
        return GpudError(f"the engine of {endpoint.name} refused gpud's key; check key_variable in its entry")
    if status == 400 and _TOO_LONG.search(body):
        return ContextExceeded(f"the prompt is too long: {message}")
    kinds: dict[int, type[GpudError]] = {429: Busy, 501: Invalid, 503: Unavailable}
    return kinds.get(status, Invalid if 400 <= status < 500 else GpudError)(message)
