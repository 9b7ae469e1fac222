"""The load generator's process.

Its input is its order on one line, then the dataset in pieces, each after a line with its size, then a size of 0. It
prints `Update`s, and exits at once when its input closes, which the kernel sees to however the daemon ends.
"""

import asyncio
import gc
import io
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator

import aiohttp
import msgspec

from gpud.bench.load import Question, questions, schedule
from gpud.bench.messages import BenchmarkOrder, Outcome, Update
from gpud.bench.records import RequestRecord
from gpud.bench.statistics import conclude
from gpud.bench.stream import TimedStream
from gpud.errors import GpudError
from gpud.protocol import wire

HOPELESS_FAILURES = 20
"""So many with no success, and nothing open, end the run."""
PROBE_SECONDS = 10.0
_WATCH_SECONDS = 0.1
_BURST = 16
"""Overdue requests that go out between two turns of reading. With one, the reading would set the rate."""


class Generator:
    def __init__(self, order: BenchmarkOrder, asked: Iterator[Question], on_progress: Callable[[float], None]) -> None:
        self._order, self._questions, self._on_progress = order, asked, on_progress
        self._records: list[RequestRecord] = []
        self._open: dict[asyncio.Task[None], TimedStream] = {}
        self._succeeded = False
        self._heard_at = self._freed_at = self._origin = 0.0
        self._freed = asyncio.Event()

    async def run(self) -> Outcome:
        order = self._order
        async with aiohttp.ClientSession(
            order.url,
            headers={
                "Authorization": f"Bearer {order.token}",
                "Content-Type": "application/json",
                "X-Gpud-Instance": order.benchmark.instance,
            },
            # A connection for each request, so that none fails on one that the server has just closed.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=["Accept-Encoding"],
        ) as self._session:
            tasks = [asyncio.create_task(self._send_all()), asyncio.create_task(self._watch())]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in (*tasks, *self._open):
                    task.cancel()
        return conclude(self._records)

    def _clock(self) -> float:
        return round(time.monotonic() - self._origin, 6)

    async def _send_all(self) -> None:
        benchmark, released = self._order.benchmark, 0.0
        for number, due in enumerate(schedule(benchmark)):
            question = next(self._questions)
            body = self._body(question)
            self._origin = self._origin or time.monotonic()
            if due > self._clock() or number % _BURST == 0:
                await asyncio.sleep(due - self._clock())
            while len(self._open) >= (benchmark.max_concurrency or benchmark.total_requests):
                self._freed.clear()
                await self._freed.wait()
                released = self._freed_at
            if not self._open:
                if len(self._records) >= HOPELESS_FAILURES and not self._succeeded:
                    return
                self._heard_at = self._clock()
            stream = self._stream(question, due, max(due, released))
            self._records.append(stream.record)
            task = asyncio.create_task(stream.run(self._session, body))
            self._open[task] = stream
            task.add_done_callback(self._close)
        if self._open:
            await asyncio.wait(self._open)

    def _stream(self, question: Question, due: float, released: float) -> TimedStream:
        record = RequestRecord(scheduled_at=due, released_at=released, sent_at=released, max_tokens=question.max_tokens)
        return TimedStream(record, question.prompt, self._clock)

    def _body(self, question: Question) -> bytes:
        return msgspec.json.encode(
            {
                "model": self._order.benchmark.model,
                "prompt": question.prompt,
                "max_tokens": question.max_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                "return_token_ids": True,  # or a token with no text would go unseen
                "cache_salt": secrets.token_hex(16),  # or a second run would find its prompts in the KV cache
                **self._order.extra_fields,
            }
        )

    def _close(self, task: asyncio.Task[None]) -> None:
        record = self._open.pop(task).record
        self._succeeded |= record.status == "successful"
        if not task.cancelled() and (error := task.exception()):
            record.status, record.error = "errored", f"the reply could not be read: {type(error).__name__}"
        self._heard_at = self._freed_at = self._clock()
        self._freed.set()

    def _silence(self) -> float:
        """Of the whole target. A request that is queued while others get tokens may wait any time."""
        heard_at = max((self._heard_at, *(stream.heard_at for stream in self._open.values())))
        return self._clock() - heard_at if self._open else 0.0

    async def _watch(self) -> None:
        benchmark = self._order.benchmark
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._on_progress((len(self._records) - len(self._open)) / benchmark.total_requests)
            if self._silence() > benchmark.timeout_seconds:
                await self._settle_silence(benchmark.timeout_seconds)

    async def _settle_silence(self, timeout: float) -> None:
        """One more request tells a target that hangs from one that has lost these few."""
        silent, question = dict(self._open), Question("Hello", 1)
        probe = self._stream(question, 0.0, 0.0)
        probing = asyncio.create_task(probe.run(self._session, self._body(question)))
        await asyncio.wait([probing], timeout=min(timeout, PROBE_SECONDS))
        probing.cancel()
        if self._silence() <= timeout:
            return
        if probe.record.status != "successful":
            raise GpudError(
                f"{self._order.benchmark.model} hangs: {len(silent)} requests got no token in {timeout:g} s"
            )
        for task, stream in silent.items():
            stream.record.error = f"it timed out, with no token in {timeout:g} s"
            task.cancel()


def main() -> None:
    # Not sys.stdin, whose lock a reading thread would hold against the interpreter's exit.
    orders = io.BufferedReader(io.FileIO(0))
    order, progress = wire.decode(orders.readline(), BenchmarkOrder), 0.0

    def show(share: float) -> None:
        nonlocal progress
        if share != progress:
            _print(Update(progress=(progress := share)))

    def exit_with_daemon() -> None:
        orders.read()
        os._exit(1)

    dataset = b"".join(iter(lambda: orders.read(int(orders.readline())), b""))
    threading.Thread(target=exit_with_daemon, daemon=True).start()
    try:
        generator = Generator(order, questions(order, dataset), show)
        del dataset
        gc.freeze()  # a full collection of the libraries' objects would show in the timestamps
        outcome = asyncio.run(generator.run())
    except GpudError as error:
        outcome = Outcome(message=str(error))
    _print(Update(progress=1.0 if outcome.results else progress, outcome=outcome))


def _print(update: Update) -> None:
    sys.stdout.buffer.write(wire.encode(update) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
