"""Calls to a gpud daemon. They never go through a proxy from the environment."""

import json
import os
import threading
from typing import Any

import requests

from gpud.errors import GpudError, Unavailable, from_reply


class Unreachable(Unavailable):
    pass


class Client:
    def __init__(self, url: str, token: str = "", timeout: float = 60.0) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.token = token
        self._timeout = timeout
        self._local = threading.local()

    def send(self, method: str, path: str, **options: Any) -> requests.Response:
        """Raises the error that the daemon answers with."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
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

    def _session(self) -> requests.Session:
        if not hasattr(self._local, "session"):
            self._local.session = session = requests.Session()
            session.trust_env = False
            session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        found: requests.Session = self._local.session
        return found


def error_in(status: int, body: bytes) -> GpudError:
    try:
        error = json.loads(body)["error"]
        return from_reply(error["type"], status, error["message"])
    except (ValueError, KeyError, TypeError):
        return GpudError(f"HTTP {status}: {body[:200].decode(errors='replace')}")


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
