"""Continuous batching: each step picks runs of tokens, has the decoder compute them, and records what comes out."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gpud.device.batch import Run
from gpud.device.interface import Phase
from gpud.engine.meter import Meter, Stopwatch
from gpud.engine.model.decoder import Limits
from gpud.engine.pages import PageLease, Pages
from gpud.engine.sampling.sampler import Logits, SampledToken, Sampler
from gpud.errors import GpudError, Unavailable, describe
from gpud.loop import Loop

log = logging.getLogger(__name__)

Decode = Callable[[Sequence[Run], Callable[[], None]], Sequence[Logits]]
"""`Decoder.step`"""
Finish = Literal["stop", "length"]


class TokenEvent(NamedTuple):
    choice: int
    pick: SampledToken
    finish: Finish | None


Steps = queue.SimpleQueue[TokenEvent | GpudError]


@dataclass(eq=False)
class Job:
    """One sequence to generate."""

    choice: int
    tokens: list[int]
    """The prompt, and then what has been generated."""
    max_length: int
    stop_tokens: Collection[int]
    sampler: Sampler
    steps: Steps
    ended: bool = False
    """Set by the batcher, or by a caller that wants no more."""
    computed: int = 0
    """How many of `tokens` are in the KV cache."""
    reused: int | None = None
    """How many tokens of the prompt were found there."""
    phase: Phase = Phase.PREFILL
    lease: PageLease = field(default_factory=PageLease)
    stopwatch: Stopwatch = field(init=False)


def _next_run(job: Job, count: int) -> Run:
    end, pages = job.computed + count, np.array(job.lease.pages, np.int32)
    return Run(job.tokens[job.computed : end], job.computed, pages, job.phase, logit_rows=int(end == len(job.tokens)))


class Batcher:
    def __init__(self, name: str, decode: Decode, limits: Limits) -> None:
        self.loop = Loop(f"batcher-{name}", self.step, 5.0)
        self.pages = Pages(limits.kv_pages, limits.idle_pages)
        self.meter = Meter()
        self.failure = ""
        """Why the decoder can no longer be trusted."""
        self._decode: Decode | None = decode
        self._limits = limits
        self._lock = threading.Lock()
        self._arrivals: list[Job] = []
        self._closed: GpudError | None = None
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._unsent: list[tuple[Steps, TokenEvent]] = []

    def load(self) -> tuple[int, int]:
        """How many sequences run, and how many wait."""
        with self._lock:
            running, waiting = [*self._running], [*self._arrivals, *self._waiting]
        return sum(not job.ended for job in running), sum(not job.ended for job in waiting)

    def submit(self, jobs: Sequence[Job]) -> None:
        """The sequences of one request."""
        for job in jobs:
            job.stopwatch = Stopwatch(self.meter)
        with self._lock:
            if self._closed:
                raise Unavailable(str(self._closed))
            self._arrivals += jobs
        self.meter.requests.inc()
        self.loop.wake()

    def close(self, reason: str) -> None:
        """End every job with an error, even while a step is under way."""
        with self._lock:
            self._closed = Unavailable(reason)
            self._decode = None  # the decoder's memory goes now, or when a step under way ends
            self._fail([*self._arrivals, *self._waiting, *self._running], self._closed)

    def step(self) -> float | None:
        with self._lock:
            self._waiting += self._arrivals
            self._arrivals = []
            chosen, decode = self._schedule(), self._decode
        if not chosen or not decode:
            self._send()
            return None
        runs = [_next_run(job, count) for job, count in chosen]
        try:
            logits = decode(runs, self._send)
        except Unavailable as error:
            # The jobs that wait have waited as long for this expert as the ones that run.
            with self._lock:
                self._fail([*self._running, *self._waiting], error)
            return 0
        except Exception as error:
            log.exception("%s failed", self.loop.name)
            self.failure = describe(error)
            self.close(f"the instance failed: {self.failure}")
            return 0
        rows = iter(logits)
        for (job, count), run in zip(chosen, runs, strict=True):
            self._record(job, count, next(rows) if run.logit_rows else None)
        return 0

    def _send(self) -> None:
        """Tokens wait here until the next step is under way, since the threads that they wake take the interpreter."""
        for steps, step in self._unsent:
            steps.put(step)
        self._unsent.clear()

    def _schedule(self) -> list[tuple[Job, int]]:
        # `ended` is read once for each job: a caller that set it between two reads would leak that job's pages.
        for ended in [job for job in self._running if job.ended]:
            self.pages.release(ended.lease)
            self._running.remove(ended)
        self._make_room()
        # Decoding comes first, so that a long prompt slows the other streams by no more than one chunk.
        room, chosen = self._limits.step_tokens, []
        ready = deque(sorted(self._running, key=lambda job: job.phase is Phase.PREFILL))
        while room and (job := ready.popleft() if ready else self._admit()):
            chosen.append((job, count := min(len(job.tokens) - job.computed, room)))
            room -= count
        return chosen

    def _make_room(self) -> None:
        """When pages run out, the youngest job gives up its own, and is computed again later."""
        for job in self._running:  # which shrinks from its end
            while not self.pages.grow(job.lease, len(job.tokens)):
                youngest = self._running.pop()
                self.pages.release(youngest.lease)
                self._waiting.appendleft(youngest)
                if youngest is job:
                    return

    def _admit(self) -> Job | None:
        while self._waiting and self._waiting[0].ended:
            self._waiting.popleft()
        if not self._waiting or len(self._running) >= self._limits.sequences:
            return None
        job = self._waiting[0]
        if any(
            other.steps is job.steps and other.computed < len(job.tokens) - 1 and other.tokens == job.tokens
            for other in self._running
        ):
            return None  # another choice of its request is computing this very prompt
        job.phase = Phase.PREFILL
        job.computed = self.pages.reuse(job.lease, job.tokens)
        if not self.pages.grow(job.lease, len(job.tokens)):
            self.pages.release(job.lease)
            return None
        if job.reused is None:
            job.reused = job.computed
            self.meter.prompt_tokens.inc(len(job.tokens))
            self.meter.cached_tokens.inc(job.reused)
        self._running.append(self._waiting.popleft())
        return job

    def _record(self, job: Job, count: int, logits: Logits | None) -> None:
        job.computed += count
        self.pages.publish(job.lease, job.tokens, job.computed)
        if job.ended or logits is None:
            return
        try:
            pick = job.sampler.pick(*logits)
        except GpudError as error:
            self._fail([job], error)
            return
        job.tokens.append(pick.token)
        job.phase = Phase.DECODE
        job.stopwatch.tick()
        self.meter.output_tokens.inc()
        if pick.token in job.stop_tokens or len(job.tokens) >= job.max_length:
            job.ended = True
            job.steps.put(TokenEvent(job.choice, pick, "stop" if pick.token in job.stop_tokens else "length"))
        else:
            self._unsent.append((job.steps, TokenEvent(job.choice, pick, None)))

    def _fail(self, jobs: Sequence[Job], error: GpudError) -> None:
        going = [job for job in jobs if not job.ended]
        self.meter.failures.inc(len({job.steps for job in going}))
        for job in going:
            job.ended = True
            job.steps.put(type(error)(str(error)))
