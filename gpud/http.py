"""Calls to a gpud daemon. They never go through a proxy from the environment."""

import contextlib
import http.client
import json
import os
import re
import socket
import ssl
import threading
import weakref
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter

from gpud import tls
from gpud.config import base_url, default_data_dir, is_loopback
from gpud.errors import GpudError, Invalid, Unauthorized, Unavailable, from_reply
from gpud.files import user_path
from gpud.protocol import wire
from gpud.tokens import read_token

SYSTEM_DATA_DIR = "/var/lib/gpud-moe"
CONNECT_SECONDS = 3.0
_CONTROLLER_NAME = tls.daemon_name(tls.CONTROLLER)


class Unreachable(Unavailable):
    pass


class WrongCertificate(Unreachable):
    pass


class Unproven(Unauthorized):
    """The token is wrong, or the other end is an impostor. A caller cannot tell which."""


class Pin(NamedTuple):
    """Whom a call must reach."""

    context: ssl.SSLContext
    name: str


class Client:
    """Calls one daemon. Over `https://`, a certificate must be one that this machine trusts."""

    def __init__(self, url: str, token: str = "", timeout: float = 60.0, pin: Pin | None = None) -> None:
        """With a `pin`, calls are encrypted whatever the URL's scheme, and reach only the daemon that it names."""
        self.url = base_url(url)
        self.token = token
        self._timeouts, self._pin = (CONNECT_SECONDS, timeout), pin
        self._local = threading.local()
        self._sessions: weakref.WeakSet[requests.Session] = weakref.WeakSet()

    def send(self, method: str, path: str, **options: Any) -> requests.Response:
        """Raises the error that the daemon answers with."""
        headers = options.pop("headers", {}) | ({"Authorization": f"Bearer {self.token}"} if self.token else {})
        options.setdefault("timeout", self._timeouts)
        pin, url = self._pin, self.url
        if pin:
            url, options["allow_redirects"] = _with_https(url), False
        try:
            response = self._session(pin).request(method, url + path, headers=headers, **options)
        except requests.RequestException as error:
            raise unreachable(self.url, error) from None
        if not response.ok:
            raise error_in(response.status_code, response.content)
        return response

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        response = self.send(method, path, json=body, params=query)
        try:
            return response.json() if response.content else None
        except ValueError:
            raise GpudError(f"{self.url} does not answer like a gpud daemon") from None

    def close(self) -> None:
        """Drop the idle connections of every thread."""
        for session in list(self._sessions):
            session.close()

    def _session(self, pin: Pin | None) -> requests.Session:
        if not hasattr(self._local, "session") or self._local.pin != pin:
            session = direct_session()
            if pin:
                session.mount("https://", _PinnedAdapter(pin))
            self._local.session, self._local.pin = session, pin
            self._sessions.add(session)
        found: requests.Session = self._local.session
        return found


class ControllerClient(Client):
    """Calls a controller, and sends its token only once the other end has proven that it knows that token.

    An `https://` URL may also lead to a certificate that this machine trusts, such as a reverse proxy's. Without a
    token there is nothing to prove, and the URL is used as it is.
    """

    def send(self, method: str, path: str, **options: Any) -> requests.Response:
        is_https, timeout = urlsplit(self.url).scheme == "https", options.get("timeout", self._timeouts)
        if self.token and not self._pin and not is_https:
            self._learn_authority(timeout)
        try:
            return super().send(method, path, **options)
        except WrongCertificate as error:  # nothing was sent
            if not self.token:
                raise
            first_cause = error
        self._learn_authority(timeout)
        try:
            return super().send(method, path, **options)
        except WrongCertificate:
            if is_https:  # the proof may have come through a proxy, whose own certificate will be mended
                self._pin = None
            raise first_cause from None

    def _learn_authority(self, timeout: float | tuple[float, float]) -> None:
        """`timeout` is the call's own: one for connecting and one for reading, or one for both."""
        token = self.token
        connect_seconds, read_seconds = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        answer = _ask_for_authority(self.url, tls.hint_at(token), connect_seconds, read_seconds)
        if not answer.is_proven_by(token):
            raise Unproven(
                f"the token is not valid at {self.url}, or that is not this pool's controller: "
                "it cannot prove that it knows the token, which was not sent"
            )
        self._pin = Pin(tls.trusting(answer.certificate), _CONTROLLER_NAME)


