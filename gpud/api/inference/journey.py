"""A request outlives its instance: its entrance keeps the tokens so far, and has another instance go on from them."""

import contextlib
import logging
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace
from prometheus_client import Counter

from gpud.api.inference.balancer import Balancer, Offer
from gpud.api.inference.dialect import InferenceRequest
from gpud.api.inference.instance_stream import InstanceLost, OwnInstances
from gpud.api.inference.pool import Pool
from gpud.api.inference.relay import Interrupted, Relay
from gpud.api.inference.token_hop import NoAnswer, RemoteStream, ask_for_offers
from gpud.device.interface import PAGE_TOKENS
from gpud.engine.token_stream import TokenBatch, TokenJob, TokenSource
from gpud.errors import Busy, GpudError, NoLiveCopy, Unavailable
from gpud.loop import backoff
from gpud.protocol.directory import DirectoryEntry, Server

log = logging.getLogger(__name__)

MOVES = Counter("gpud_request_moves", "Times that a request went on at another instance")
MAX_LOSSES = 3
"""A request that was not on trial at its second loss shared that instance with other suspects. A third ends it."""
STARTING_SECONDS = 600.0
"""The longest that a request waits for an instance that is loading."""
SHORTEST_PREFIX = 2 * PAGE_TOKENS
"""A shorter prompt is computed sooner than the workers are asked who has it."""
_POLL_SECONDS = 0.05
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 1.0
"""For the workers of a directory that has not changed."""


@dataclass(frozen=True)
class Roads:
    """What all journeys of one daemon share."""

    pool: Pool
    relay: Relay
    balancer: Balancer
    own: OwnInstances | None
    heal_seconds: float
    closed: threading.Event = field(default_factory=threading.Event)
    """The daemon waits for its requests no longer."""

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Unavailable("the daemon that took this request is stopping")

    def note_failure(self, server: Server, error: GpudError) -> None:
        """If it is the whole worker that does not answer, the controller and the other requests are to know."""
        if isinstance(error, NoAnswer):
            self.pool.suspect(server)
            if error.was_silent:
                self.balancer.shun(server)


class Outage:
    """One request's wait for an instance. It lasts while one is starting, and for `heal_seconds` without that."""

    def __init__(self, roads: Roads, name: str, model: int) -> None:
        self.is_ending = False
        """An instance is starting."""
        self._roads, self._name, self._model = roads, name, model
        self._began = self._hoped_at = time.monotonic()

    def note_hope(self) -> None:
        self._hoped_at = time.monotonic()

    def wait(self, cause: GpudError) -> DirectoryEntry:
        """For a moment, and returns the model's newest entry. Raises once there is nothing to wait for."""
        pool, now = self._roads.pool, time.monotonic()
        self._roads.check_open()
        pool.refresh()
        entry = pool.directory.models.get(self._name)
        if entry is None or entry.id != self._model:
            raise Unavailable(f"{self._name} was removed: {cause}")
        self.is_ending = entry.starting
        if entry.starting:
            self.note_hope()
        is_overdue = now - self._hoped_at > self._roads.heal_seconds or now - self._began > STARTING_SECONDS
        if is_overdue or (entry.outage and not entry.has_served):
            if isinstance(cause, Busy):
                raise cause
            raise Unavailable(str(cause) if entry.outage in str(cause) else f"{cause}; {entry.outage}")
        time.sleep(_POLL_SECONDS)
        return entry


class _Stay(NamedTuple):
    """The job at one instance."""

    server: Server
    source: TokenSource
    held: contextlib.ExitStack


