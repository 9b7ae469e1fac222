"""Who calls, and who may call what."""

import ipaddress
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import flask

from gpud.api.http.json_bodies import parse_field
from gpud.api.http.routing import PUBLIC, client_left, read_fields
from gpud.config import is_loopback
from gpud.errors import Forbidden, Invalid, Unauthorized, Unavailable
from gpud.protocol.wire import KeyLimits
from gpud.tokens import ADMIN, INFER, JOIN, RELAY, WORKER, lookup_hash, token_hash

CALLER_HEADER = "X-Gpud-Caller"
"""Whom another daemon passes a request on for. It is believed from nobody else."""
ANONYMOUS, COORDINATOR = "anonymous", "coordinator"
"""The callers without a token: everybody while tokens are off, and those that are known by their address."""
REVOKED = "the token was revoked, or expired, while this request was open"

Header = Callable[[str], str | None]


class Caller(NamedTuple):
    """Who asks. Callers share no cached prefixes, and each has its share of what is scarce."""

    id: str
    """Opaque, and the same on every daemon."""
    role: str | None = None
    revoked: Callable[[], bool] = lambda: False
    key: KeyLimits | None = None
    """Of an API key that was shown to this daemon."""
    peer: int | None = None
    """The daemon that has passed the request on: a worker's id, or 0 for the controller."""

    @property
    def relayed(self) -> bool:
        """Another daemon is the request's entrance, and sees to its limits and its usage."""
        return self.peer is not None

    @property
    def name(self) -> str:
        """For people. No key's name has brackets. The token that infers without being a key is a benchmark's."""
        if self.key:
            return self.key.name
        return "(benchmark)" if self.role == INFER else f"({self.role or self.id})"

    def may_use(self, asked_for: str, model: str) -> bool:
        """`model` is the own name of what was asked for."""
        return self.key is None or self.key.permits(asked_for, model)

    def check_may_use(self, asked_for: str, model: str) -> None:
        if self.key and not self.may_use(asked_for, model):
            allowed = ", ".join(self.key.models or [])
            raise Forbidden(f"the key {self.key.name} may not use {asked_for!r}; its models are: {allowed}", "model")


class Access(NamedTuple):
    """A daemon's rules for tokens."""

    guarded: Callable[[], bool]
    role_of: Callable[[str], str | None]
    trusted: Callable[[], Sequence[tuple[str, str]]]
    """Networks, each with a model that it may ask without a token."""
    check_informed: Callable[[], None] = lambda: None
    """Raises while the tokens are not known yet."""
    keys: Callable[[], Mapping[str, KeyLimits]] = dict
    """The API keys, by hash."""
    peer_of: Callable[[str], int | None] = lambda _: None
    """Which other daemon a token is from."""

    def admit(self, roles: Collection[str]) -> None:
        """`roles` may call the route that is asked for, beside admin."""
        guarded = self.guarded()
        flask.g.caller = caller = self.identify(flask.request.headers.get)
        if not guarded:
            _check_local(flask.request)
        if caller.key and caller.key.has_expired and PUBLIC not in roles:
            raise Unauthorized(f"the key {caller.key.name} expired at {caller.key.expires_at:%Y-%m-%dT%H:%M:%SZ}")
        # A worker's credential also says which worker it is, so it is needed even while tokens are off.
        if PUBLIC in roles or not (guarded or WORKER in roles):
            return
        self.check_informed()
        if not bearer_token():
            if _is_coordinator(flask.request, self.trusted()):
                return
            raise Unauthorized("this request needs a token: send `Authorization: Bearer TOKEN`")
        if caller.role is None:
            raise Unauthorized("the token is not valid here")
        if caller.role != ADMIN and caller.role not in roles:
            raise Forbidden(f"a token with the role `{caller.role}` may not use this route")

    def identify(self, header: Header) -> Caller:
        """Who the request is from, if it is admitted at all."""
        token = _token_in(header)
        if (peer := self.peer_of(token)) is not None:  # which hangs up when the key behind the request is revoked
            return Caller(header(CALLER_HEADER) or RELAY, RELAY, lambda: self.peer_of(token) is None, peer=peer)
        role = self.role_of(token) if token else None
        if role is None:
            return Caller(COORDINATOR if self.guarded() else ANONYMOUS)
        name = token_hash(f"caller {token}")[:32]
        digest = lookup_hash(token)

        def revoked() -> bool:
            key = self.keys().get(digest)
            return self.role_of(token) is None or (key is not None and key.has_expired)

        return Caller(name, role, revoked, self.keys().get(digest))

    def may_send_body(self, header: Header, address: str) -> bool:
        """Asked before the body is read, so that a stranger cannot fill the memory or the disk."""
        if not self.guarded():
            return True
        if token := _token_in(header):
            return self.role_of(token) in (ADMIN, INFER, JOIN, WORKER) or self.peer_of(token) is not None
        return bool(_models_for(address, self.trusted()))


