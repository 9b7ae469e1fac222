"""Brings each store to what is wanted of it: a bounded number of loads at once, each within its device's budget."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Counter

from gpud.device.cpu.memory import return_free_memory
from gpud.device.interface import Array, Device
from gpud.errors import describe
from gpud.experts.budget import Budget, Claim
from gpud.experts.store import ExpertStore, Resident
from gpud.loop import Loop, backoff
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.sizes import format_size

log = logging.getLogger(__name__)

LOG_SECONDS = 3.0
FIRST_RETRY, LONGEST_RETRY = 0.5, 30.0
MOST_EXPERTS, MOST_SECONDS = 8, 0.25
"""Of one load. From a fast source, threads that return after each expert would mostly queue for the interpreter."""

LOAD_BYTES = Counter("gpud_expert_load_bytes", "Bytes of experts loaded", ["device"])
LOAD_SECONDS = Counter("gpud_expert_load_seconds", "Time that those loads took, added up", ["device"])
LOAD_FAILURES = Counter("gpud_expert_load_failures", "Loads of an expert that failed", ["device"])


class Counts(NamedTuple):
    loaded: ExpertSet
    loading: int
    failed: ExpertSet
    failure: str


@dataclass
class ExpertLoad:
    """One model's experts on one device."""

    title: str
    store: ExpertStore
    device: str
    open: Callable[[], Device]
    """Returns the device, with its kernels compiled."""
    read: Callable[[Device, list[int]], list[Array]]
    opened: Device | None = None
    wanted: ExpertSet = NONE
    queue: list[int] = field(default_factory=list)
    running: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    failure: str = ""
    pace: float = math.inf
    """The seconds that the last load took for each expert."""
    singly: bool = False
    """Once a load has failed, so that each failure is an expert's own."""
    rounds: int = 0
    retry_at: float = 0.0
    began: float | None = None
    logged_at: float = 0.0
    done: int = 0
    done_bytes: int = 0


class _Load(NamedTuple):
    job: ExpertLoad
    numbers: list[int]
    claims: list[Claim]
    """Emptied by the load, so that the pool's record of the call does not keep them alive."""


