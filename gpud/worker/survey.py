"""Measures this worker's host and a few of its links, once the controller has a use for that."""

import logging
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from msgspec.structs import astuple

from gpud.errors import GpudError
from gpud.loop import Loop, backoff, show_life
from gpud.protocol.speeds import DeviceSpeed, LinkSpeed, Measurements
from gpud.protocol.wire import Peer, Target

log = logging.getLogger(__name__)

MOST_LINKS = 12
FIRST_REPEAT, LONGEST_REPEAT = 60.0, 3600.0
CLEAR_CHANGE = 1.3
SMALL_BYTES, LARGE_BYTES = 2**10, 2**19
_BURSTS = 3

Speed = TypeVar("Speed", DeviceSpeed, LinkSpeed)
Echo = Callable[[Peer, int, int], list[float]]
"""The seconds of so many round trips with so many bytes each way."""


class SteadyReading(Generic[Speed]):
    """A speed that is measured now and then. Other work only makes it look worse, so the best of the last few counts.

    `value` follows that only when it is clearly different, so noise moves no expert.
    """

    def __init__(self, best: Callable[[Sequence[Speed]], Speed]) -> None:
        self.value: Speed | None = None
        self.due_at = 0.0
        self._best: Callable[[Sequence[Speed]], Speed] = best
        self._recent: deque[Speed] = deque(maxlen=3)
        self._readings = self._failures = 0

    def add(self, reading: Speed, now: float) -> None:
        self._recent.append(reading)
        best = self._best(self._recent)
        if self.value is None or _differ_clearly(astuple(best), astuple(self.value)):
            self.value = best
        self._readings, self._failures = self._readings + 1, 0
        self.due_at = now + backoff(2 * self._readings - 1, FIRST_REPEAT, LONGEST_REPEAT)

    def fail(self, now: float) -> None:
        self._failures += 1
        self.due_at = now + backoff(self._failures, 0.5, LONGEST_REPEAT)


class Surveyor:
    """Its loop measures what is due. Until a target asks for that, it does nothing."""

    def __init__(
        self, measure_cpu: Callable[[], DeviceSpeed] | None, echo: Echo, on_change: Callable[[], None]
    ) -> None:
        """`measure_cpu` is None for a worker that offers only GPUs."""
        self.measurements: Measurements | None = None
        self.loop = Loop("surveyor", self.survey, 10.0)
        self._measure_cpu, self._echo, self._on_change = measure_cpu, echo, on_change
        self._peers: list[Peer] | None = None
        self._cpu = SteadyReading(_best_device)
        self._links: dict[Peer, SteadyReading[LinkSpeed]] = {}

    def follow(self, target: Target) -> None:
        """The links to its neighbours come first, and then those that its instances use."""
        peers = None if target.surveyed is None else list(dict.fromkeys(target.surveyed + target.peers))[:MOST_LINKS]
        if peers != self._peers:
            self._peers = peers
            self.loop.wake()

    def survey(self, clock: Callable[[], float] = time.monotonic) -> float | None:
        if (peers := self._peers) is None:
            return None
        if self._measure_cpu and self._cpu.due_at <= clock():
            self._cpu.add(self._measure_cpu(), clock())
        self._links = {peer: self._links.get(peer) or SteadyReading(_best_link) for peer in peers}
        for peer, link in self._links.items():
            if link.due_at <= clock():
                try:
                    link.add(measure_link(self._echo, peer), clock())
                except GpudError as error:
                    log.debug("cannot measure the link to worker %s: %s", peer.name, error)
                    link.fail(clock())
                show_life()
        links = {peer.id: link.value for peer, link in self._links.items() if link.value}
        if (found := Measurements(self._cpu.value, links)) != self.measurements:
            log.info("measured %s", _describe(found, peers))
            self.measurements = found
            self._on_change()
        return max(min([self.loop.interval, *(link.due_at - clock() for link in self._links.values())]), 0.01)


def measure_link(echo: Echo, peer: Peer) -> LinkSpeed:
    """In bursts with pauses of chance lengths, since the peer may be measuring this worker at the same time."""
    delays, transfers = [], []
    for _ in range(_BURSTS):
        time.sleep(random.uniform(0, 0.03))
        delays.append(sorted(echo(peer, SMALL_BYTES, 15))[7])
        transfers += echo(peer, LARGE_BYTES, 1)
    delay, transfer = min(delays), min(transfers)
    return LinkSpeed(delay, 2 * LARGE_BYTES / max(transfer - delay, transfer / 10))


def _describe(found: Measurements, peers: Sequence[Peer]) -> str:
    parts = (
        [f"the host at {found.cpu.reads / 1e9:.3g} GB/s and {found.cpu.floats / 1e9:.0f} GFLOP/s"] if found.cpu else []
    )
    for peer in peers:
        if link := found.links.get(peer.id):
            parts.append(f"the link to {peer.name} at {link.delay * 1e3:.2g} ms and {link.rate * 8 / 1e9:.2g} Gbit/s")
    return "; ".join(parts) or "nothing"


def _best_device(speeds: Sequence[DeviceSpeed]) -> DeviceSpeed:
    return DeviceSpeed(*map(max, zip(*map(astuple, speeds), strict=True)))


def _best_link(links: Sequence[LinkSpeed]) -> LinkSpeed:
    return LinkSpeed(min(link.delay for link in links), max(link.rate for link in links))


def _differ_clearly(some: Sequence[float], others: Sequence[float]) -> bool:
    return any(max(pair) > CLEAR_CHANGE * min(pair) for pair in zip(some, others, strict=True))
