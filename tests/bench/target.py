"""An OpenAI server with known delays, and the generator's process pointed at it.

The model's name says how it misbehaves. `python -m tests.bench.target PORT` is an outside engine.
"""

import asyncio
import contextlib
import json
import socket
import sys
import threading
import time
from datetime import UTC, datetime

from aiohttp import web

from gpud.bench.messages import BenchmarkOrder
from gpud.bench.process import GeneratorProcess
from gpud.bench.profiles import fill_load
from gpud.bench.records import Benchmark, NewBenchmark

TOKEN = "the-forwarding-token"


class Target:
    """The first token comes after `first` seconds, and then one each `gap`. A chunk holds `chunk` of them."""

    def __init__(self, first=0.0, gap=0.0, chunk=1):
        self.first, self.gap, self.chunk = first, gap, chunk
        self.bodies, self.headers, self.open, self.most_open = [], [], 0, 0
        self.app = web.Application(client_max_size=2**26)
        self.app.add_routes([web.post("/v1/completions", self._answer), web.get("/{any:.*}", self._healthy)])

    @contextlib.contextmanager
    def serving(self):
        """Yields its URL."""
        loop, runner = asyncio.new_event_loop(), web.AppRunner(self.app, handler_cancellation=True, access_log=None)
        listener = socket.create_server(("127.0.0.1", 0))
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener, backlog=4096).start())
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _healthy(self, _):
        return web.json_response({})

    async def _answer(self, request):
        began, body = time.monotonic(), await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        manner, _, turn = body["model"].partition("-")  # `breaks-3` breaks every third
        if turn and len(self.bodies) % int(turn):
            manner = "works"
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._reply(request, body, manner, began)
        finally:
            self.open -= 1

    async def _reply(self, request, body, manner, began):
        if manner == "refuses":
            return web.json_response({"error": {"message": f"out of order, for {body['prompt']}"}}, status=503)
        if manner == "hangs":
            await asyncio.Event().wait()
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)

        async def send(**event):
            await reply.write(b"data: " + json.dumps(event).encode() + b"\r\n\r\n")

        while manner == "pings":
            await reply.write(b": ping\n\n")
            await asyncio.sleep(0.05)
        count = body["max_tokens"] - (manner == "stints")
        for done in sorted({1, *range(1, count, self.chunk), count}):
            await asyncio.sleep(began + self.first + (done - 1) * self.gap - time.monotonic())
            await send(choices=[{"text": "word ", "finish_reason": None}])
            if manner == "breaks":
                request.transport.close()
                return reply
            if manner == "fails":
                await send(error={"message": "the device fell over"})
                return reply
        await send(choices=[{"text": "", "finish_reason": "length"}])
        if manner != "uncounted":
            await send(choices=[], usage={"prompt_tokens": len(body["prompt"]), "completion_tokens": count})
        await reply.write(b"data: [DONE]\n\n")
        return reply


def make_order(model="works", url="", tokenizer=None, context=None, **fields):
    now, load = datetime.now(UTC), fill_load(NewBenchmark(name="b", model=model, **fields), context)
    places = {"cluster": "default", "model": model, "instance": "i-0", "worker": "w"}
    record = Benchmark(id=1, name="b", created_at=now, updated_at=now, state="running", description="", **places | load)
    return BenchmarkOrder(benchmark=record, context=context, tokenizer=tokenizer, token=TOKEN, url=url)


def generate(order, dataset=b""):
    """Runs the real process to its end."""
    ended = threading.Event()
    process = GeneratorProcess(order, [dataset], ended.set)
    try:
        ended.wait()
    finally:
        process.kill()
    return process.update.outcome


if __name__ == "__main__":
    web.run_app(
        Target(gap=0.3).app, host="127.0.0.1", port=int(sys.argv[1]), handler_cancellation=True, shutdown_timeout=0.1
    )
