"""Gets the weights that a worker lacks: from other workers that have them, and else from the controller."""

import contextlib
import http.client
import logging
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import prometheus_client

from gpud.checkpoint.extent import copy_checked
from gpud.dialer import Dialer
from gpud.errors import Busy, GpudError, NotFound, Unavailable
from gpud.http import error_in
from gpud.protocol import wire
from gpud.protocol.weights import STOCK_PATH, WEIGHTS_PATH, Stock, WeightSource
from gpud.worker.link import QUEUE_SECONDS, Link

log = logging.getLogger(__name__)

PEER_FETCHES = 8
"""At once, from all other workers together."""
STOCK_SECONDS = 1.0
"""How long a worker may take to say what it has, as long as the weight can be had without it."""
SILENCE_SECONDS = 5.0
SLOWEST_RATE = 2**18
"""In bytes a second. A transfer that is slower, or silent for so long, is given up."""
PASS_OVER_SECONDS = 30.0
SURVEY_SECONDS, PAUSE_SECONDS = 10.0, 1.0
"""Who has what is asked again after so long, and after such a pause between fetches."""
_PIECE_BYTES = 2**20
_BROKEN = (OSError, http.client.HTTPException)

FETCHED_BYTES = prometheus_client.Counter("gpud_weight_fetch_bytes", "Bytes of weights fetched", ["source"])


class Wanted(NamedTuple):
    model: int
    name: str
    sha256: str
    """As the controller recorded it."""
    size: int


