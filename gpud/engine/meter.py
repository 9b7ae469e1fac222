"""What one instance has served. Its series are labelled when they are scraped, and so end when the instance does."""

import time
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram

_FIRST_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_NEXT_TOKEN = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


class DraftCounts(NamedTuple):
    checked: int
    right: int


class Meter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.registry = own = CollectorRegistry()
        self.requests = Counter("gpud_requests", "Requests that the instance took", registry=own)
        self.failures = Counter("gpud_request_failures", "Requests that it took and could not finish", registry=own)
        self.prompt_tokens = Counter("gpud_prompt_tokens", "Tokens of prompts", registry=own)
        self.cached_tokens = Counter("gpud_cached_prompt_tokens", "Tokens of prompts found in the cache", registry=own)
        self.output_tokens = Counter("gpud_output_tokens", "Tokens generated", registry=own)
        self.draft_tokens = Counter("gpud_draft_tokens", "Drafted tokens that steps checked", registry=own)
        self.accepted_tokens = Counter("gpud_accepted_draft_tokens", "Drafted tokens that were right", registry=own)
        self.first_token = Histogram(
            "gpud_time_to_first_token_seconds", "From arrival to the first token", registry=own, buckets=_FIRST_TOKEN
        )
        self.next_token = Histogram(
            "gpud_inter_token_latency_seconds", "From one token to the next", registry=own, buckets=_NEXT_TOKEN
        )

    def drafts(self) -> DraftCounts:
        names = ("gpud_draft_tokens_total", "gpud_accepted_draft_tokens_total")
        return DraftCounts(*(int(self.registry.get_sample_value(name) or 0) for name in names))


class Stopwatch:
    """Times the tokens of one sequence. It starts when it is made."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._histogram, self._last = meter.first_token, meter.clock()

    def tick(self) -> None:
        """A token has come. This does not count it, since an outside engine gives its count at the end."""
        now = self._meter.clock()
        self._histogram.observe(now - self._last)
        self._histogram, self._last = self._meter.next_token, now
