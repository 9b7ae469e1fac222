"""waitress stores a whole body before the application sees its request. Here, one that will be refused is dropped."""

import copy
import io
import re
import time
from typing import Any, NamedTuple

from waitress.buffers import OverflowableBuffer
from waitress.parser import HTTPRequestParser
from waitress.receiver import ChunkedReceiver
from waitress.utilities import BadRequest, Error
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import HTTP_STATUS_CODES

from gpud.api.http.access import REVOKED, Access, Caller
from gpud.api.http.encryption import EncryptingChannel
from gpud.api.http.quota import Holding, Quota
from gpud.api.http.routing import error_record
from gpud.errors import Busy, GpudError, Invalid, Unauthorized, Unavailable
from gpud.protocol import wire
from gpud.tokens import RELAY, WORKER

SMALL_BYTES = 2**18
"""The start of each body counts against a quota of its own, so that large bodies cannot crowd out small ones."""
FULL_BODIES = 4
"""One caller may hold so many bodies of the largest size."""
STRANGERS_CHUNKED_BYTES = 2**20
"""Chunks take time to parse even while they are dropped."""
SLOWEST_RATE = 2**15
"""In bytes a second."""
PATIENCE_SECONDS = 30
"""How far an upload may fall behind that rate. Sending fast at first buys no time for later."""
_INFERENCE = re.compile(r"/v1/.*|/api/v1/models/.*/forward/?")


class BodyQuotas(NamedTuple):
    """What bodies hold, from their arrival until they are answered."""

    starts: Quota
    rests: Quota


class Uploads:
    """The rules for the requests that arrive at one server."""

    def __init__(self, access: Access, largest: int, open_requests: int) -> None:
        self.access, self.largest = access, largest
        self.of_callers, self.of_workers = (
            BodyQuotas(Quota(open_requests * SMALL_BYTES), Quota(FULL_BODIES * largest)) for _ in range(2)
        )
        """Apart, so that callers cannot crowd out a heartbeat."""
        self.takes_inference = True
        """False once the daemon is stopping."""


class Connection(EncryptingChannel):
    """One client's, whose requests arrive under the rules of `Uploads`."""

    # waitress's stubs have these wrong.
    requests: Any
    requests_lock: Any
    server: Any

    def __init__(self, uploads: Uploads, *arguments: Any, **options: Any) -> None:
        self._uploads = uploads
        self._answered_last: _Parser | None = None
        super().__init__(*arguments, **options)

    @property
    def owes_answer(self) -> bool:
        """From the headers of an inference request until the socket has the last byte of its reply."""
        requests = [self.request, *self.requests]
        if self.total_outbufs_len:
            requests.append(self._answered_last)
        return any(isinstance(request, _Parser) and request.is_inference for request in requests)

    def parser_class(self, adj: Any) -> HTTPRequestParser:  # type: ignore[override]
        return _Parser(adj, self._uploads, self.addr[0], self.scheme)

    def end_hopeless_upload(self, now: float) -> None:
        """Answers a request that has come only in part, if it is overdue or its key has been revoked."""
        with self.requests_lock:
            request = self.request
            if not isinstance(request, _Parser) or self.will_close or self.close_when_flushed:
                return
            if self.requests or self.total_outbufs_len:  # it waits behind another, through no fault of its own
                request.deadline = now + PATIENCE_SECONDS
                return
            if request.caller and request.caller.revoked():
                request.error = _Refusal(401, Unauthorized(REVOKED))
            elif now > request.deadline:
                cause = f"it fell {PATIENCE_SECONDS} s behind a rate of {SLOWEST_RATE // 1024} KiB a second"
                request.error = _Refusal(408, Invalid(f"the request came too slowly: {cause}"))
            else:
                return
            request.close()
            request.completed, self.request = True, None
            self.requests.append(request)
            self.server.add_task(self)

    def service(self) -> None:
        self._answered_last = self.requests[0]
        super().service()
        with self.requests_lock:
            if not self.connected:  # waitress forgets those that were sent ahead
                for request in self.requests:
                    request.close()

    def handle_close(self) -> None:
        if self.request:  # which has come only in part
            self.request.close()
        super().handle_close()


