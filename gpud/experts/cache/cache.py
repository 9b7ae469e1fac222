"""Keeps copies of the host's hottest experts in a GPU's spare memory, and replaces them as the text moves on."""

import logging
import math
import threading
import time
from collections.abc import Callable

import numpy as np
from prometheus_client import Counter

from gpud.device.interface import Gpu
from gpud.errors import describe
from gpud.experts.budget import Budget
from gpud.experts.cache import policy, trial
from gpud.experts.cache.copier import Copier
from gpud.experts.cache.slots import Slots
from gpud.experts.cache.streaming import Streamer
from gpud.experts.store import ExpertStore
from gpud.loop import Loop
from gpud.protocol.expert_set import NONE
from gpud.sizes import format_size

log = logging.getLogger(__name__)

BUSY_SECONDS, IDLE_SECONDS = 0.02, 0.2
TURN_BYTES = 2**26
"""The most that one turn copies or pins. It leaves the CPU's experts most of the memory's rate."""
PROMPT_SECONDS = 1.0
"""So long after a layer was streamed, its prompt counts as over."""

READS = Counter("gpud_expert_cache_reads", "Reads of the host's experts in split layers", ["device", "result"])


class ExpertCache:
    """One model's, on the GPU of one of its instances. Its own thread does the copying.

    The router finds the copies in the store like any expert, so a miss is computed by the CPU and nothing is skipped.
    """

    def __init__(
        self, title: str, store: ExpertStore, gpu: Gpu, budget: Budget, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.loop = Loop("expert-cache", self.turn, IDLE_SECONDS)
        self._room = 0
        self.streams_from = math.inf
        """Tokens in a step. Finite once the trial has been passed."""
        spec = store.spec
        self._title, self._store, self._gpu, self._clock = title, store, gpu, clock
        self._slots = Slots(gpu, budget, spec.largest_expert)
        self._per_turn = max(TURN_BYTES // self._slots.size, 1)
        self._copier = Copier(store, gpu, self._slots)
        self._streamer, self._streamed_at = Streamer(self._copier, len(spec.moe_layers), spec.experts), -math.inf
        self._heat = np.zeros(spec.expert_count)
        self._reads, self._steps = self._no_reads()
        self._pinned = NONE
        self._lock, self._is_off = threading.Lock(), False
        self._hits, self._misses = (READS.labels(gpu.name, result) for result in ("hit", "miss"))

    def resize(self, room: int) -> None:
        """The bytes that it may take."""
        if room != self._room:
            self._room = room
            self.loop.wake()

    def note(self, moe_index: int, ids: np.ndarray) -> None:
        """One step's routing. It takes no lock: a count that gets lost costs a little heat."""
        self._reads[moe_index][ids] += 1
        self._steps[moe_index] += 1

    def before_layer(self, moe_index: int, tokens: int) -> None:
        if tokens >= self.streams_from:
            self._streamed_at = self._clock()
            with self._lock:
                self._guarded(lambda: self._streamer.bring(moe_index, self._heat))

    def close(self) -> None:
        self.loop.stop(0)
        with self._lock:
            self._turn_off()

    def turn(self) -> float:
        """Returns the seconds until the next."""
        with self._lock:
            was_busy = self._learn()
            self._slots.allowed = 0 if self._is_off else min(self._room // self._slots.size, self._slots.ceiling)
            has_more = self._guarded(self._follow_heat)
            self._slots.free_surplus()
        return BUSY_SECONDS if was_busy or has_more or self._slots.surplus else IDLE_SECONDS

    def _no_reads(self) -> tuple[np.ndarray, list[int]]:
        """[layer, expert], with a last column for the id -1; and each layer's steps."""
        layers = len(self._store.spec.moe_layers)
        return np.zeros((layers, self._store.spec.experts + 1), np.int32), [0] * layers

    def _learn(self) -> bool:
        """Returns whether there was a step since the last time."""
        if not any(self._steps):
            return False
        reads, steps = self._reads[:, :-1].astype(float), np.array(self._steps)
        self._reads, self._steps = self._no_reads()
        cached, on_host = self._copier.masks()
        missed = on_host & ~cached
        self._hits.inc(reads.ravel()[cached].sum())
        self._misses.inc(reads.ravel()[missed].sum())
        # The host sees nothing of a layer that the GPU has whole. Taken for average, it gives way to hotter experts.
        unseen = (steps == 0) & ~missed.reshape(reads.shape).any(1)
        reads[unseen], steps[unseen] = reads[steps > 0].mean(), steps.max()
        self._heat = policy.reheat(self._heat, reads.ravel(), np.repeat(steps, reads.shape[1]))
        return True

    def _follow_heat(self) -> bool:
        """Returns whether it did anything."""
        if self._clock() - self._streamed_at < PROMPT_SECONDS and not self._slots.surplus:
            return False
        self._streamer.end()
        if self.streams_from == math.inf:
            return self._try_out()
        cached, on_host = self._copier.masks()
        swap = policy.choose(self._heat, cached, on_host, self._slots.allowed, self._per_turn)
        self._copier.drop(swap.evicted.tolist())
        self._copier.begin(swap.admitted.tolist(), "cache")()
        return bool(len(swap.admitted)) or self._pin_more()

    def _try_out(self) -> bool:
        store, slots = self._store, self._slots.take(trial.EXPERTS)
        first = next(iter(store.on_host_alone()), None)
        host = None if first is None else store.layer("cpu", first // store.spec.experts)
        if host is None or not slots:
            return False
        trial.check_copies(self._gpu, host, slots)
        self.streams_from = trial.break_even(store.spec, self._gpu, host, slots)
        message = "%s caches the host's experts in %s, and streams the others for steps of %d tokens or more"
        log.info(message, self._title, format_size(self._room), self.streams_from)
        return True

    def _pin_more(self) -> bool:
        """Ahead of time, or the first long prompt would wait for it."""
        on_host = self._store.on_host_alone()
        numbers = (on_host - self._pinned).first(self._per_turn)
        for original in self._store.originals(numbers).values():
            self._gpu.pin(original.array)
        self._pinned = (self._pinned | numbers) & on_host
        return bool(numbers)

    def _guarded(self, work: Callable[[], bool | None]) -> bool:
        """The host has every expert, so no failure here need reach a request."""
        try:
            return not self._is_off and bool(work())
        except Exception as error:
            log.warning("%s goes on without its expert cache, which failed: %s", self._title, describe(error))
            self._turn_off()
            return False

    def _turn_off(self) -> None:
        self._is_off, self.streams_from = True, math.inf
        self._streamer.end()
        self._copier.drop(self._store.copies(self._gpu.name))
        self._slots.close()
