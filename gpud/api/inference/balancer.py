"""Chooses among a model's instances: the one that has the prompt's prefix, unless it is much busier than another."""

import contextlib
import hashlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpud.protocol.directory import Server

MOST_ASKED = 4
"""Of a model's instances, so many are asked what they have of a prompt."""
MOST_REMEMBERED = 2**14
"""Instances whose last turn is known. Most of so many are long gone."""
SHUN_SECONDS = 10.0
"""A worker that fell silent is the last resort for so long, since finding that out again takes seconds."""
WORTHWHILE_GAIN = 1 / 8
"""A cached prefix counts if it is longer by this part than the one that the least busy instance has."""


class Offer(NamedTuple):
    """How well an instance would serve a prompt."""

    load: int
    """The requests that it has open, from all entrances."""
    cached: int = 0
    """How many of the prompt's first tokens are in its KV cache."""


def _is_much_busier(load: int, other: int) -> bool:
    return load > 2 * other + 2


def _best_offer(offers: Mapping[Server, Offer]) -> Server:
    """Of equals, the first."""
    least_busy = min(offers, key=lambda each: (offers[each].load, -offers[each].cached))
    least = offers[least_busy]
    affordable = [each for each, offer in offers.items() if not _is_much_busier(offer.load, least.load)]
    longest = min(affordable, key=lambda each: (-offers[each].cached, offers[each].load))
    return longest if offers[longest].cached > least.cached * (1 + WORTHWHILE_GAIN) else least_busy


class Balancer:
    """One entrance's count of the requests that it has open at each instance, and its memory of silent workers."""

    def __init__(self, is_preferred: Callable[[Server], bool], clock: Callable[[], float] = time.monotonic) -> None:
        """Equally busy instances take turns, unless one `is_preferred`."""
        self._is_preferred, self._clock = is_preferred, clock
        self._lock = threading.Lock()
        self._open: Counter[Server] = Counter()
        self._last_chosen: dict[tuple[int, str], float] = {}
        self._shunned_until: dict[int, float] = {}

    def shun(self, server: Server) -> None:
        self._shunned_until[server.id] = self._clock() + SHUN_SECONDS

    def is_shunned(self, server: Server) -> bool:
        return self._clock() < self._shunned_until.get(server.id, -math.inf)

    def candidates(self, tiers: Sequence[Sequence[Server]], tried: Collection[int]) -> list[Server]:
        """The best tier that has an instance on a worker which was not tried."""
        welcome = [[server for server in tier if not self.is_shunned(server)] for tier in tiers]
        untried = ([server for server in tier if server.id not in tried] for tier in (*welcome, *tiers))
        return next(filter(None, untried), [])

    def shortlist(self, candidates: Sequence[Server], topic: bytes) -> Sequence[Server]:
        """Whom to ask for an offer. Of many, every entrance asks the same few on one topic, while those keep up."""
        if len(candidates) <= MOST_ASKED:
            return candidates
        by_topic = sorted(candidates, key=lambda server: hashlib.sha256(topic + server.instance.encode()).digest())
        regulars, others = by_topic[: MOST_ASKED - 1], by_topic[MOST_ASKED - 1 :]
        least_busy = min(others, key=self._open.__getitem__)
        keep_up = not _is_much_busier(min(self._open[server] for server in regulars), self._open[least_busy])
        return regulars if keep_up else [*regulars, least_busy]

    @contextlib.contextmanager
    def choose(self, candidates: Sequence[Server], offers: Mapping[Server, Offer]) -> Iterator[Server]:
        """For as long as the request is there. If any candidate has made an offer, it is one of those."""

        def known(server: Server) -> Offer:
            """Requests that come together get the same offers, so this entrance's own count may be the newer."""
            offer = offers.get(server, Offer(0))
            return Offer(max(offer.load, self._open[server]), offer.cached)

        def turn(server: Server) -> tuple[bool, float]:
            return not self._is_preferred(server), self._last_chosen.get((server.id, server.instance), -math.inf)

        with self._lock:
            best = _best_offer({server: known(server) for server in sorted(offers or candidates, key=turn)})
            self._open[best] += 1
            self._last_chosen[best.id, best.instance] = self._clock()
            if len(self._last_chosen) > MOST_REMEMBERED:
                self._last_chosen.clear()
        try:
            yield best
        finally:
            with self._lock:
                self._open[best] -= 1
                if not self._open[best]:
                    del self._open[best]
