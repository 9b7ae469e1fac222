"""waitress, set up for long streams and many connections."""

import functools
import resource
import socket
import ssl
import threading
import time
from collections import deque
from typing import Any

import flask
from waitress import wasyncore
from waitress.server import create_server
from waitress.task import ThreadedTaskDispatcher

from gpud.api.admin.events import WATCHERS
from gpud.api.app import MAX_BODY_BYTES
from gpud.api.exchange import TRANSFERS
from gpud.api.http.request_bodies import Connection, Uploads
from gpud.api.inference.forward import RENEWALS
from gpud.loop import Loop

SPARE_THREADS = 16
"""For heartbeats, health checks and the rest of the API, whatever the streams and transfers take."""
LAST_WORDS_SECONDS = 4.0
HEALTH_CHECKS = ("/healthz", "/readyz", "/health")


class _Threads(ThreadedTaskDispatcher):
    """As many as there are open requests. waitress takes its threads in turn, so idle ones would all hold memory."""

    def __init__(self, name: str, most: int) -> None:
        super().__init__()
        self._most = most
        self._resizing = threading.Lock()
        self._unstarted: deque[int] = deque()
        self.loop = Loop(name, self._tend, 5.0)
        self.set_thread_count(SPARE_THREADS)
        self._tend()

    def add_task(self, task: Any) -> None:
        with self.lock:
            if task.requests and getattr(task.requests[0], "path", "") in HEALTH_CHECKS:
                self.queue.appendleft(task)
            else:
                self.queue.append(task)
            self.queue_cv.notify()
        with self._resizing:
            if len(self.threads) - self.stop_count < (needed := self._needed()):
                self.set_thread_count(needed)

    def start_new_thread(self, target: Any, thread_no: int) -> None:
        """`Thread.start` waits until the thread runs. In a burst, waitress's loop would do little else."""
        self._unstarted.append(thread_no)
        self.loop.wake()

    def _tend(self) -> None:
        """Starts the threads that are needed, and ends those that have become idle."""
        while self._unstarted:
            super().start_new_thread(self.handler_thread, self._unstarted[0])
            self._unstarted.popleft()  # only now, so that a start that fails is tried again
        with self._resizing:
            if len(self.threads) - self.stop_count > (enough := self._needed() + SPARE_THREADS):
                self.set_thread_count(enough)

    def _needed(self) -> int:
        """waitress counts a thread as active before it has started, while its task is still in the queue."""
        with self.lock:
            return min(self.active_count - len(self._unstarted) + len(self.queue), self._most)


class HttpServer:
    def __init__(
        self, name: str, app: flask.Flask, listener: socket.socket, max_requests: int, tls: ssl.SSLContext | None = None
    ) -> None:
        # waitress waits for ever for a client that has frozen in the middle of a reply, and its thread with it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000)
        others = 3 * TRANSFERS + WATCHERS + 2 * RENEWALS + SPARE_THREADS
        self._threads = _Threads(f"{name}-threads", 2 * max_requests + others)  # for all callers together
        self._next_sweep = 0.0
        self._app = app
        self._sockets: dict[int, Any] = {}
        self.loops = [Loop(name, self._poll, 1.0), self._threads.loop]
        self._server: Any = create_server(
            app,
            map=self._sockets,
            _dispatcher=self._threads,
            sockets=[listener],
            ident="gpud",
            connection_limit=max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 100),
            backlog=4096,
            channel_request_lookahead=1,  # or a client that leaves goes unnoticed
            clear_untrusted_proxy_headers=False,  # the access rules look at them
            max_request_body_size=2 * MAX_BODY_BYTES,  # waitress reads a body before the application can refuse it
            recv_bytes=2**18,
            inbuf_overflow=8 * 2**20,
            outbuf_overflow=2**20,
            outbuf_high_watermark=2**17,
        )
        self._uploads = uploads = Uploads(
            app.extensions["access"], app.config["MAX_CONTENT_LENGTH"], max_requests + others
        )
        self._server.channel_class = functools.partial(Connection, uploads, tls)  # type: ignore[union-attr]

    def _poll(self) -> float:
        """One turn of waitress's own loop, which an error would end for good, unseen by the watchdog."""
        known = len(self._sockets)
        wasyncore.loop(1.0, use_poll=True, map=self._sockets, count=1)  # select() fails at descriptor 1024
        self._accept_waiting(known)
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + 1
            for connection in list(self._server.active_channels.values()):
                connection.end_hopeless_upload(now)
                connection.end_slow_handshake(now)
        return 0

    def _accept_waiting(self, known: int) -> None:
        """waitress takes one connection a turn, so the last of a burst would wait for hundreds of busy turns."""
        while known < len(self._sockets) < self._server.adj.connection_limit:
            known = len(self._sockets)
            self._server.handle_accept()

    def refuse_inference(self) -> None:
        """From now on, new requests get 503. Those that have begun to arrive are answered."""
        self._uploads.takes_inference = False

    def end_inference(self) -> None:
        """Its clients' open requests end with an error that says why."""
        self._app.extensions["stopped"].set()

    def open_requests(self) -> int:
        """Of inference, whether a client or another daemon sent them."""
        return sum(connection.owes_answer for connection in list(self._server.active_channels.values()))

    def finish(self, seconds: float) -> None:
        """Give the open requests this long to send their last words, and answers that are being read a little more."""
        began = time.monotonic()
        while self._threads.active_count > 0 and time.monotonic() < began + seconds:
            time.sleep(0.02)
        while self.open_requests() and time.monotonic() < began + LAST_WORDS_SECONDS:
            time.sleep(0.02)
