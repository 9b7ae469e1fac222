"""The worker's side of the exchange. Each one is also its heartbeat."""

import contextlib
import itertools
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from gpud.config import Settings
from gpud.dialer import Dialer
from gpud.errors import Conflict, Forbidden, Gone, GpudError, Invalid, NotFound, NotLeader, Unauthorized, describe
from gpud.http import Unproven, Unreachable
from gpud.loop import Loop, backoff
from gpud.protocol import wire
from gpud.protocol.wire import Enrolment, Reply, Report, Status, Target, WorkerInfo
from gpud.tokens import read_token, rehash, write_private
from gpud.worker.certificate import WorkerCertificate
from gpud.worker.directory import DirectoryCopy
from gpud.worker.link import Link
from gpud.worker.peer_keys import ask_neighbours, with_newest_keys

log = logging.getLogger(__name__)

LONGEST_KEY_WAIT = 10.0
_REFUSALS = (Conflict, Forbidden, Invalid, NotFound, Unauthorized)


class Follower(Protocol):
    introduction: WorkerInfo
    target: Target

    def set_target(self, target: Target) -> None: ...

    def status(self) -> Status: ...

    def suspects(self) -> list[int]: ...

    def take_tokens(self) -> dict[int, dict[int, int]]: ...


class Sync:
    """Reports to the controller and fetches the target. While the controller is away, it stands in for that."""

    def __init__(self, settings: Settings, link: Link, follower: Follower, identity: str, boot: str) -> None:
        self.loop = Loop("sync", self._step, settings.heartbeat_seconds)
        self.key_loop = Loop("peer-keys", self._ask_for_keys, LONGEST_KEY_WAIT)
        self.directory = DirectoryCopy(settings.folder if settings.may_outlive_controller else None, self.loop.wake)
        self.certificate = WorkerCertificate(settings, identity)
        self.dialer = Dialer(self.certificate.authority_for_calls)
        self.admitted = threading.Event()
        """Set once there is a target, from the controller or from disk."""
        self.on_refusal: Callable[[GpudError], None] = lambda _: None
        """For a worker that is turned away before it has served."""
        self.on_rejoin: Callable[[], None] = lambda: None
        """For the first exchange after a failed one."""
        self._link, self._follower, self._identity, self._boot = link, follower, identity, boot
        self._remote, self._interval = settings.may_outlive_controller, settings.heartbeat_seconds
        self._credential_path, self._target_path = settings.folder / "worker.token", settings.folder / "target.json"
        self._known: Status | None = None
        """The status that the controller has. None also makes the worker introduce itself."""
        self._is_stopping = self._is_in_touch = False
        self.outlives_controller = self._remote
        """Or else it stops with its own, and says nothing of that, so that its placement outlasts the restart."""
        self._unanswered: set[int] = set()
        self._serials = itertools.count(1)
        self._target: Target | None = None
        self._saved: Target | None = None
        self._target_lock = threading.RLock()
        self._save_failure, self._key_rounds = "", 0
        self._failures, self._failure = 0, ""
        if self._credential_path.exists():
            link.credential = read_token(self._credential_path)

    def suspect(self, worker: int) -> None:
        """Has the controller probe a worker that has failed a request."""
        self._unanswered.add(worker)
        self.loop.wake()

    def announce_stop(self) -> None:
        """So that its instances are replaced while they finish their requests."""
        self._is_stopping = self.outlives_controller
        self.loop.wake()

    def stop(self) -> None:
        self.key_loop.stop(0)
        self.loop.stop()
        if self.outlives_controller and self._is_in_touch:
            with contextlib.suppress(GpudError):
                self._link.exchange(Report(boot=self._boot, goodbye=True))

    def _step(self) -> float:
        began = time.monotonic()
        try:
            reply = self._exchange()
        except Gone as error:
            with self._target_lock:
                self._target = None
                self._target_path.unlink(missing_ok=True)
            self.directory.forget()
            self._follower.set_target(replace(self._follower.target, models=[], peers=[], callers=[]))
            return self._fail(error)
        except GpudError as error:
            if not self.admitted.is_set() and isinstance(error, _REFUSALS):
                self._failure = str(error)  # whoever hears of it logs it
                self.on_refusal(error)
            elif not self.admitted.is_set():
                self._resume()
            return self._fail(error)
        if self._failures:
            log.info("in touch with the controller again")
            self.on_rejoin()
        self._is_in_touch = True
        self._failures, self._failure, self._interval = 0, "", reply.interval
        if reply.resend:
            self._known = None
            return 0.01
        if reply.certificate:  # before the target, which brings callers
            self.certificate.take(reply.certificate)
        self.directory.take(reply, began)  # first, so that no alias leads to a model that the target retires
        if reply.target and reply.target != self._target:
            self._adopt(reply.target)
        self._save()
        self.directory.save()
        return reply.interval if self.admitted.is_set() else 0.05  # without a target it admits no nudge

    def _exchange(self) -> Reply:
        follower = self._follower
        # In this order, or a status from before an eviction could go up with the version that asked for it.
        version, status = follower.target.version, follower.status()
        report = Report(
            boot=self._boot,
            serial=next(self._serials),
            target_version=version,
            directory_version=self.directory.version,
            introduction=None if self._known else follower.introduction,
            status=None if status == self._known else status,
            suspects=follower.suspects(),
            unanswered=[self._unanswered.pop() for _ in range(len(self._unanswered))],
            stopping=self._is_stopping,
            tokens=follower.take_tokens(),
            certificate_request=self.certificate.request(introducing=not self._known),
        )
        self._known = None
        try:
            reply = self._link.exchange(report)
        except Unauthorized as refusal:
            self._enrol(refusal)
            return Reply(interval=self._interval, resend=True)
        self._known = status
        return reply

    def _enrol(self, refusal: Unauthorized) -> None:
        enrolment = Enrolment(identity=self._identity, boot=self._boot, introduction=self._follower.introduction)
        try:
            self._link.credential = self._link.enrol(enrolment).credential
        except Unauthorized:
            if isinstance(refusal, Unproven) and self._target_path.exists():
                raise Unreachable(str(refusal)) from None  # a stranger's word must not stop a worker that serves
            raise
        write_private(self._credential_path, self._link.credential.encode())

    def _adopt(self, target: Target) -> None:
        with self._target_lock:
            self._target = target
            self._follower.set_target(target)
            self.admitted.set()

    def _save(self) -> None:
        """A write that fails costs no heartbeat, and is tried again after the next."""
        with self._target_lock:
            if not self._remote or self._target is None or self._target is self._saved:
                return
            try:
                write_private(self._target_path, wire.encode(self._target))
                self._saved, self._save_failure = self._target, ""
            except OSError as error:
                if describe(error) != self._save_failure:
                    log.error("cannot store the target, which a restart without the controller needs: %s", error)
                self._save_failure = describe(error)

    def _resume(self) -> None:
        """Serve on the stored target while the controller is away. Keys may have been revoked since it was stored."""
        with contextlib.suppress(OSError, Invalid):
            self._saved = wire.decode(self._target_path.read_bytes(), Target)
            stored = _with_lookup_hashes(self._saved)
            self.directory.load()
            self._adopt(with_newest_keys(stored, ask_neighbours(stored, self.dialer)))
            self._save()

    def _ask_for_keys(self) -> float | None:
        """For as long as the controller is away, since a neighbour with newer keys may start or return later."""
        if not self._failures or (asked_with := self._target) is None:
            return None
        newest = with_newest_keys(asked_with, ask_neighbours(asked_with, self.dialer))
        with self._target_lock:
            if self._target is asked_with and newest is not asked_with:
                log.info("took newer keys from another worker")
                self._adopt(newest)
            self._save()
        self._key_rounds += 1
        return backoff(self._key_rounds, 0.25, LONGEST_KEY_WAIT)

    def _fail(self, error: GpudError) -> float:
        if str(error) != self._failure:
            log.warning("no exchange with the controller: %s", error)
        self._is_in_touch &= error.code == NotLeader.code  # by its goodbye, there may be a leader again
        self._failures, self._failure = self._failures + 1, str(error)
        if self._failures == 1:
            self.directory.note_absence()
            self._key_rounds = 0
            self.key_loop.wake()
        # Never so long that a controller that has just restarted would give this worker up.
        return backoff(self._failures, 0.1, 1.5 * self._interval) * random.uniform(0.7, 1)


def _with_lookup_hashes(stored: Target) -> Target:
    if stored.credentials.rehashed:
        return stored
    roles = {rehash(stored_hash): role for stored_hash, role in stored.credentials.roles.items()}
    return replace(stored, credentials=replace(stored.credentials, roles=roles, rehashed=True))
