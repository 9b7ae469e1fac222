"""Between a standby and the leader. A standby hears no heartbeats, so its directory is a copy of the leader's."""

import contextlib
import http.client
import itertools
import threading
import time
from collections.abc import Callable

from msgspec import Struct

from gpud.control.controller import Controller
from gpud.control.etcd.election import Election
from gpud.dialer import Dialer, PeerConnection
from gpud.errors import GpudError, NotLeader
from gpud.http import error_in, unreachable
from gpud.loop import Loop
from gpud.protocol import wire
from gpud.protocol.directory import Directory
from gpud.protocol.leadership import Leadership
from gpud.protocol.wire import Credentials
from gpud.tls import CONTROLLER
from gpud.tokens import ADMIN, read_token

STATE_PATH = "/api/v1/controllers/leader"
HOLD_SECONDS = 1.0
"""How long the leader holds a standby's question while nothing changes."""
LEADER_SECONDS = 12.0
"""How long a request waits for a leader. An election takes four, and etcd's absence is known after six."""


class LeaderState(Struct, frozen=True):
    leadership: Leadership
    serial: int
    """Rises whenever the other two change."""
    directory: Directory | None = None
    credentials: Credentials | None = None
    """Both are left out if the standby has them."""

    @property
    def version(self) -> str:
        return f"{self.leadership.founding}.{self.leadership.term}.{self.serial}"


class LeaderLink:
    """Both ends: `state` is what a leader tells, and the loop asks for that while another leads."""

    def __init__(self, election: Election, controller: Callable[[], Controller]) -> None:
        self.loop = Loop("leader-copy", self._step, 0.2)
        self._election, self._controller = election, controller
        self._dialer = Dialer(lambda: controller().authority.certificate)  # encrypted even where tokens are off
        self._lock, self._turns = threading.Lock(), itertools.count()
        self._told: tuple[Directory, Credentials] | None = None
        self._serial = 0
        self._taken: LeaderState | None = None
        self._silent_since: float | None = None

    def leader(self) -> Leadership:
        """Another controller's."""
        election = self._election
        leader = election.leader
        if leader is None or election.term:
            raise NotLeader(f"no controller leads, since {election.outage or 'an election is under way'}")
        return leader

    def wait_for_leader(self) -> None:
        deadline = time.monotonic() + LEADER_SECONDS
        while not self._election.leader and time.monotonic() < deadline:
            time.sleep(0.05)

    def has_gone(self, url: str) -> bool:
        """Whether no more is to be expected from a controller that has led."""
        election, silent_since = self._election, self._silent_since
        if election.leader and election.leader.controllers[0] != url:
            return url not in election.others
        return silent_since is not None and time.monotonic() - silent_since > LEADER_SECONDS

    def connect(self, url: str) -> PeerConnection:
        return self._dialer.connect(url.removeprefix("http://"), CONTROLLER, 1.0)

    def open(
        self, url: str, method: str, path: str, body: bytes | None, timeout: float
    ) -> tuple[PeerConnection, http.client.HTTPResponse]:
        """Calls another controller as the admin. Close the connection once the reply has been read."""
        token = read_token(self._controller().settings.folder / f"{ADMIN}.token")
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(self.connect(url)))
            try:
                connection.sock.settimeout(timeout)
                connection.request(method, path, body, {"Authorization": f"Bearer {token}"})
                reply = connection.getresponse()
                if reply.status >= 300:
                    raise error_in(reply.status, reply.read())
            except (OSError, http.client.HTTPException) as error:
                raise unreachable(url, error) from None
            stack.pop_all()
        return connection, reply

    def post(self, path: str, message: object, timeout: float) -> bytes:
        """To the leader."""
        return self._call(self.leader().controllers[0], "POST", path, wire.encode(message), timeout)

    def state(self, known: str, hold: bool) -> LeaderState:
        deadline = time.monotonic() + (HOLD_SECONDS if hold else 0)
        while (state := self._own_state()).version == known:
            if time.monotonic() >= deadline:
                return LeaderState(state.leadership, state.serial)
            time.sleep(0.02)
        return state

    def refresh(self) -> None:
        """So that what the leader has just answered also holds here."""
        with contextlib.suppress(GpudError):
            self._ask(self.leader().controllers[0], hold=False)

    def _own_state(self) -> LeaderState:
        if (leadership := self._election.leadership()) is None:
            raise NotLeader("this controller does not lead")
        with self._lock:
            controller = self._controller()
            now = controller.directory, controller.credentials
            if now != self._told:
                self._serial += 1
            self._told = now
            return LeaderState(leadership, self._serial, *now)

    def _step(self) -> float | None:
        election = self._election
        if election.outage and (others := election.others):  # only they can tell of a later leader
            with contextlib.suppress(GpudError):
                self._ask(others[next(self._turns) % len(others)], hold=False)
        try:
            self._ask(self.leader().controllers[0], hold=True)
        except GpudError:
            self._silent_since = None if election.term else self._silent_since or time.monotonic()
            return None
        self._silent_since = None
        return 0.02

    def _ask(self, url: str, hold: bool) -> None:
        path = f"{STATE_PATH}?known={self._taken.version if self._taken else ''}&hold={int(hold)}"
        state = wire.decode(self._call(url, "GET", path, None, 1.0 + (HOLD_SECONDS if hold else 0)), LeaderState)
        self._election.hear(state.leadership)
        with self._lock:
            controller = self._controller()
            if state.directory and state.credentials and self._is_news(state) and not controller.is_deciding:
                self._taken, controller.directory, controller.credentials = state, state.directory, state.credentials

    def _is_news(self, state: LeaderState) -> bool:
        """Answers may overtake each other."""
        taken, leadership = self._taken, state.leadership
        if leadership.is_older_than(self._election.leader):
            return False
        if taken is None or taken.leadership.founding != leadership.founding:
            return True
        return (leadership.term, state.serial) > (taken.leadership.term, taken.serial)

    def _call(self, url: str, method: str, path: str, body: bytes | None, timeout: float) -> bytes:
        connection, reply = self.open(url, method, path, body, timeout)
        with contextlib.closing(connection):
            try:
                return reply.read()
            except (OSError, http.client.HTTPException) as error:
                raise unreachable(url, error) from None
