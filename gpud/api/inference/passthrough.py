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
        self._is_exact = False
        """No token has come since the engine last gave its own count."""
        self._first, self._watches = Stopwatch(meter), dict[int, Stopwatch]()

    def tokens(self) -> TokenCounts:
        """So far. Until the engine gives its count, each event with text is taken for one token."""
        counts = self._counts
        return counts if self._is_exact else counts._replace(output=max(counts.output, self._events))

    def see(self, data: bytes) -> None:
        seen = self._dialect.measure(data)
        self.failed = self.failed or seen.failed
        for choice in seen.choices_with_a_token:
            self._watches.setdefault(choice, copy.copy(self._first)).tick()
            self._events, self._is_exact = self._events + 1, False
        if seen.counts:
            self._counts = TokenCounts(*map(max, self._counts, seen.counts))
            self._is_exact = seen.counts.output > 0

    def close(self, abandoned: bool) -> None:
        meter, counts = self._meter, self.tokens()
        meter.prompt_tokens.inc(counts.prompt)
        meter.cached_tokens.inc(counts.cached)
        meter.output_tokens.inc(counts.output)
        meter.failures.inc(self.failed and not abandoned)


def pass_through(relay: Relay, instance: EngineInstance, request: InferenceRequest, late: bool) -> flask.Response:
    for_usage = request.dialect.fields_for_usage(request.fields)
    fields = _salted(request) | for_usage
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(instance.serve(late))
        tally = _Tally(endpoint.meter, request.dialect)
        stack.callback(lambda: tally.close(request.interest.is_over()))
        request.receipt.read_tokens = tally.tokens

        def edit(event: bytes) -> bytes:
            tally.see(event)
            request.receipt.failed = tally.failed
            return b"" if for_usage and request.dialect.is_only_usage(event) else event

        headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        title = f"instance {endpoint.name}"
        upstream = Upstream(title, endpoint.address, headers, partial(_refusal, endpoint), tally.see, edit)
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