class Journey:
    """A `TokenSource` that gives each of a job's tokens once, from however many instances it takes."""

    def __init__(self, roads: Roads, request: InferenceRequest, model: int, job: TokenJob, topic: bytes) -> None:
        self._roads, self._request, self._model, self._job, self._topic = roads, request, model, job, topic
        self._written: dict[int, array[int]] = defaultdict(lambda: array("i"))
        self._ended: set[int] = set()
        self._stay: _Stay | None = None
        self._last = TokenBatch()
        """From the present instance."""
        self._has_stayed, self._losses = False, 0
        self._outage: Outage | None = None
        self._cause: GpudError | None = None
        """Why it has no instance."""
        self._tried: set[int] = set()
        """The workers that have failed it in this round."""
        self._rounds, self._next_round_at = 0, 0.0
        self._round_entry: DirectoryEntry | None = None

    @property
    def awaits_replacement(self) -> bool:
        return self._outage is not None and self._outage.is_ending

    def receive(self) -> TokenBatch:
        self._roads.check_open()
        if self._stay is None:
            self._find_instance()
        elif self._should_leave(self._stay.server):
            self._move_in_order(self._stay)
        if self._stay is None:
            return TokenBatch()
        try:
            self._last = batch = self._stay.source.receive()
        except NoLiveCopy:
            raise
        except (Unavailable, Busy) as error:
            self._lose(self._stay, error)
            return TokenBatch()
        for event in batch.events:
            self._written[event.choice].append(event.pick.token)
            if event.finish:
                self._ended.add(event.choice)
        if batch.events and self._outage:
            self._outage, self._rounds = None, 0
        elif self._outage:
            self._outage.note_hope()  # it is in an instance's queue
        return batch

    def end(self, choice: int) -> None:
        self._ended.add(choice)
        if self._stay:
            self._stay.source.end(choice)

    def close(self) -> None:
        stay, self._stay, self._last = self._stay, None, TokenBatch()
        if stay:
            stay.held.close()

    def _entry(self) -> DirectoryEntry:
        """An empty one for a model that was removed, whose instances only finish what they have."""
        entry = self._roads.pool.directory.models.get(self._request.model)
        return entry if entry and entry.id == self._model else DirectoryEntry(created=0)

    # Without an instance

    def _lose(self, stay: _Stay, error: GpudError) -> None:
        last = self._last
        self.close()
        self._request.interest.check()
        self._roads.note_failure(stay.server, error)
        self._cause, self._next_round_at = error, 0.0
        self._tried.add(stay.server.id)
        if isinstance(error, InstanceLost) and not last.is_leaving:
            self._losses += 1
            was_silent = isinstance(error, NoAnswer) and error.was_silent  # which may be no more than a busy machine
            if (last.is_on_trial and not was_silent) or self._losses == MAX_LOSSES:
                which = "second" if self._losses == 2 else "third"
                raise Interrupted(f"{error}; that is the {which} instance lost on this request, which may be the cause")
            log.info("a request for %s goes on elsewhere: %s", self._request.model, error)

    def _find_instance(self) -> None:
        entry = self._entry()
        if time.monotonic() >= self._next_round_at or entry is not self._round_entry:
            self._stay = self._try_each(entry)
            if self._stay:
                return
            self._end_round(entry)
        if isinstance(self._cause, Busy) and not (self._written or self._losses):
            raise self._cause
        self._outage = self._outage or Outage(self._roads, self._request.model, self._model)
        self._outage.wait(self._cause or Unavailable(entry.outage or f"{self._request.model} has no instance"))

    def _try_each(self, entry: DirectoryEntry) -> _Stay | None:
        while candidates := self._roads.balancer.candidates((entry.running, entry.doubtful), self._tried):
            if stay := self._try_best(candidates):
                return stay
            self._request.interest.check()
        return None

    def _end_round(self, entry: DirectoryEntry) -> None:
        self._tried.clear()
        self._rounds, self._round_entry = self._rounds + 1, entry
        self._next_round_at = time.monotonic() + backoff(self._rounds, _FIRST_RETRY, _LONGEST_RETRY)

    # With one that is to go

    def _should_leave(self, server: Server) -> bool:
        if time.monotonic() < self._next_round_at and self._entry() is self._round_entry:
            return False
        return self._last.is_leaving or self._is_unlisted(server)

    def _is_unlisted(self, server: Server) -> bool:
        entry = self._entry()
        return bool(entry.running) and all(other.id != server.id for other in entry.listed)

    def _move_in_order(self, stay: _Stay) -> None:
        """It leaves only once another instance has taken the job, and never for one that would cut it short."""
        entry, needed, is_shunned = self._entry(), max(self._job.max_lengths), self._roads.balancer.is_shunned
        self._tried = {server.id for server in entry.listed if is_shunned(server) or server.context < needed}
        successor = self._try_each(entry)
        self._end_round(entry)
        if successor:
            self.close()
            self._stay, self._rounds = successor, 0

    # Going to one

    def _try_best(self, candidates: Sequence[Server]) -> _Stay | None:
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(self._roads.balancer.choose(candidates, self._offers(candidates)))
            try:
                source = stack.enter_context(contextlib.closing(self._open(server)))
            except (Unavailable, Busy) as error:
                self._roads.note_failure(server, error)
                self._tried.add(server.id)
                if not isinstance(self._cause, InstanceLost):
                    self._cause = error.with_traceback(None)
                return None
            MOVES.inc(self._has_stayed)
            self._has_stayed = True
            return _Stay(server, source, stack.pop_all())

    def _offers(self, candidates: Sequence[Server]) -> dict[Server, Offer]:
        """Only the workers know what they have cached, and how busy the other entrances keep them."""
        roads, caller, job = self._roads, self._request.caller, self._job
        if len(candidates) == 1 or self._tried or self._stay or len(job.prompts[0]) < 4 * SHORTEST_PREFIX:
            return {}
        asked = roads.balancer.shortlist(candidates, caller.encode() + self._topic)
        others = [server for server in asked if not roads.pool.is_here(server)]
        offers = ask_for_offers(roads.pool.dialer, others, self._model, caller, job, roads.note_failure)
        for server in filter(roads.pool.is_here, asked):
            assert roads.own
            with contextlib.suppress(Unavailable):
                offers[server] = roads.own.offer(self._model, server.instance, caller, job.prompts[0], job.cache_salt)
        return offers

    def _open(self, server: Server) -> TokenSource:
        roads, caller = self._roads, self._request.caller
        written = {choice: tokens.tobytes() for choice, tokens in self._written.items() if choice not in self._ended}
        ended, has_instance = frozenset(self._ended), self._stay is not None
        job = replace(self._job, written=written, ended=ended, is_suspect=self._losses > 0, must_fit=has_instance)
        if roads.own and roads.pool.is_here(server):
            return roads.own.open(self._model, server.instance, caller, job, even_if_leaving=not has_instance)

        def give_up(is_silent: bool) -> bool:
            if not is_silent:
                return False
            others = (other for other in self._entry().listed if other.id != server.id)
            has_way_out = not all(map(roads.balancer.is_shunned, others))
            return has_way_out or roads.pool.directory.is_lost(server) or self._request.interest.is_over()

        return RemoteStream(roads.relay, server, self._model, caller, job, give_up)
