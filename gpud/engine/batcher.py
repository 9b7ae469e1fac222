"""Continuous batching: the loop that has each scheduled step computed, samples from it, and delivers the tokens."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import numpy as np

from gpud.device.batch import Run, step_phase
from gpud.device.interface import Phase
from gpud.engine.chunks import Chunk
from gpud.engine.drafts.drafter import Drafter
from gpud.engine.meter import Meter, Stopwatch
from gpud.engine.model.limits import Limits
from gpud.engine.sampling.sampler import Logits, SampledToken
from gpud.engine.scheduler import BatchScheduler
from gpud.engine.sequence import MAX_UNREAD, Sequence, SequenceGroup, SequenceStatus, TokenEvent
from gpud.errors import GpudError, Unavailable, describe
from gpud.loop import Loop

log = logging.getLogger(__name__)

Decode = Callable[[list[Run], Callable[[], None]], list[Logits]]
"""`Decoder.step`"""
_BLOCKED_SECONDS = 0.25
"""How often to look again when there are requests but none can run, since the scheduler goes by the clock too."""


class Batcher:
    """Runs an instance's steps on one thread, for requests that come, read and leave on others.

    The lock guards the scheduler and all that it owns. It is never held while a step is computed or a token sampled.
    """

    def __init__(
        self,
        name: str,
        decode: Decode,
        limits: Limits,
        on_failure: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
        drafter: Drafter | None = None,
    ) -> None:
        """`on_failure` hears why the decoder can no longer be trusted, after which the batcher is closed."""
        self.loop = Loop(f"batcher-{name}", self.step, 5.0)
        self.meter = Meter(clock)
        self._scheduler = BatchScheduler(limits, clock)
        self.pages = self._scheduler.pages
        self._decode: Decode | None = decode
        self._on_failure, self._drafter = on_failure, drafter
        self._lock = threading.Lock()
        self._closed = ""
        self._stopwatches: WeakKeyDictionary[Sequence, Stopwatch] = WeakKeyDictionary()
        self._unsent: dict[Sequence, list[TokenEvent]] = {}

    def load(self) -> tuple[int, int]:
        """How many sequences run, and how many wait."""
        with self._lock:
            groups = self._scheduler.groups()
            return sum(len(group.running) for group in groups), sum(len(group.waiting) for group in groups)

    def submit(self, group: SequenceGroup) -> None:
        with self._lock:
            if self._closed:
                raise Unavailable(self._closed)
            self._scheduler.add(group)
            self._stopwatches.update({sequence: Stopwatch(self.meter) for sequence in group.sequences})
        self.meter.requests.inc()
        self.loop.wake()

    def receive(self, group: SequenceGroup, timeout: float) -> TokenEvent:
        """The request's next token. Raises what ended it, or `queue.Empty`."""
        event = group.events.get(timeout=timeout)
        if isinstance(event, GpudError):
            raise event
        if group.events.qsize() == MAX_UNREAD - 1:  # it is paused no more
            self.loop.wake()
        return event

    def allow(self, sequence: Sequence, mask: np.ndarray) -> None:
        """Says which tokens may come next. Readers work that out during the step, so a slow one holds up no other."""
        with self._lock:
            sequence.mask = mask
            is_late = sequence in sequence.group.awaiting_masks
        if is_late:
            self.loop.wake()

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """Their reader wants no more."""
        with self._lock:
            for sequence in sequences:
                self._scheduler.finish(sequence)
        self.loop.wake()

    def close(self, reason: str) -> None:
        """End every request with an error, even while a step is under way."""
        with self._lock:
            self._closed = reason
            self._decode = self._drafter = None  # the decoder's memory goes now, or when a step under way ends
        self._fail(Unavailable(reason))

    def step(self) -> float | None:
        for sequence, rows in self._take_late_rows():
            self._await_mask(sequence, self._sample(sequence, rows))
        with self._lock:
            chunks, decode = self._scheduler.schedule(), self._decode
            drafter = self._drafter if self._drafter and self._drafter.is_on() else None
            if drafter:
                self._scheduler.add_drafts(chunks, drafter.draft)
            runs = [chunk.run() for chunk in chunks]
            wait = _BLOCKED_SECONDS if not chunks and self._scheduler.groups() else None
        if not chunks or not decode:
            self._send()
            return wait
        self._count_prompts(chunks)
        self.meter.draft_tokens.inc(sum(len(run.tokens) - chunk.size for chunk, run in zip(chunks, runs, strict=True)))
        try:
            self._deliver(chunks, self._compute(decode, runs, drafter))
            if drafter:
                drafter.follow({chunk.sequence: run for chunk, run in zip(chunks, runs, strict=True)})
        except Unavailable as error:
            self._fail(error)  # the requests that wait have waited as long for this expert as the ones that run
        except Exception as error:
            log.exception("%s failed", self.loop.name)
            self._on_failure(describe(error))
            self.close(f"the instance failed: {describe(error)}")
        return 0

    def _deliver(self, chunks: list[Chunk], rows_of_runs: list[list[Logits]]) -> None:
        with self._lock:
            for chunk in chunks:
                if chunk.sequence.status is SequenceStatus.RUNNING:
                    self._scheduler.advance(chunk)
        for (sequence, _), rows in zip(chunks, rows_of_runs, strict=True):
            self._await_mask(sequence, [Logits(logits.row.copy()) for logits in self._sample(sequence, rows)])

    def _compute(self, decode: Decode, runs: list[Run], drafter: Drafter | None) -> list[list[Logits]]:
        began = time.perf_counter()
        rows = iter(decode(runs, self._send))
        if drafter and step_phase(runs) is Phase.DECODE:
            drafter.costs.measure(len(runs), sum(len(run.tokens) for run in runs), time.perf_counter() - began)
        return [[next(rows) for _ in range(run.logit_rows)] for run in runs]

    def _await_mask(self, sequence: Sequence, rows: list[Logits]) -> None:
        if rows:
            with self._lock:
                sequence.group.awaiting_masks[sequence] = rows

    def _take_late_rows(self) -> list[tuple[Sequence, list[Logits]]]:
        """Those whose masks have come. A sequence that was preempted meanwhile computes its row again."""
        late = []
        with self._lock:
            for group in self._scheduler.groups():
                for sequence, rows in list(group.awaiting_masks.items()):
                    if sequence.status is not SequenceStatus.RUNNING:
                        del group.awaiting_masks[sequence]
                    elif sequence.mask is not None:
                        del group.awaiting_masks[sequence]
                        late.append((sequence, rows))
        return late

    def _count_prompts(self, chunks: list[Chunk]) -> None:
        for sequence, _ in chunks:
            if sequence.reused is None:
                sequence.reused = sequence.computed
                self.meter.prompt_tokens.inc(sequence.length)
                self.meter.cached_tokens.inc(sequence.reused)

    def _sample(self, sequence: Sequence, rows: list[Logits]) -> list[Logits]:
        """Returns the rows that wait for a mask. Whatever goes wrong in it ends one request, and no other.

        Each token is picked just as it would be without drafts. The next row is of use only if it was the drafted one.
        """
        try:
            for n, logits in enumerate(rows):
                if sequence.unscored:
                    self._score(sequence, logits)
                    continue
                mask = self._take_mask(sequence) if sequence.is_constrained else None
                if sequence.is_constrained and mask is None:
                    return rows[n:]
                was_drafted = self._append(sequence, sequence.sampler.pick(*logits, mask))
                if not was_drafted:
                    break
        except GpudError as error:
            self._fail(error, sequence.group)
        except Exception as error:
            log.exception("%s failed to sample a token", self.loop.name)
            self._fail(GpudError(f"sampling failed: {describe(error)}"), sequence.group)
        return []

    def _take_mask(self, sequence: Sequence) -> np.ndarray | None:
        with self._lock:
            mask, sequence.mask = sequence.mask, None
        return mask

    def _append(self, sequence: Sequence, pick: SampledToken) -> bool:
        """Returns whether the token was drafted, and the sequence goes on."""
        with self._lock:
            if sequence.status is not SequenceStatus.RUNNING:
                return False
            was_drafted = bool(sequence.drafts) and sequence.drafts[0] == pick.token
            finish = self._scheduler.append(sequence, pick.token)
            self._stopwatches[sequence].tick()
        self.meter.output_tokens.inc()
        if was_drafted:
            self.meter.accepted_tokens.inc()
        self._unsent.setdefault(sequence, []).append(TokenEvent(sequence.choice, pick, finish))
        if finish or len(sequence.output) == 1:
            self._send_of(sequence)
        return was_drafted and not finish

    def _score(self, sequence: Sequence, logits: Logits) -> None:
        """The next token of its prompt."""
        scored = sequence.sampler.score(sequence.prompt.tokens[-sequence.unscored], *logits)
        with self._lock:
            sequence.unscored -= 1
            if sequence.status is SequenceStatus.RUNNING:
                sequence.group.events.put(TokenEvent(sequence.choice, scored, None))

    def _send(self) -> None:
        """Tokens wait here until the next step is under way, since the threads that they wake take the interpreter.

        A sequence's first and last do not wait.
        """
        for sequence in list(self._unsent):
            self._send_of(sequence)

    def _send_of(self, sequence: Sequence) -> None:
        for event in self._unsent.pop(sequence):
            sequence.group.events.put(event)

    def _fail(self, error: GpudError, only: SequenceGroup | None = None) -> None:
        with self._lock:
            groups = [group for group in self._scheduler.groups() if only in (None, group)]
            self.meter.failures.inc(len(groups))
            for group in groups:
                for sequence in group.sequences:
                    self._scheduler.finish(sequence)
                group.events.put(type(error)(str(error)))  # a copy, since each reader adds its own traceback