def current_caller() -> Caller:
    caller: Caller = flask.g.caller
    return caller


class Interest:
    """Whether the current request is still to be answered. Any thread may ask, at any time."""

    def __init__(self) -> None:
        self._revoked = current_caller().revoked
        self._left = client_left()
        # A relayed one hears of a stop from its instance, and its entrance then goes on elsewhere.
        stopped, is_entrance = flask.current_app.extensions["stopped"], not current_caller().relayed
        self._stopped: Callable[[], bool] = lambda: is_entrance and stopped.is_set()

    def is_over(self) -> bool:
        return self._left() or self._revoked() or self._stopped()

    def check(self) -> None:
        if self._revoked():
            raise Unauthorized(REVOKED)
        if self._left():
            raise ClientLeft("the client has left")
        if self._stopped():
            raise Unavailable("this daemon is stopping, and could not wait for the rest of the answer")


class ClientLeft(Invalid):
    """Nobody reads this one. Its status is the one that nginx logs for such a request."""

    status = 499


def bearer_token() -> str:
    return _token_in(flask.request.headers.get)


def _token_in(header: Header) -> str:
    scheme, _, token = (header("Authorization") or "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else (header("X-Api-Key") or "").strip()


def _models_for(host: str | None, trusted: Sequence[tuple[str, str]]) -> list[str]:
    address = ipaddress.ip_address(host or "0.0.0.0")
    address = getattr(address, "ipv4_mapped", None) or address
    return [model for network, model in trusted if address in ipaddress.ip_network(network)]


def _is_coordinator(request: flask.Request, trusted: Sequence[tuple[str, str]]) -> bool:
    """It sends no token, so it is known by its address. That says nothing of whoever is behind a proxy or a browser."""
    if not trusted or _proxy_header(request) or "Origin" in request.headers:
        return False
    if not (models := _models_for(request.remote_addr, trusted)):
        return False
    if (request.endpoint or "").startswith("POST /v1/"):
        if parse_field(read_fields(), "model") not in models:
            raise Forbidden(f"without a token, this address may only ask for the `model` {', '.join(models)}")
        return True
    return request.endpoint == "GET /metrics"


def _proxy_header(request: flask.Request) -> str | None:
    names = (name for name, _ in request.headers)
    return next((name for name in names if name.lower().startswith(("x-forwarded-", "forwarded", "x-real-ip"))), None)


def _check_local(request: flask.Request) -> None:
    """Without tokens, only a program on this machine may call: no web page, and nobody behind a proxy."""
    hint = "set require_token = true to serve such callers"
    if name := _proxy_header(request):
        raise Forbidden(f"the {name} header shows that this request came through a proxy; {hint}")
    host = request.headers.get("Host", "localhost")
    try:
        local = "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        raise Forbidden(f"the Host {host!r} is not this machine's loopback address; {hint}")
    if (origin := request.headers.get("Origin")) not in (None, f"{request.scheme}://{host}"):
        raise Forbidden(f"the Origin {origin!r} is foreign; {hint}")
