"""Keeps one coordinator told of the instances that serve: a thread that sends, and one that probes."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace
from prometheus_client import Counter, Gauge

from gpud.control.coordinators import announced
from gpud.control.coordinators.announced import Announcement, AnnouncementRecord, CoordinatorRow, Sight
from gpud.control.coordinators.motor import TIMEOUT, Motor
from gpud.control.coordinators.sights import sights_of
from gpud.control.decide import views
from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.control.store.store import Store
from gpud.errors import Conflict, GpudError, Invalid, Unavailable
from gpud.loop import REPEAT_LOG_SECONDS, Loop, backoff

log = logging.getLogger(__name__)

DOUBT_SECONDS = 300.0
"""How late a message that seemed to fail may still arrive."""

_UP = Gauge("gpud_coordinator_up", "1 if the coordinator answered its last probe", ["coordinator"])
_DEPTH = Gauge("gpud_coordinator_queue_depth", "Messages that wait to be sent to it", ["coordinator"])
_AGE = Gauge("gpud_coordinator_queue_age_seconds", "How long those have waited", ["coordinator"])
_SENT = Counter("gpud_coordinator_events", "Messages sent to it", ["coordinator", "type", "outcome"])


class Announcer:
    """Sends one coordinator the difference between what it was told and the instances as last observed."""

    def __init__(self, motor: Motor, store: Store, clock: Callable[[], float]) -> None:
        self.motor, self.settings, self._store, self._clock = motor, motor.settings, store, clock
        self.sender = Loop(f"coordinator-{motor.url}", self.send, 3.0)
        self.prober = Loop(f"coordinator-probe-{motor.url}", self.probe, motor.settings.probe_seconds)
        row = store.coordinators.by_name.get(motor.url)
        self._record = row.record if row else AnnouncementRecord()
        self.model = self._record.model
        """The one that is followed, or empty."""
        self._sights: Mapping[int, Sight] | None = None
        self._set_wanted, self._set_at, self._last_set = False, clock(), Announcement("add", [])
        self._cleared_for: Announcement | None = None
        self._ready: bool | None = None
        self._missed = self._failures = 0
        self._queued_at, self._logged_at = clock(), -math.inf
        self._doubt_until = clock() + (DOUBT_SECONDS if self._record.outbox else 0)
        self._undecided = False

    def start(self) -> None:
        _UP.labels(self.motor.url)  # prometheus-client 0.21 cannot remove a series that does not exist
        _DEPTH.labels(self.motor.url).set_function(lambda: len(self._record.outbox))
        _AGE.labels(self.motor.url).set_function(lambda: self._clock() - self._queued_at if self._record.outbox else 0)
        self.sender.start()
        self.prober.start()

    def stop(self, patience: float) -> None:
        self.sender.stop(patience)
        self.prober.stop(patience)
        for metric in (_UP, _DEPTH, _AGE):
            metric.remove(self.motor.url)

    def observe(self, world: World, notes: views.Notes) -> None:
        model = self._choose([model for model in world.models.values() if model.backend != "experts"])
        self.model = model.name if model else ""
        sights = sights_of(world, notes, self.model)
        if sights != self._sights:
            self._sights = sights
            if not self._failures:
                self.sender.wake()

    def send(self) -> float | None:
        """Returns how long to wait."""
        if (sights := self._sights) is None:
            return None
        period = self.settings.set_seconds or math.inf
        try:
            self._tell(sights)
            if self._set_wanted or self._clock() >= self._set_at + period:
                self._send_set()
        except Unavailable:
            self._failures += 1
            return backoff(self._failures, 0.05, 2.0)
        self._failures = 0
        return 0 if sights is not self._sights else min(max(self._set_at + period - self._clock(), 0), 3.0)

    def send_last(self, sights: Mapping[int, Sight]) -> None:
        """One try, which no message of the sender's may overtake."""
        with contextlib.suppress(Unavailable):
            if self.sender.stop(TIMEOUT):
                self._tell(sights)

    def probe(self) -> None:
        try:
            ready = self.motor.ready()
        except GpudError as error:
            self._missed += 1
            self._complain(error)
            if self._missed == 2:
                self._ready = None
        else:
            if self._ready is None:
                log.info("coordinator %s answers", self.motor.url)
            if self._ready is None or (self._ready and not ready):
                self._set_wanted = True
                self.sender.wake()
            self._ready, self._missed = ready, 0
        _UP.labels(self.motor.url).set(not self._missed)

    def _choose(self, models: list[ModelRow]) -> ModelRow | None:
        """Deploying a second model does not take the first from a coordinator that names none."""
        if len(models) == 1 and not self.settings.model:
            chosen: ModelRow | None = models[0]
        else:
            chosen = next((model for model in models if model.name == (self.settings.model or self.model)), None)
        undecided = bool(models and not chosen and not self.settings.model)
        if undecided and not self._undecided:
            log.warning("coordinator %s gets no instance: there are several models; name one for it", self.motor.url)
        self._undecided = undecided
        return chosen

    def _tell(self, sights: Mapping[int, Sight]) -> None:
        self._drain()
        before = replace(self._record, model=self.model)
        stored = self._keep(announced.advance(before, sights))
        if not stored:
            # A pause that a restart forgot could never be undone. A `del` needs no memory.
            pausing = {entry.id for m in self._record.outbox if m.event == "pause" for entry in m.entries}
            self._record = announced.advance(before, {n: sight for n, sight in sights.items() if n not in pausing})
        self._drain()

    def _drain(self) -> None:
        while self._record.outbox:
            message, *rest = self._record.outbox
            refusal = self._post(message)
            if refusal:
                self._set_wanted = True
            else:
                log.info("coordinator %s: %s %s", self.motor.url, message.event, _names(message))
            self._keep(replace(self._record, outbox=rest))

    def _send_set(self) -> None:
        self._set_wanted = False
        *first, whole = announced.repair(self._record, self._clock() < self._doubt_until)
        for message in first:
            self._post(message)
        refusal = self._post(whole)
        if isinstance(refusal, Conflict) and whole != self._cleared_for:
            # It knows one of these ids from elsewhere, and only an empty set makes it forget that.
            self._post(Announcement("set", []))
            self._cleared_for = whole
            refusal = self._post(whole)
        if not refusal and whole != self._last_set:
            log.info("coordinator %s: set %s", self.motor.url, _names(whole))
            self._last_set = whole
        self._set_at = self._clock()

    def _post(self, message: Announcement) -> Invalid | Conflict | None:
        """Returns why it was refused for good, so that it holds up no other. Raises if it should be sent again."""
        if self._store.may_be_deposed:
            raise Unavailable("another controller may lead by now")
        try:
            self.motor.send(message)
        except GpudError as error:
            _SENT.labels(self.motor.url, message.event, "failed").inc()
            self._doubt_until = self._clock() + DOUBT_SECONDS
            self._complain(error)
            if isinstance(error, Invalid | Conflict):
                return error
            self._set_wanted = True
            raise
        _SENT.labels(self.motor.url, message.event, "ok").inc()
        if message.event in ("add", "set") and self._ready is not None:
            self._ready = bool(message.entries)  # so that a restart before the next probe shows as a change
        return None

    def _keep(self, new: AnnouncementRecord) -> bool:
        """False if it could not be stored. A full disk must not stop the telling."""
        if new == self._record:
            return True
        if not self._record.outbox:
            self._queued_at = self._clock()
        self._record, table = new, self._store.coordinators
        try:
            with self._store.transaction():
                if row := table.by_name.get(self.motor.url):
                    table.change(row, record=new)
                else:
                    table.add(CoordinatorRow(name=self.motor.url, record=new))
        except Unavailable:
            return False
        return True

    def _complain(self, error: GpudError) -> None:
        if self._clock() - self._logged_at >= REPEAT_LOG_SECONDS:
            self._logged_at = self._clock()
            log.warning("coordinator %s: %s", self.motor.url, error)


def _names(message: Announcement) -> str:
    return ", ".join(entry.name for entry in message.entries) or "nothing"
