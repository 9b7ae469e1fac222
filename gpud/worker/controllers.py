"""The controllers that a worker may call."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import requests
from msgspec import Struct

from gpud.errors import GpudError, Invalid, NotLeader, Unavailable
from gpud.http import ControllerClient, Unproven, Unreachable
from gpud.protocol import wire
from gpud.protocol.leadership import Allegiance, Leadership
from gpud.tokens import write_private

log = logging.getLogger(__name__)

LEARNED = "controllers.json"


class _Learned(Struct):
    given: list[str]
    """With other ones, the worker may have been moved to another pool."""
    newest: Leadership


class Controllers:
    """Sends each call to the controller that answered the last, or else to the others in turn."""

    def __init__(self, given: list[str], folder: Path | None) -> None:
        """Those that it learns of are kept in `folder`, for a restart at a time when the given ones are down."""
        self._given, self._path = given, folder / LEARNED if folder else None
        self.allegiance = Allegiance(given, self._recall())
        self._clients: dict[tuple[str, str], ControllerClient] = {}
        """By URL and role."""

    def send(self, role: str, token: str, method: str, path: str, **options: Any) -> requests.Response:
        failures: list[GpudError] = []
        for url in self.allegiance.in_turn():
            client = self._clients.setdefault((url, role), ControllerClient(url))
            client.token = token
            try:
                return client.send(method, path, **options)
            except (Unavailable, Unproven) as error:
                if not isinstance(error, Unreachable | Unproven) and error.code != NotLeader.code:
                    raise
                failures.append(error)
                self.allegiance.give_up(url)
        raise min(failures, key=_vagueness)

    def hear(self, claim: Leadership | None) -> None:
        """Raises if the reply that this came with must not be obeyed."""
        before = self.allegiance.newest
        self.allegiance.hear(claim)
        newest = self.allegiance.newest
        if newest is None or newest == before:
            return
        if before is None or before.controllers[0] != newest.controllers[0]:
            log.info("the controller at %s leads", newest.controllers[0])
        if self._path:
            with contextlib.suppress(OSError):  # which the storing of the target tells of
                write_private(self._path, wire.encode(_Learned(self._given, newest)))

    def _recall(self) -> Leadership | None:
        with contextlib.suppress(OSError, Invalid):
            if self._path and (learned := wire.decode(self._path.read_bytes(), _Learned)).given == self._given:
                return learned.newest
        return None


def _vagueness(error: GpudError) -> int:
    """A standby's word says the most, and a connection that failed the least."""
    return 0 if error.code == NotLeader.code else 1 if isinstance(error, Unproven) else 2