class _Body(OverflowableBuffer):
    """One that is dropped is still read to its end: a client that is cut off while it sends never sees the reason."""

    def __init__(self, overflow: int, largest: int, quotas: BodyQuotas, caller: str) -> None:
        super().__init__(overflow)
        self._largest, self._length = largest, 0
        self._start, self._rest = Holding(quotas.starts, caller), Holding(quotas.rests, caller)
        self._dropped: _Dropped | None = None

    def __len__(self) -> int:
        return self._length

    def append(self, s: bytes) -> None:
        self._length += len(s)
        if self._dropped:
            return
        if self._length > self._largest:
            self.drop(RequestEntityTooLarge())
        elif self._make_room():
            super().append(s)
        else:
            self.drop(Busy("the bodies of this caller's open requests fill its share of memory; try again shortly"))

    def _make_room(self) -> bool:
        start = min(self._length, SMALL_BYTES)
        return self._start.grow_to(start) and self._rest.grow_to(self._length - start)

    def drop(self, refusal: Exception) -> None:
        self.close()
        self._dropped = _Dropped(refusal)

    def getfile(self) -> Any:
        return self._dropped or super().getfile()

    def close(self) -> None:
        self._start.close()
        self._rest.close()
        self.strbuf = b""
        super().close()


class _Dropped(io.RawIOBase):
    """It must not read as empty, which is a valid body with another meaning: `{"dry_run": true}` would be lost."""

    def __init__(self, refusal: Exception) -> None:
        self._refusal = refusal

    def readinto(self, _: Any) -> int:
        raise self._refusal


class _Parser(HTTPRequestParser):
    path: str

    def __init__(self, adj: Any, uploads: Uploads, host: str, scheme: str) -> None:
        super().__init__(adj)
        self.deadline = time.monotonic() + PATIENCE_SECONDS
        self.caller: Caller | None = None
        self.is_inference = False
        self._uploads, self._host, self._scheme = uploads, host, scheme

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        self.url_scheme = self._scheme
        if self.body_rcv is None:
            return
        uploads = self._uploads
        self.caller = caller = uploads.access.identify(self._header)
        quotas = uploads.of_workers if caller.role == WORKER else uploads.of_callers
        self.body_rcv.buf = body = _Body(self.adj.inbuf_overflow, uploads.largest, quotas, caller.id)
        is_new_work = _INFERENCE.fullmatch(self.path) is not None
        if self.content_length > uploads.largest:
            body.drop(RequestEntityTooLarge())
        elif not uploads.access.may_send_body(self._header, self._host):
            # Only a caller who is let in after all gets to read this, as when a new key has just reached a worker.
            body.drop(Unavailable("this caller was not known here yet when its request began; send it again"))
            if self.chunked:
                self.adj = copy.copy(self.adj)
                self.adj.max_request_body_size = STRANGERS_CHUNKED_BYTES
        elif is_new_work and not uploads.takes_inference:
            body.drop(Unavailable("this daemon is stopping; send the request again, or to another"))
        else:
            self.is_inference = is_new_work or caller.role == RELAY

    def _header(self, name: str) -> str | None:
        return self.headers.get(name.upper().replace("-", "_"))

    def received(self, data: bytes) -> int:
        count, receiver = super().received(data), self.body_rcv
        self.deadline = min(self.deadline + count / SLOWEST_RATE, time.monotonic() + PATIENCE_SECONDS)
        if isinstance(receiver, ChunkedReceiver) and len(receiver.control_line) + len(receiver.trailer) > SMALL_BYTES:
            self.error, self.completed = BadRequest("a line between the chunks is too long"), True
        if self.error and not isinstance(self.error, _Refusal):
            self.error = self._reworded(self.error)
        return count

    def _reworded(self, error: Error) -> "_Refusal":
        message = f"{error.reason.lower()}: {error.body[:200]}"
        if error.code == 413:
            largest = self._uploads.largest // 2**20
            message = f"the body is larger than {largest} MiB, or comes in chunks without a valid token"
        return _Refusal(error.code, Invalid(message) if error.code < 500 else GpudError(message))


class _Refusal(Error):
    """An answer that waitress sends without asking the application, in the shape of every other error."""

    def __init__(self, status: int, error: GpudError) -> None:
        super().__init__(str(error))
        self.code, self.reason, self._error = status, HTTP_STATUS_CODES[status], error

    def to_response(self, ident: str | None = None) -> tuple[str, list[tuple[str, str]], Any]:
        body = wire.encode(error_record(self._error)) + b"\n"
        return f"{self.code} {self.reason}", [("Content-Type", "application/json")], body