def _ask_for_authority(url: str, hint: str, connect_seconds: float, read_seconds: float) -> tls.ProvenAuthority:
    """Nothing that the other end says counts yet, not even the kind of its error."""
    try:
        parts = urlsplit(_with_https(url))
        stranger = http.client.HTTPConnection(parts.hostname or "", parts.port or 443, connect_seconds)
        with contextlib.closing(stranger):
            stranger.connect()
            stranger.sock = tls.trusting_anybody().wrap_socket(stranger.sock, server_hostname=_CONTROLLER_NAME)
            stranger.sock.settimeout(read_seconds)
            stranger.request("GET", f"{parts.path}{tls.AUTHORITY_PATH}?hint={hint}")
            with stranger.getresponse() as reply:
                status, body = reply.status, reply.read(2**16)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise unreachable(url, error) from None
    if status >= 500:
        raise Unreachable(f"cannot reach {url}: {error_in(status, body)}")
    try:
        return wire.decode(body, tls.ProvenAuthority)
    except Invalid:
        raise Unproven(f"{url} does not answer like a controller: {error_in(status, body)}") from None


class _PinnedAdapter(HTTPAdapter):
    def __init__(self, pin: Pin) -> None:
        super().__init__()
        self._options = {"ssl_context": pin.context, "server_hostname": pin.name}

    def get_connection_with_tls_context(self, request: Any, *_: Any, **__: Any) -> Any:
        return self.poolmanager.connection_from_url(request.url, pool_kwargs=self._options)

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """The inherited one would add the public authorities."""


def _with_https(url: str) -> str:
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("/")
    port = ":80" if scheme == "http" and not re.search(r":[0-9]+$", host) else ""
    return f"https://{host}{port}{slash}{path}"


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


def open_connection(address: str, timeout: float) -> http.client.HTTPConnection:
    """`address` is HOST:PORT, or the absolute path of a Unix socket."""
    if address.startswith("/"):
        return _UnixConnection(address, timeout)
    return http.client.HTTPConnection(address, timeout=timeout)


def direct_session() -> requests.Session:
    """Of the environment it heeds only the certificate authorities."""
    session = requests.Session()
    session.trust_env, session.verify = False, os.environ.get("REQUESTS_CA_BUNDLE") or True
    return session


def path_of(collection: str, name: str, *rest: object) -> str:
    if not name.strip("."):
        raise Invalid(f"{name!r} is not a name")
    return "/".join(["/api/v1", collection, quote(name, safe=""), *map(str, rest)])


def local_token(url: str) -> str:
    """A token goes only to the address of the daemon that it belongs to, which that daemon wrote beside it."""
    found = []
    for folder in filter(None, (os.environ.get("GPUD_DATA_DIR"), str(default_data_dir()), SYSTEM_DATA_DIR)):
        with contextlib.suppress(OSError, ValueError, Invalid):
            wanted = urlsplit(url)
            own = urlsplit((file := user_path(folder) / "url").read_text().strip())
            if own.port == wanted.port and (own.hostname == wanted.hostname or is_loopback(wanted.hostname or "")):
                found.append((file.stat().st_mtime, read_token(file.with_name("admin.token"))))
    return max(found, default=(0, ""))[1]  # the others are from daemons that have stopped


def error_in(status: int, body: bytes) -> GpudError:
    try:
        error = json.loads(body)["error"]
        return from_reply(status, error["message"], error.get("code"), error.get("param"))
    except (ValueError, KeyError, TypeError):
        return GpudError(f"HTTP {status}: {body[:200].decode(errors='replace')}")


def unreachable(url: str, error: BaseException) -> Unreachable:
    """With the root cause. An error of gpud's own in the chain was merely being handled when the call was made."""
    while (cause := error.__cause__ or error.__context__) and not isinstance(cause, GpudError):
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return WrongCertificate(f"{url} shows a wrong certificate: {error.verify_message}")
    if isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return Unreachable(f"cannot reach {url}: it does not speak TLS, so it is an older gpud or a plain HTTP proxy")
    return Unreachable(f"cannot reach {url}: {getattr(error, 'strerror', None) or error}")
