"""Follows each inference request from its key's limits to its line in the access log."""

import contextlib
import operator
import threading
import time
from collections.abc import Iterator

import flask

from gpud.api.http.access import Caller, ClientLeft, current_caller
from gpud.api.http.routing import Routes, client_left
from gpud.api.http.turns import InterpreterTurns
from gpud.api.usage.access_log import AccessRecord
from gpud.api.usage.ledger import Ledger
from gpud.api.usage.receipt import NO_TOKENS, RECEIPT_HEADER, RECEIPTS_PATH, Receipt
from gpud.engine.generation import TokenCounts
from gpud.errors import NotFound
from gpud.tokens import RELAY

LONGEST_NAME = 128
"""In the log. No model has a longer one, but a client may send anything."""
KEPT_RECEIPTS = 4096
"""Of relayed requests. An entrance asks for one at the moment at which its client leaves, if at all."""


class Accounts:
    """Opens an account for each request to the routes that it covers, and settles that as the reply is sent."""

    def __init__(self, route: Routes, ledger: Ledger, turns: InterpreterTurns) -> None:
        self._ledger, self._turns = ledger, turns
        self._covered: set[str] = set()
        self._relayed: dict[str, Receipt] = {}
        self._relayed_lock = threading.Lock()
        route.app.after_request(self._follow)

    def cover(self, line: str) -> None:
        """The route's requests are logged, also those that are refused before its view could call `open`."""
        self._covered.add(line)

    def open(self) -> Receipt:
        """For the current request."""
        caller = current_caller()
        flask.g.account = account = _Account(self._ledger, caller)
        account.open(self._turns)
        if caller.relayed:
            with self._relayed_lock:
                self._relayed[flask.request.headers.get(RECEIPT_HEADER, "")] = account.receipt
                if len(self._relayed) > KEPT_RECEIPTS:
                    del self._relayed[next(iter(self._relayed))]
        return account.receipt

    def admit(self) -> None:
        """Raises if the request's key is past a limit. It comes once the model's name is read, so the log has that."""
        flask.g.account.admit()

    def add_receipts(self, route: Routes) -> None:
        """For a worker. Only a request's entrance knows its receipt's id."""

        @route(f"GET {RECEIPTS_PATH}/<name>", list[int], roles=[RELAY])
        def receipt(name: str) -> TokenCounts:
            """For another daemon: the tokens of a request that it has relayed"""
            if (found := self._relayed.get(name)) is None:
                raise NotFound("there is no such receipt")
            return found.read_tokens()

    def _follow(self, response: flask.Response) -> flask.Response:
        if flask.request.endpoint in self._covered and not flask.g.get("counted_by_leader"):
            account = flask.g.get("account") or _Account(self._ledger, current_caller())
            account.follow(response)
        return response


class _Account:
    """One request. It is settled before its last bytes are sent, so a client that has its answer has been counted.

    A relayed one is its entrance's to count and to log, so here it is only annotated.
    """

    def __init__(self, ledger: Ledger, caller: Caller) -> None:
        self.receipt = Receipt()
        self._ledger, self._caller = ledger, caller
        self._route, self._address = (flask.request.endpoint or "").removeprefix("POST "), flask.request.remote_addr
        self._client_left = client_left()
        self._held = contextlib.ExitStack()
        self._status, self._counts, self._complete = 0, False, False
        self._posted: TokenCounts | None = None
        self._first_token_seconds: float | None = None

    def open(self, turns: InterpreterTurns) -> None:
        self._held.enter_context(turns.open_work(self._caller.id))

    def admit(self) -> None:
        if key := self._caller.key:
            self._ledger.admit(key)
            self._held.callback(self._ledger.release, key)

    def follow(self, response: flask.Response) -> None:
        self._status, receipt = response.status_code, self.receipt
        was_cut_short = self._status in (ClientLeft.status, 401) and receipt.read_tokens() != NO_TOKENS
        self._counts = (self._status == 200 or was_cut_short) and not self._caller.relayed
        response.call_on_close(self._close)
        if response.is_sequence:
            self._finish()
        else:
            follow = self._events if response.mimetype == "text/event-stream" else self._pieces
            response.response = follow(response.iter_encoded())

    def _events(self, events: Iterator[bytes]) -> Iterator[bytes]:
        for event in events:
            self._first_token_seconds = self._first_token_seconds or self._seconds()
            sent = self.receipt.annotate(event) if self._caller.relayed else event
            if self.receipt.ends_stream(_last_event(event)):
                self._finish()
            else:
                self._post()
            yield sent
        self._finish()

    def _pieces(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Each is held back until it is known whether it is the last."""
        last = next(pieces, b"")
        for piece in filter(None, pieces):
            yield last
            last = piece
        self._finish()
        yield last

    def _post(self) -> None:
        """Adds to the ledger what is new since the last time."""
        if self._counts and (tokens := self.receipt.read_tokens()) != self._posted:
            new = TokenCounts(*map(operator.sub, tokens, self._posted or NO_TOKENS))
            self._ledger.add(self._caller.name, self.receipt.model, int(self._posted is None), new)
            self._posted = tokens

    def _finish(self) -> None:
        self._complete = not (self.receipt.failed and self._client_left())  # its leaving is the failure
        self._settle()

    def _settle(self) -> None:
        """Only the first call does anything."""
        with self._held:
            self.receipt.set_tokens(self.receipt.read_tokens())  # which lets go of the generation
            self._post()
            if self._counts:
                self._counts = False
                self._ledger.write()
                self._ledger.loop.wake()

    def _close(self) -> None:
        self._settle()
        if self._caller.relayed:
            return
        tokens = self._posted or NO_TOKENS
        AccessRecord(
            key=self._caller.name if self._caller.role or self._status != 401 else None,
            address=self._address,
            route=self._route,
            asked_for=self.receipt.asked_for[:LONGEST_NAME],
            model=self.receipt.model[:LONGEST_NAME],
            status=self._status,
            outcome=self._outcome(),
            input_tokens=tokens.prompt,
            cached_tokens=tokens.cached,
            output_tokens=tokens.output,
            first_token_seconds=self._first_token_seconds,
            seconds=self._seconds(),
        ).write()

    def _outcome(self) -> str:
        if self._status == ClientLeft.status or not self._complete:
            return "abandoned"
        if self._status >= 500 or self.receipt.failed:
            return "failed"
        return "complete" if self._status == 200 else "refused"

    def _seconds(self) -> float:
        return round(time.monotonic() - self.receipt.began, 4)


def _last_event(events: bytes) -> bytes:
    """A dialect may write several at once, as at the end of a message and after a failure."""
    return events.rstrip(b"\n").rpartition(b"\n\n")[2]
