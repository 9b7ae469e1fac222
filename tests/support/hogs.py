"""A caller that sends the worst that the limits allow, and a little more. For the soak and the fairness benchmark."""

import contextlib
import http.client
import json
import socket
import threading
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from gpud.api.http.json_bodies import CONTAINERS, FRACTIONS, LIMITS, VALUES


class Abuse(NamedTuple):
    body: Callable[[], bytes]
    connections: int = 1
    path: str = "/v1/completions"
    manner: Literal["reads", "never reads", "stalls"] = "reads"
    """One that stalls withholds its body's last byte."""
    content_type: str = "application/json"


def too_many_lists(count=2_000_000):
    return b'{"prompt": [' + b"[1]," * count + b"[1]]}"


def costliest_values():
    """As much as will be parsed, of each kind of value. Its empty prompt is refused only then."""
    lists, fractions = LIMITS[CONTAINERS] - 9, LIMITS[FRACTIONS]
    integers = LIMITS[VALUES] - lists - fractions - 9
    values = b"[]," * lists + b"247032822920623272088e-344," * fractions + b"1000," * integers
    return b'{"prompt": "", "metadata": [' + values + b"0]}"


def longest_text(size):
    """One emoji makes Python take four bytes for each of the other characters."""
    return '{"prompt": "🙂'.encode() + b"a " * (size // 2 - 16) + b'"}'


def most_messages():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    turn = [{"role": "user", "content": "Hello"}, {"role": "assistant", "tool_calls": [call]}]
    return json.dumps({"messages": turn * 2**13}).encode()


class Hog:
    """Repeats an abuse on each of its connections, until it is closed."""

    def __init__(self, url, token, abuse):
        self.statuses = Counter()
        self._address, self._token, self._abuse = url.removeprefix("http://"), token, abuse
        self._over, self._lock, self._sockets = threading.Event(), threading.Lock(), set()
        self._threads = [threading.Thread(target=self._repeat) for _ in range(abuse.connections)]
        for thread in self._threads:
            thread.start()

    def close(self):
        with self._lock:
            self._over.set()
            for line in self._sockets:
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    def _repeat(self):
        while not self._over.is_set():
            try:
                with contextlib.closing(http.client.HTTPConnection(self._address)) as connection, self._cut(connection):
                    self._send(connection)
            except (OSError, http.client.HTTPException):
                self._over.wait(0.1)  # the daemon is away, or has hung up

    @contextlib.contextmanager
    def _cut(self, connection):
        """Lets `close` end it."""
        connection.connect()
        line = connection.sock
        with self._lock:
            if self._over.is_set():
                raise ConnectionAbortedError
            self._sockets.add(line)
        try:
            yield
        finally:
            with self._lock:
                self._sockets.remove(line)

    def _send(self, connection):
        abuse, body = self._abuse, self._abuse.body()
        length = len(body) + 1 if abuse.manner == "stalls" else len(body)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": abuse.content_type}
        connection.request("POST", abuse.path, body, headers | {"Content-Length": str(length)})
        with connection.getresponse() as reply:
            with self._lock:
                self.statuses[reply.status] += 1
            if abuse.manner == "never reads":
                self._over.wait()
            while reply.read(2**16) and not self._over.is_set():
                pass
        if reply.status == 429:
            self._over.wait(float(reply.headers["Retry-After"]))
