"""Who may call what."""

from collections.abc import Callable, Collection
from typing import NamedTuple
from urllib.parse import urlsplit

import flask

from gpud.api.routing import PUBLIC
from gpud.config import is_loopback
from gpud.errors import Forbidden, Unauthorized
from gpud.tokens import ADMIN, WORKER


class Access(NamedTuple):
    guarded: Callable[[], bool]
    role_of: Callable[[str], str | None]

    def check(self, roles: Collection[str]) -> None:
        """`roles` may call the route that is asked for, beside admin."""
        guarded = self.guarded()
        if not guarded:
            _check_local(flask.request)
        # A worker's credential also says which worker it is, so it is needed even while tokens are off.
        if PUBLIC in roles or not (guarded or WORKER in roles):
            return
        if not (token := bearer_token()):
            raise Unauthorized("this daemon needs a token: send `Authorization: Bearer TOKEN`")
        if (role := self.role_of(token)) is None:
            raise Unauthorized("the token is not valid here")
        if role != ADMIN and role not in roles:
            raise Forbidden(f"a token with the role `{role}` may not use this route")


def bearer_token() -> str:
    scheme, _, token = flask.request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _check_local(request: flask.Request) -> None:
    """Without tokens, only a program on this machine may call: no web page, and nobody behind a proxy."""
    hint = "set require_token = true to serve such callers"
    for name, _ in request.headers:
        if name.lower().startswith("x-forwarded-") or name.lower() in ("forwarded", "x-real-ip"):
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
