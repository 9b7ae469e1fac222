"""The coordinator's HTTP protocol (MindIE Motor), in its three generations."""

import contextlib
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests

from gpud.config import Coordinator, base_url
from gpud.control.coordinators.announced import Announcement, Entry
from gpud.errors import Conflict, Invalid, Unavailable
from gpud.http import direct_session
from gpud.tokens import given_token

TIMEOUT = 2.0


@dataclass(frozen=True)
class Motor:
    """The client for one coordinator. Two are equal if their settings and keys are."""

    settings: Coordinator
    url: str
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, settings: Coordinator) -> "Motor":
        headers = {"X-Motor-Management-Key": given_token(settings.key_file)} if settings.key_file else {}
        return cls(settings, base_url(settings.url), headers)

    def ready(self) -> bool:
        """False while it has no instance. A standby counts as absent."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return bool(self._request("GET", "/readiness?status=normal").json()["ready"])
        raise Unavailable("its /readiness does not answer like a coordinator's")

    def send(self, message: Announcement) -> None:
        """Raises Invalid or Conflict where sending the same again is of no use."""
        event = message.event
        if self.settings.generation == 1 and event == "resume":  # an `add` follows each
            return
        if self.settings.generation == 1 and event == "pause":
            event = "del"
        instances = [self._instance(entry) for entry in message.entries]
        self._request("POST", "/instances/refresh", json={"event": event, "instances": instances})

    def exchange(self, method: str, path: str, **options: Any) -> requests.Response:
        with direct_session() as session:
            options |= {"headers": self.headers, "timeout": TIMEOUT, "allow_redirects": False}
            return session.request(method, self.url + path, **options)

    def _instance(self, entry: Entry) -> dict[str, Any]:
        address = urlsplit(f"//{entry.address}")
        endpoint = {"id": 0, "ip": address.hostname, "business_port": str(address.port), "status": "normal"}
        if self.settings.generation < 3:
            endpoint["mgmt_port"] = str(address.port)
        names = {"job_name": entry.name, "model_name": entry.model, "role": "union", "status": "active"}
        return {"id": entry.id, **names, "endpoints": {address.hostname: {"0": endpoint}}}

    def _request(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            reply = self.exchange(method, path, **options)
        except requests.RequestException as error:
            raise Unavailable(f"it does not answer ({type(error).__name__})") from None
        if reply.status_code in (400, 422):
            raise Invalid(f"it refuses this ({reply.text[:200]!r}); is its generation {self.settings.generation}?")
        if reply.status_code == 409:
            raise Conflict(f"it has another instance under one of these ids ({reply.text[:200]!r})")
        if reply.status_code != 200:
            raise Unavailable(f"it answers with HTTP {reply.status_code}")
        return reply