class Loader:
    def __init__(
        self,
        budgets: Mapping[str, Budget],
        in_flight: int,
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.loop = Loop("loader", self._dispatch, 0.5)
        self._budgets, self._on_change, self._clock = budgets, on_change, clock
        self._threads, self._slots = in_flight, threading.BoundedSemaphore(in_flight)
        self._pool = ThreadPoolExecutor(in_flight, "load")
        self._lock = threading.RLock()
        self._jobs: dict[tuple[ExpertStore, str], ExpertLoad] = {}
        for device in budgets:  # a rate misses the first rise of a series that does not start at 0
            for counter in (LOAD_BYTES, LOAD_SECONDS, LOAD_FAILURES):
                counter.labels(device)

    def want(self, store: ExpertStore, wanted: Mapping[str, ExpertSet], new_job: Callable[[str], ExpertLoad]) -> None:
        """Evict what `wanted` lacks, by device, and load what it adds."""
        with self._lock:
            for device in wanted:
                if (store, device) not in self._jobs:
                    self._jobs[store, device] = new_job(device)
            for key, job in list(self._jobs.items()):
                if job.store is store:
                    job.wanted = wanted.get(job.device, NONE)
                    job.failed.intersection_update(job.wanted)
                    job.queue = self._missing(job)
                    if not job.wanted:
                        del self._jobs[key]
        store.keep_only(wanted)
        self.loop.wake()

    def counts(self, store: ExpertStore) -> dict[str, Counts]:
        with self._lock:
            return {job.device: self._counts(job) for job in self._jobs.values() if job.store is store}

    def stop(self) -> None:
        self.loop.stop()
        with self._lock:
            self._jobs.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _counts(self, job: ExpertLoad) -> Counts:
        loaded, failed = job.store.loaded().get(job.device, NONE), ExpertSet.of(job.failed)
        return Counts(loaded, len(job.wanted - loaded - failed), failed, job.failure if failed else "")

    def _missing(self, job: ExpertLoad) -> list[int]:
        """Highest first, so that popping reads the files forwards."""
        missing = job.wanted - job.store.loaded().get(job.device, NONE)
        return [number for number in missing if number not in job.running and number not in job.failed][::-1]

    def _dispatch(self) -> None:
        with self._lock:
            for job in self._jobs.values():
                if job.failed and not job.running and not job.queue and self._clock() >= job.retry_at:
                    job.queue = sorted(job.failed, reverse=True)
                    job.rounds += 1
                self._log_progress(job)
            while self._slots.acquire(blocking=False):
                if (load := self._next()) is None:
                    self._slots.release()
                    break
                self._pool.submit(self._work, load)

    def _next(self) -> _Load | None:
        """A load from each job in turn, so that a model that is healing never waits behind a large deploy."""
        for key, job in self._jobs.items():
            # Loads shrink with the queue, so that every thread has one and all end together.
            most = min(len(job.queue) / self._threads, MOST_SECONDS / max(job.pace, 1e-9), MOST_EXPERTS)
            count = 1 if job.singly else max(int(most), 1)
            if claims := self._claim(job, count):
                if job.began is None:
                    job.began = job.logged_at = self._clock()
                    job.done = job.done_bytes = 0
                job.running.update(numbers := [job.queue.pop() for _ in claims])
                self._jobs[key] = self._jobs.pop(key)
                return _Load(job, numbers, claims)
        return None

    def _claim(self, job: ExpertLoad, count: int) -> list[Claim]:
        """For up to so many experts from the end of the queue."""
        claims = []
        for number in reversed(job.queue[-count:]):
            if not (claim := self._budgets[job.device].claim(job.store.spec.expert_bytes(number))):
                break
            claims.append(claim)
        return claims

    def _work(self, load: _Load | None) -> None:
        """A thread takes its next load itself, rather than wait for the dispatcher."""
        while load:
            load = self._load(*load)
        self._slots.release()
        self.loop.wake()

    def _load(self, job: ExpertLoad, numbers: list[int], claims: list[Claim]) -> _Load | None:
        residents, failure = [], ""
        try:
            device, began = job.opened or job.open(), self._clock()
            job.opened = device
            residents = list(map(Resident, claims, job.read(device, numbers)))
            LOAD_SECONDS.labels(job.device).inc(seconds := self._clock() - began)
            job.pace = seconds / len(numbers)
            LOAD_BYTES.labels(job.device).inc(sum(map(job.store.spec.expert_bytes, numbers)))
        except Exception as error:
            failure = describe(error)
            LOAD_FAILURES.labels(job.device).inc()
        claims.clear()
        with self._lock:
            job.running.difference_update(numbers)
            job.singly |= not residents
            for n, number in enumerate(numbers):
                if number not in job.wanted:
                    continue
                if residents:
                    job.store.add(device, number, residents[n])
                    job.failed.discard(number)
                    job.done += 1
                    job.done_bytes += job.store.spec.expert_bytes(number)
                elif len(numbers) > 1:
                    job.queue.append(number)
                else:
                    self._fail(job, number, failure)
            following = self._next()
            # With the device full, the next load waits for an eviction, which waits for this report.
            has_room = job.queue and self._budgets[job.device].free >= job.store.spec.expert_bytes(job.queue[-1])
            settled = not job.running and not has_room
        if settled:
            return_free_memory()
            self.loop.wake()
            self._on_change()
        return following

    def _fail(self, job: ExpertLoad, number: int, failure: str) -> None:
        if failure != job.failure:
            log.warning(
                "%s: layer %d, expert %d failed to load: %s", job.title, *job.store.spec.locate(number), failure
            )
        job.failed.add(number)
        job.failure = failure
        job.retry_at = self._clock() + backoff(job.rounds + 1, FIRST_RETRY, LONGEST_RETRY)

    def _log_progress(self, job: ExpertLoad) -> None:
        if job.began is None:
            return
        now = self._clock()
        if not (job.running or job.failed or job.queue):
            size = format_size(job.done_bytes)
            log.info("%s: loaded %d experts (%s) in %.3f s", job.title, job.done, size, now - job.began)
            job.began, job.rounds, job.failure, job.pace, job.singly = None, 0, "", math.inf, False
        elif now - job.logged_at >= (LONGEST_RETRY if job.rounds > 3 else LOG_SECONDS):
            job.logged_at, counts = now, self._counts(job)
            if job.opened is None and not job.failed:
                log.info("%s: compiling kernels, which takes long only the first time", job.title)
                return
            log.info(
                "%s: %d loaded, %d loading, %d failed",
                job.title,
                len(counts.loaded),
                counts.loading,
                len(counts.failed),
            )
