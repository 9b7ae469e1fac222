"""A worker's way to its controller."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol
from urllib.parse import urlsplit

import requests

from gpud.bench.messages import BenchmarkOrder, Update
from gpud.checkpoint.extent import copy_checked
from gpud.checkpoint.inventory import Inventory
from gpud.config import is_loopback
from gpud.errors import Busy, Unauthorized
from gpud.http import Unreachable
from gpud.protocol import wire
from gpud.protocol.usage import REPORT_PATH, UsageReply, UsageReport
from gpud.protocol.weights import WeightSource
from gpud.protocol.wire import Admission, Enrolment, Reply, Report
from gpud.tokens import JOIN, WORKER
from gpud.worker.controllers import Controllers

FETCHES = 4
"""At once, from one worker."""
QUEUE_SECONDS = 120.0


class Link(Protocol):
    """Over HTTP, or by direct calls where both are one process."""

    credential: str

    def enrol(self, enrolment: Enrolment) -> Admission: ...

    def exchange(self, report: Report) -> Reply: ...

    def inventory(self, model: int) -> Inventory: ...

    def needs_check(self, model: int, weight: str) -> bool:
        """False if its hash has yet to be taken, from the very file that this worker is about to read."""

    def digest(self, model: int, weight: str) -> str:
        """The SHA-256 of its bytes in the files, as recorded after the deploy."""

    def hashes(self, model: int, skip: int) -> dict[str, str]:
        """Those recorded so far, by the keys of their extents, without the first `skip`."""

    def weight_sources(self, model: int) -> list[WeightSource]: ...

    def fetch(self, model: int, weight: str, into: BinaryIO) -> None:
        """Write its bytes. Raises WrongBytes unless they have that hash."""

    def take_benchmarks(self, benchmarks: list[int]) -> None: ...

    def start_benchmark(self, benchmark: int) -> BenchmarkOrder | None:
        """None while its instance does not run."""

    def benchmark_dataset(self, benchmark: int) -> Iterator[bytes]:
        """Asks for nothing until it is iterated."""

    def update_benchmark(self, benchmark: int, update: Update) -> None: ...


class HttpLink:
    """The controller proves itself by the join token, and from then on by the worker's own credential."""

    def __init__(self, urls: list[str], join_token: str, folder: Path | None = None) -> None:
        self.credential = ""
        self._controllers, self._join_token = Controllers(urls, folder), join_token
        self._is_local = all(is_loopback(urlsplit(url).hostname or "") for url in urls)
        self._fetches = threading.BoundedSemaphore(FETCHES)

    def enrol(self, enrolment: Enrolment) -> Admission:
        if not (self._join_token or self._is_local):
            raise Unauthorized("joining another machine needs a token: pass its join.token with --token-file")
        reply = self._controllers.send(JOIN, self._join_token, "POST", "/api/v1/enrol", data=wire.encode(enrolment))
        return wire.decode(reply.content, Admission)

    def exchange(self, report: Report) -> Reply:
        reply = wire.decode(self._send("POST", "/api/v1/exchange", data=wire.encode(report), timeout=3).content, Reply)
        self._controllers.hear(reply.leadership)
        return reply

    def report_usage(self, report: UsageReport) -> UsageReply:
        reply = self._send("POST", REPORT_PATH, data=wire.encode(report), timeout=1.5)
        return wire.decode(reply.content, UsageReply)

    def inventory(self, model: int) -> Inventory:
        return wire.decode(self._get(f"checkpoints/{model}/inventory").content, Inventory)

    def needs_check(self, model: int, weight: str) -> bool:
        return True

    def digest(self, model: int, weight: str) -> str:
        with self._fetches:
            return wire.decode(self._get(f"checkpoints/{model}/digests/{weight}").content, str)

    def hashes(self, model: int, skip: int) -> dict[str, str]:
        return wire.decode(self._get(f"checkpoints/{model}/hashes/{skip}").content, dict[str, str])

    def weight_sources(self, model: int) -> list[WeightSource]:
        reply = self._send("GET", f"/api/v1/checkpoints/{model}/sources", timeout=3)
        return wire.decode(reply.content, list[WeightSource])

    def fetch(self, model: int, weight: str, into: BinaryIO) -> None:
        with self._transfer(f"checkpoints/{model}/weights/{weight}", weight) as response:
            copy_checked(weight, response.iter_content(2**20), response.headers[wire.DIGEST_HEADER], into)

    def take_benchmarks(self, benchmarks: list[int]) -> None:
        self._post("runs", benchmarks)

    def start_benchmark(self, benchmark: int) -> BenchmarkOrder | None:
        return wire.decode(order, BenchmarkOrder) if (order := self._post(f"runs/{benchmark}/start", None)) else None

    def benchmark_dataset(self, benchmark: int) -> Iterator[bytes]:
        with self._transfer(f"runs/{benchmark}/dataset", "the dataset") as response:
            yield from response.iter_content(2**20)

    def update_benchmark(self, benchmark: int, update: Update) -> None:
        self._post(f"runs/{benchmark}", update)

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        if not self.credential:  # so the other end could prove nothing
            raise Unauthorized("this worker has not enrolled yet")
        return self._controllers.send(WORKER, self.credential, method, path, **options)

    def _post(self, path: str, message: object) -> bytes:
        return self._send("POST", f"/api/v1/{path}", data=wire.encode(message), timeout=(3, 20)).content

    @contextlib.contextmanager
    def _transfer(self, path: str, what: str) -> Iterator[requests.Response]:
        with self._fetches, self._get(path, stream=True) as response:
            try:
                yield response
            except requests.RequestException as error:
                raise Unreachable(f"the transfer of {what} from the controller broke off: {error}") from None

    def _get(self, path: str, stream: bool = False) -> requests.Response:
        deadline = time.monotonic() + QUEUE_SECONDS
        while True:
            try:
                return self._send("GET", f"/api/v1/{path}", stream=stream)
            except Busy:  # with other workers' transfers
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
