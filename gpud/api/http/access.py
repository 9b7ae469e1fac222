"""Who may call what."""

import ipaddress
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import flask

from gpud.api.http.routing import PUBLIC, read_json
from gpud.config import is_loopback
from gpud.errors import Forbidden, Unauthorized
from gpud.tokens import ADMIN, INFER, JOIN, WORKER


class Access(NamedTuple):
    guarded: Callable[[], bool]
    role_of: Callable[[str], str | None]
    trusted: Callable[[], Sequence[tuple[str, str]]]
    """Networks, each with a model that it may ask without a token."""
    check_informed: Callable[[], None] = lambda: None
    """Raises while the tokens are not known yet."""

    def check(self, roles: Collection[str]) -> None:
        """`roles` may call the route that is asked for, beside admin."""
        guarded = self.guarded()
        if not guarded:
            _check_local(flask.request)
        # A worker's credential also says which worker it is, so it is needed even while tokens are off.
        if PUBLIC in roles or not (guarded or WORKER in roles):
            return
        self.check_informed()
        if not (token := bearer_token()):
            if _is_coordinator(flask.request, self.trusted()):
                return
            raise Unauthorized("this request needs a token: send `Authorization: Bearer TOKEN`")
        if (role := self.role_of(token)) is None:
            raise Unauthorized("the token is not valid here")
        if role != ADMIN and role not in roles:
            raise Forbidden(f"a token with the role `{role}` may not use this route")

    def may_send_body(self, authorization: str, address: str) -> bool:
        """Asked before the body is read, so that a stranger cannot fill the memory or the disk."""
        if not self.guarded():
            return True
        if _token_in(authorization):
            return self.role_in(authorization) in (ADMIN, INFER, JOIN, WORKER)
        return bool(_models_for(address, self.trusted()))

    def role_in(self, authorization: str) -> str | None:
        return self.role_of(token) if (token := _token_in(authorization)) else None


def bearer_token() -> str:
    return _token_in(flask.request.headers.get("Authorization", ""))


def _token_in(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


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
    if request.endpoint in ("POST /v1/completions", "POST /v1/chat/completions"):
        if read_json().get("model") not in models:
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
    if (origin := request.headers.get("Origin")) not in (None, f"http://{host}"):
        raise Forbidden(f"the Origin {origin!r} is foreign; {hint}")
