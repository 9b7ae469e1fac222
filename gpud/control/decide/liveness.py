"""Which workers are alive. This lives in memory only, and every time here is of the controller's monotonic clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from gpud.config import Settings
from gpud.protocol.wire import Status

BEATS_PER_SECOND = 200
"""The most that a fleet sends by default. In a larger one the interval stretches."""


@dataclass
class WorkerHealth:
    """What this process of the controller has heard from one worker."""

    beat_at: float
    since: float
    """When `state` last changed, or the controller last came back."""
    state: Literal["ready", "not_ready", "unreachable"] = "ready"
    cause: str = ""
    interval: float = 0.0
    """What the worker was last told."""
    stopping: bool = False
    """It finishes its open requests, and will then say goodbye."""
    said_goodbye: bool = False
    closed: bool = False
    """Its machine turned a probe's connection down, and no heartbeat has come since."""
    excused: bool = False
    """It was lost in a mass silence, which others have begun to return from."""
    heartbeat_at: datetime | None = None
    status: Status | None = None
    """None until this process of the worker has reported to this process of the controller."""
    serial: int = 0
    """Of the last report that was taken."""
    target_version: str = ""
    probe_at: float = 0.0
    suspects: dict[int, float] = field(default_factory=dict)
    """The workers that its routers cannot reach, and since when it has said so."""
    severed: frozenset[int] = frozenset()
    """Those of them that have been ready all the while, for as long as it takes to notice a silence."""

    @property
    def current_status(self) -> Status | None:
        """None while it is silent, since its last report may no longer be true."""
        return None if self.state == "not_ready" else self.status

    @property
    def last_heard(self) -> str:
        """A time, and not a duration, so that a message stays true."""
        return f"{self.heartbeat_at:%Y-%m-%dT%H:%M:%SZ}" if self.heartbeat_at else "before the controller started"


class Liveness:
    """Turns heartbeats, probes and the passing of time into each worker's health."""

    def __init__(self, settings: Settings, workers: Iterable[int], now: float) -> None:
        self.health = {worker: WorkerHealth(now, now) for worker in workers}
        self.settings = settings
        self._checked_at = self._awake_since = now

    @property
    def interval(self) -> float:
        return self.settings.heartbeat_seconds * max(len(self.health) / BEATS_PER_SECOND, 1)

    def beat(self, worker: int, now: float) -> bool:
        """Returns whether the worker was given up for silent."""
        health = self.health.setdefault(worker, WorkerHealth(now, now))
        health.beat_at, health.interval, health.closed = now, self.interval, False
        returned = health.state == "not_ready"
        if returned:
            self._welcome(health, now)
            health.said_goodbye, health.probe_at = False, now
        return returned

    def note_suspects(self, worker: int, suspects: Iterable[int], now: float) -> bool:
        """Returns whether that changed which workers it is severed from."""
        health, limit = self.health[worker], self.settings.missed_heartbeats * self.interval
        before = health.severed
        ready = [number for number in suspects if number in self.health and self.health[number].state == "ready"]
        health.suspects = {number: max(health.suspects.get(number, now), self.health[number].since) for number in ready}
        health.severed = frozenset(number for number, since in health.suspects.items() if now - since >= limit)
        return health.severed != before

    def leave(self, worker: int, now: float) -> None:
        health = self.health[worker]
        health.state, health.cause, health.since = "not_ready", "it was stopped", now
        health.said_goodbye, health.status = True, Status()

    def probed(self, worker: int, failure: str, now: float, closed: bool = False) -> bool:
        """Record a probe of the worker's channel. Returns whether that changed its health."""
        health = self.health.get(worker)
        if health is None or health.state == "not_ready":
            return False
        health.probe_at = now + (self.interval if failure else 5 * self.interval)
        # One that beats on behind a firewall is not taken for dead again with each probe.
        health.closed = closed and (
            health.state == "ready" or health.closed or now - health.beat_at > 2 * self.interval
        )
        if (health.state == "unreachable") == bool(failure):
            return False
        if failure:
            health.state, health.since = "unreachable", now
            health.cause = f"its channel does not answer: {failure}"
        else:
            self._welcome(health, now)
        return True

    def check(self, now: float) -> list[int]:
        """Mark the workers that have fallen silent, and return them."""
        self._notice_absence(now)
        silent = []
        for worker, health in self.health.items():
            limit = self.settings.missed_heartbeats * max(health.interval, self.interval)
            if health.state != "not_ready" and now - health.beat_at > limit:
                health.state, health.cause, health.since = "not_ready", f"no heartbeat since {health.last_heard}", now
                silent.append(worker)
        return silent

    def past_grace(self, now: float) -> set[int]:
        self._notice_absence(now)
        return {
            worker
            for worker, health in self.health.items()
            if health.said_goodbye or (health.state != "ready" and now - health.since >= self.settings.grace_seconds)
        }

    def confirmed_dead(self, now: float) -> set[int]:
        """Those whose process has ended or whose heartbeats have. A missed ping may mean no more than a busy moment.

        A silence counts one beat after it was noticed, by when it shows whether most workers share it.
        """
        self._notice_absence(now)
        dead = {
            worker
            for worker, health in self.health.items()
            if health.closed or (health.state == "not_ready" and now - health.since >= self.interval)
            if not health.excused
        }
        return set() if dead and self.mass_silence else dead

    def awake_since(self, now: float) -> float:
        """When the controller started, or last came back from a stall. No timer counts from before then."""
        self._notice_absence(now)
        return self._awake_since

    @property
    def mass_silence(self) -> bool:
        """Most workers are lost at once, which says more about the controller's own network than about them."""
        staying = [health for health in self.health.values() if not health.said_goodbye]
        lost = sum(health.state != "ready" for health in staying)
        return lost >= 3 and 2 * lost > len(staying)

    def _welcome(self, health: WorkerHealth, now: float) -> None:
        """After a mass silence the workers come back one by one, so the grace of the others starts again."""
        if self.mass_silence:
            for other in self.health.values():
                if other.state != "ready":
                    other.since, other.excused = now, True
        health.state, health.cause, health.since, health.excused = "ready", "", now, False

    def _notice_absence(self, now: float) -> None:
        """If the controller itself has stood still, every timer starts again."""
        if now - self._checked_at > 2 * self.settings.heartbeat_seconds:
            self._awake_since = now
            for health in self.health.values():
                health.beat_at = health.since = now
        self._checked_at = now
