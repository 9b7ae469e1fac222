"""Calls to a gpud daemon. They never go through a proxy from the environment."""

import contextlib
import http.client
import json
import os
import socket
import threading
import weakref
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from gpud.config import base_url, default_data_dir, is_loopback
from gpud.errors import GpudError, Invalid, Unavailable, from_reply
from gpud.files import user_path
from gpud.tokens import read_token

SYSTEM_DATA_DIR = "/var/lib/gpud-moe"


class Unreachable(Unavailable):
    pass


class Client:
    def __init__(self, url: str, token: str = "", timeout: float = 60.0) -> None:
        self.url = base_url(url)
        self.token = token
        self._timeout = timeout
        self._local = threading.local()
        self._sessions: weakref.WeakSet[requests.Session] = weakref.WeakSet()

    def send(self, method: str, path: str, **options: Any) -> requests.Response:
        """Raises the error that the daemon answers with."""
        headers = options.pop("headers", {}) | ({"Authorization": f"Bearer {self.token}"} if self.token else {})
        options.setdefault("timeout", (3.0, self._timeout))
        try:
            response = self._session().request(method, self.url + path, headers=headers, **options)
        except requests.RequestException as error:
            raise Unreachable(f"cannot reach {self.url}: {_root_cause(error)}") from None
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

    def _session(self) -> requests.Session:
        if not hasattr(self._local, "session"):
            self._local.session = session = direct_session()
            self._sessions.add(session)
        found: requests.Session = self._local.session
        return found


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


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
