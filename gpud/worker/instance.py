"""One serving replica: its dense weights, KV cache and batcher."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpud.checkpoint.manifest import Manifest
from gpud.device.batch import Run
from gpud.device.interface import Device
from gpud.engine.batcher import Batcher
from gpud.engine.constraints.guide import Vocabulary
from gpud.engine.drafts.drafter import Drafter
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.weights import Locate
from gpud.engine.sampling.sampler import Logits, compile_kernels
from gpud.engine.text.tokenizer import Tokenizer
from gpud.engine.token_stream import Engine
from gpud.errors import GpudError, Unavailable, describe
from gpud.experts.budget import Budget, Claim
from gpud.experts.router import Router
from gpud.protocol.wire import InstanceReport, InstanceTarget
from gpud.worker.limits import instance_limits
from gpud.worker.open_requests import OpenRequests
from gpud.worker.trials import Trials

log = logging.getLogger(__name__)


class _ClaimedDecoder(NamedTuple):
    """The only reference to either, so that the claim lasts exactly as long as the memory that it stands for."""

    claim: Claim
    decoder: Decoder

    def step(self, runs: Sequence[Run], meanwhile: Callable[[], None]) -> list[Logits]:
        return self.decoder.step(runs, meanwhile)


class BuiltinInstance:
    """A replica of the built-in backend: it loads on a thread of its own, and then serves until it is stopped."""

    def __init__(
        self, target: InstanceTarget, max_batch: int, on_change: Callable[[], None], chat_template: str | None = None
    ) -> None:
        self.target = target
        self.engine: Engine | None = None
        self.drafts = True
        self.requests = OpenRequests(lambda: self.target, on_change)
        self.trials = Trials()
        self._max_batch = max_batch
        self._on_change = on_change
        self.chat_template = chat_template
        self._lock = threading.Lock()
        self._stopped = self.requests.stopped
        self._decoder: _ClaimedDecoder | None = None
        self._tally: np.ndarray | int = 0
        self._doing, self._failure = "starting", ""

    def start(
        self, manifest: Manifest, locate: Locate, router: Router, budget: Budget, open_device: Callable[[], Device]
    ) -> None:
        arguments = (manifest, locate, router, budget, open_device)
        threading.Thread(target=self._start, args=arguments, name=f"start-{self.target.name}", daemon=True).start()

    def stop(self, reason: str) -> None:
        with self._lock:
            self._stopped.set()
            engine, self.engine, self._decoder = self.engine, None, None
        if engine:
            engine.batcher.close(reason)
            engine.batcher.loop.stop(0)

    def forget_prefixes(self) -> None:
        """Later requests reuse nothing that earlier ones computed, not even those that are still under way."""
        with self._lock:
            if self.engine:
                self.engine = dataclasses.replace(self.engine, cache_epoch=self.engine.cache_epoch + 1)

    def report(self) -> InstanceReport:
        engine, failure = self.engine, self._failure
        state: Literal["starting", "running", "error"] = "error" if failure else "running" if engine else "starting"
        message = failure or ("" if engine else self._doing)
        return InstanceReport(
            id=self.target.id,
            attempt=self.target.attempt,
            state=state,
            message=message,
            idle=self.requests.idle,
            streaming=self.requests.streaming,
        )

    @property
    def serving(self) -> bool:
        return self.report().state == "running" and not self.target.retiring

    @contextlib.contextmanager
    def serve(self, late: bool = False) -> Iterator[Engine]:
        """For the length of one request. See `OpenRequests.admit`."""
        with self.requests.admit(late):
            if (engine := self.engine) is None:
                raise Unavailable(f"instance {self.target.name} is stopping")
            yield engine

    def new_tokens(self) -> dict[int, int]:
        """Tokens routed to each expert since the last call."""
        if (claimed := self._decoder) is None:
            return {}
        before, self._tally = self._tally, claimed.decoder.tally()
        counts = self._tally - before
        return {number: int(counts[number]) for number in np.flatnonzero(counts).tolist()}

    def _start(
        self, manifest: Manifest, locate: Locate, router: Router, budget: Budget, open_device: Callable[[], Device]
    ) -> None:
        began = time.monotonic()
        try:
            limits = instance_limits(self.target, manifest, self._max_batch)
            claim = budget.await_claim(self.target.claim_bytes, self.target.device, self._stopped, self._tell)
            text = Tokenizer(manifest.texts, manifest.spec.eos_tokens, manifest.spec.family, self.chat_template)
            vocabulary = Vocabulary(text, manifest.spec.vocab)
            self._tell("compiling kernels")
            device = open_device()
            self._tell("loading dense weights")
            decoder = Decoder(manifest, locate, device, router, limits)
            if self.target.mtp:
                self._add_head(decoder)
            self._tell("compiling kernels")
            decoder.warm_up()
            compile_kernels()
            drafter = Drafter(lambda: self.drafts, decoder.head)
        except Exception as error:
            if not self._stopped.is_set():
                self._failure = describe(error)
                log.error(
                    "%s failed to start: %s", self.target.name, self._failure, exc_info=not isinstance(error, GpudError)
                )
                self._on_change()
            return
        with self._lock:
            if self._stopped.is_set():
                return
            self._decoder = _ClaimedDecoder(claim, decoder)
            batcher = Batcher(self.target.name, self._decoder.step, limits, self._fail, drafter=drafter)
            batcher.loop.start()
            self.engine = Engine(text, batcher, manifest.spec.vocab, self.target.context, vocabulary)
        log.info("%s runs on %s after %.2f s", self.target.name, device.name, time.monotonic() - began)
        self._on_change()

    def _add_head(self, decoder: Decoder) -> None:
        try:
            decoder.add_head()
        except (GpudError, OSError) as error:
            log.warning("%s goes without its multi-token head: %s", self.target.name, describe(error))

    def _fail(self, cause: str) -> None:
        self._failure, self._decoder = cause, None
        self._on_change()

    def _tell(self, doing: str) -> None:
        self._doing = doing