@dataclass
class _Survey:
    """Who has what of one model."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    sources: list[WeightSource] = field(default_factory=list)
    stocks: dict[WeightSource, Stock] = field(default_factory=dict)
    made_at: float = -math.inf
    is_thorough: bool = False
    fetches: int = 0
    used_at: float = -math.inf


class Fetcher:
    """Spreads a worker's fetches over all who have the weights, and passes over one that fails, lies or hangs."""

    def __init__(self, link: Link, dialer: Dialer) -> None:
        self._link, self._dialer = link, dialer
        self._slots, self._lock = threading.BoundedSemaphore(PEER_FETCHES), threading.Lock()
        self._surveys: dict[int, _Survey] = {}
        self._open_calls: Counter[int] = Counter()
        self._passed_over_until: dict[int, float] = {}
        """Both by worker."""
        for source in ("worker", "controller"):
            FETCHED_BYTES.labels(source)

    def fetch(self, wanted: Wanted, into: BinaryIO) -> None:
        """Write the weight's bytes. If nobody has sound ones, this raises the controller's reason."""
        start, tried = into.tell(), set[int]()
        with self._surveying(wanted.model) as survey:
            if self._from_workers(self._stocks(wanted.model, survey, thorough=False), wanted, into, tried, choosy=True):
                return
            try:
                self._link.fetch(wanted.model, wanted.name, into)
                FETCHED_BYTES.labels("controller").inc(wanted.size)
            except GpudError:
                _rewind(into, start)
                stocks = self._stocks(wanted.model, survey, thorough=True)
                if not self._from_workers(stocks, wanted, into, tried, choosy=False):
                    raise

    @contextlib.contextmanager
    def _surveying(self, model: int) -> Iterator[_Survey]:
        with self._lock:
            survey = self._surveys.setdefault(model, _Survey())
            if not survey.fetches and time.monotonic() > survey.used_at + PAUSE_SECONDS:
                survey.made_at = -math.inf
            survey.fetches += 1
        try:
            yield survey
        finally:
            with self._lock:
                survey.fetches, survey.used_at = survey.fetches - 1, time.monotonic()

    def _stocks(self, model: int, survey: _Survey, thorough: bool) -> dict[WeightSource, Stock]:
        """A thorough survey is a fresh one that waits for slow workers, and also asks those that were passed over."""
        with survey.lock:
            age = time.monotonic() - survey.made_at
            is_good = survey.is_thorough and age < PAUSE_SECONDS if thorough else age < SURVEY_SECONDS
            if not is_good:
                with contextlib.suppress(GpudError):  # while the controller is away, those from before are asked
                    survey.sources = self._link.weight_sources(model)
                asked = [source for source in survey.sources if thorough or self._is_preferred(source)]
                patience = SILENCE_SECONDS if thorough else STOCK_SECONDS
                with ThreadPoolExecutor(len(asked) or 1, "stock") as pool:
                    stocks = pool.map(lambda source: self._stock_of(source, model, patience), asked)
                    survey.stocks = dict(zip(asked, stocks, strict=True))
                survey.made_at, survey.is_thorough = time.monotonic(), thorough
            return survey.stocks

    def _stock_of(self, source: WeightSource, model: int, patience: float) -> Stock:
        try:
            with self._get(source, f"{STOCK_PATH}/{model}", patience, 2 * patience) as reply:
                return wire.decode(b"".join(_pieces(reply)), Stock)
        except GpudError as error:
            log.debug("worker %s does not say which weights it has: %s", source.name, error)
            return Stock()

    def _from_workers(
        self, stocks: dict[WeightSource, Stock], wanted: Wanted, into: BinaryIO, tried: set[int], choosy: bool
    ) -> bool:
        """Returns whether one gave it. Those that did not are added to `tried`."""
        holders = [source for source, stock in stocks.items() if stock.has(wanted.sha256)]
        deadline = time.monotonic() + QUEUE_SECONDS
        busy: set[int] = set()
        while holders and time.monotonic() < deadline:
            with self._slots:
                holders = [h for h in holders if h.id not in tried and (self._is_preferred(h) or not choosy)]
                if free := [holder for holder in holders if holder.id not in busy]:
                    with self._least_busy(free) as source:
                        try:
                            if self._from_worker(source, wanted, into):
                                return True
                            tried.add(source.id)
                        except Busy:  # with other workers' transfers
                            busy.add(source.id)
            if holders and not free:
                busy.clear()
                time.sleep(0.1)
        return False

    def _from_worker(self, source: WeightSource, wanted: Wanted, into: BinaryIO) -> bool:
        start, path = into.tell(), f"{WEIGHTS_PATH}/{wanted.model}/{wanted.name}/{wanted.sha256}"
        try:
            with self._get(source, path, SILENCE_SECONDS, SILENCE_SECONDS + wanted.size / SLOWEST_RATE) as reply:
                if reply.length != wanted.size:
                    raise Unavailable(f"it offers {reply.length} bytes in place of {wanted.size}")
                copy_checked(wanted.name, _pieces(reply), wanted.sha256, into)
        except Busy:
            raise
        except NotFound:  # it has evicted the weight since
            return False
        except GpudError as error:
            _rewind(into, start)
            if self._is_preferred(source):
                log.warning("worker %s is passed over as a source of weights: %s", source.name, error)
            self._passed_over_until[source.id] = time.monotonic() + PASS_OVER_SECONDS
            return False
        FETCHED_BYTES.labels("worker").inc(wanted.size)
        return True

    def _is_preferred(self, source: WeightSource) -> bool:
        """To the controller."""
        return not source.with_controller and time.monotonic() >= self._passed_over_until.get(source.id, 0)

    @contextlib.contextmanager
    def _least_busy(self, sources: list[WeightSource]) -> Iterator[WeightSource]:
        """So a fast one is asked more often than a slow one."""
        with self._lock:
            source = min(sources, key=lambda source: (self._open_calls[source.id], random.random()))
            self._open_calls[source.id] += 1
        try:
            yield source
        finally:
            with self._lock:
                self._open_calls[source.id] -= 1

    @contextlib.contextmanager
    def _get(self, source: WeightSource, path: str, silence: float, limit: float) -> Iterator[http.client.HTTPResponse]:
        """The call is cut after `silence` seconds without a byte, and after `limit` seconds in all."""
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(
                contextlib.closing(self._dialer.connect(source.address, source.id, silence))
            )
            alarm = threading.Timer(limit, connection.cut)
            alarm.daemon = True
            alarm.start()
            stack.callback(alarm.cancel)
            try:
                connection.request("GET", path, headers={"Authorization": f"Bearer {source.token}"})
                reply = stack.enter_context(connection.getresponse())
                if reply.status != 200:
                    raise error_in(reply.status, reply.read(2**16))
            except _BROKEN as error:
                raise Unavailable(f"it did not answer: {error}") from None
            yield reply


def _pieces(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """Only what goes wrong here is the other worker's fault. A full disk is not."""
    try:
        while piece := reply.read(_PIECE_BYTES):
            yield piece
    except _BROKEN as error:
        raise Unavailable(f"the transfer broke off: {error}") from None
    if reply.length:
        raise Unavailable("the transfer broke off, or was too slow")


def _rewind(stream: BinaryIO, start: int) -> None:
    stream.seek(start)
    stream.truncate()
