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
    beat_at: float
    since: float
    """When `health` last changed, or the controller last came back."""
    health: Literal["ready", "not_ready", "unreachable"] = "ready"
    cause: str = ""
    interval: float = 0.0
    """What the worker was last told."""
    said_goodbye: bool = False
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


class Liveness:
    def __init__(self, settings: Settings, workers: Iterable[int], now: float) -> None:
        self.presences = {worker: WorkerHealth(now, now) for worker in workers}
        self.settings = settings
        self._checked_at = self._awake_since = now

    @property
    def interval(self) -> float:
        return self.settings.heartbeat_seconds * max(len(self.presences) / BEATS_PER_SECOND, 1)

    def beat(self, worker: int, now: float) -> bool:
        """Returns whether the worker was given up for silent."""
        presence = self.presences.setdefault(worker, WorkerHealth(now, now))
        presence.beat_at, presence.interval = now, self.interval
        if returned := presence.health == "not_ready":
            self._welcome(presence, now)
            presence.said_goodbye, presence.probe_at = False, now
        return returned

    def note_suspects(self, worker: int, suspects: Iterable[int], now: float) -> bool:
        """Returns whether that changed which workers it is severed from."""
        presence, limit = self.presences[worker], self.settings.missed_heartbeats * self.interval
        before, presence.suspects = (
            presence.severed,
            {
                number: max(presence.suspects.get(number, now), other.since)
                for number in suspects
                if (other := self.presences.get(number)) and other.health == "ready"
            },
        )
        presence.severed = frozenset(number for number, since in presence.suspects.items() if now - since >= limit)
        return presence.severed != before

    def leave(self, worker: int, now: float) -> None:
        presence = self.presences[worker]
        presence.health, presence.cause, presence.since = "not_ready", "it was stopped", now
        presence.said_goodbye, presence.status = True, Status()

    def probed(self, worker: int, failure: str, now: float) -> bool:
        """Record a probe of the worker's channel. Returns whether that changed its health."""
        presence = self.presences.get(worker)
        if presence is None or presence.health == "not_ready":
            return False
        presence.probe_at = now + (self.interval if failure else 5 * self.interval)
        if (presence.health == "unreachable") == bool(failure):
            return False
        if failure:
            presence.health, presence.since = "unreachable", now
            presence.cause = f"its channel does not answer: {failure}"
        else:
            self._welcome(presence, now)
        return True

    def check(self, now: float) -> list[int]:
        """Mark the workers that have fallen silent, and return them."""
        self._notice_absence(now)
        silent = []
        for worker, presence in self.presences.items():
            limit = self.settings.missed_heartbeats * max(presence.interval, self.interval)
            if presence.health != "not_ready" and now - presence.beat_at > limit:
                presence.health, presence.cause, presence.since = "not_ready", f"no heartbeat for {limit:g} s", now
                silent.append(worker)
        return silent

    def past_grace(self, now: float) -> set[int]:
        self._notice_absence(now)
        return {
            worker
            for worker, presence in self.presences.items()
            if presence.said_goodbye
            or (presence.health != "ready" and now - presence.since >= self.settings.grace_seconds)
        }

    def awake_since(self, now: float) -> float:
        """When the controller started, or last came back from a stall. No timer counts from before then."""
        self._notice_absence(now)
        return self._awake_since

    @property
    def mass_silence(self) -> bool:
        """Most workers are lost at once, which says more about the controller's own network than about them."""
        staying = [presence for presence in self.presences.values() if not presence.said_goodbye]
        lost = sum(presence.health != "ready" for presence in staying)
        return lost >= 3 and 2 * lost > len(staying)

    def _welcome(self, presence: WorkerHealth, now: float) -> None:
        """After a mass silence the workers come back one by one, so the grace of the others starts again."""
        if self.mass_silence:
            for other in self.presences.values():
                if other.health != "ready":
                    other.since = now
        presence.health, presence.cause, presence.since = "ready", "", now

    def _notice_absence(self, now: float) -> None:
        """If the controller itself has stood still, every timer starts again."""
        if now - self._checked_at > 2 * self.settings.heartbeat_seconds:
            self._awake_since = now
            for presence in self.presences.values():
                presence.beat_at = presence.since = now
        self._checked_at = now
