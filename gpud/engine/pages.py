"""Who has which page of the KV cache. Full pages are kept after use, for the next sequence with the same start."""

import hashlib
import math
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

STALE_SECONDS = 600.0
"""A page that nobody has used for so long is forgotten first, however few its caller has."""


def page_key(before: bytes, tokens: "array[int]") -> bytes:
    """Names a full page by its tokens and the key of the page before it, and so by every token up to its end."""
    return hashlib.sha256(before + tokens.tobytes()).digest()


@dataclass
class PageLease:
    """One sequence's pages."""

    caller: str
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    published: int = 0
    """So many of them are full, and can be found by their keys."""


class Pages:
    """The KV cache's allocator and its prefix cache. A page is empty, held by leases, or cached for reuse.

    Keys must differ between callers, so that each page is one caller's. When no page is empty, the caller with the
    most forgets its oldest.
    """

    def __init__(self, count: int, idle: float = math.inf, clock: Callable[[], float] = time.monotonic) -> None:
        """Rather than touch a new page, it forgets an old one while more than `idle` are cached."""
        self.count = count
        self._idle, self._clock = idle, clock
        self._untouched = 0
        self._empty: list[int] = []
        self._leases: dict[int, int] = {}  # of each page that is held
        self._held: Counter[str] = Counter()  # pages, by caller
        self._cached: dict[str, OrderedDict[int, float]] = {}  # by caller: when each was released, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """Empty or cached."""
        return self.count - len(self._leases)

    def held_by(self, caller: str) -> int:
        return self._held[caller]

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages with these keys, up to the first that is missing."""
        found = []
        for key in keys:
            if key not in self._page_of:
                break
            found.append(self._page_of[key])
        return found

    def has(self, key: bytes) -> bool:
        """Any thread may ask this."""
        return key in self._page_of

    def reuse(self, lease: PageLease, keys: Iterable[bytes]) -> None:
        """Start an empty lease on what `find` finds."""
        for page in self.find(keys):
            if page not in self._leases:
                self._uncache(lease.caller, page)
            self._hold(lease, page)
        lease.published = len(lease.pages)

    def grow(self, lease: PageLease, count: int) -> None:
        """By so many pages, which must be free."""
        for _ in range(count):
            self._hold(lease, self._take())

    def publish(self, lease: PageLease, keys: Iterable[bytes]) -> None:
        """The lease's next pages are now full."""
        for key in keys:
            page = lease.pages[lease.published]
            lease.published += 1
            if key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key

    def release(self, lease: PageLease) -> None:
        now = self._clock()
        for page in reversed(lease.pages):  # so that a prefix is forgotten from its end
            self._let_go(lease.caller, page, now)
        if not self._held[lease.caller]:
            del self._held[lease.caller]
        lease.pages, lease.published = array("i"), 0

    def forget(self, caller: str, key: bytes) -> None:
        """The page with this key, if there is one that nobody holds, becomes empty."""
        page = self._page_of.get(key)
        if page is not None and page not in self._leases:
            self._uncache(caller, page)
            del self._page_of[key], self._key_of[page]
            self._empty.append(page)

    def release_first(self, lease: PageLease, forget_soon: bool) -> None:
        """Which must be published."""
        page = lease.pages.pop(0)
        lease.published -= 1
        self._let_go(lease.caller, page, -math.inf if forget_soon else self._clock())
        if forget_soon and page in self._cached.get(lease.caller, ()):
            self._cached[lease.caller].move_to_end(page, last=False)

    def _let_go(self, caller: str, page: int, used_at: float) -> None:
        self._leases[page] -= 1
        if self._leases[page]:
            return
        del self._leases[page]
        self._held[caller] -= 1
        if page in self._key_of:
            self._cached.setdefault(caller, OrderedDict())[page] = used_at
        else:
            self._empty.append(page)

    def _hold(self, lease: PageLease, page: int) -> None:
        if page not in self._leases:
            self._leases[page] = 0
            self._held[lease.caller] += 1
        self._leases[page] += 1
        lease.pages.append(page)

    def _uncache(self, caller: str, page: int) -> None:
        del self._cached[caller][page]
        if not self._cached[caller]:
            del self._cached[caller]

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        cached = self._untouched - len(self._leases)
        if self._untouched < self.count and cached <= self._idle:
            self._untouched += 1
            return self._untouched - 1
        return self._evict()

    def _evict(self) -> int:
        stale_before = self._clock() - STALE_SECONDS

        def excess(caller: str) -> tuple[bool, int]:
            cached = self._cached[caller]
            return next(iter(cached.values())) < stale_before, len(cached) + self._held[caller]

        caller = max(self._cached, key=excess)
        page = next(iter(self._cached[caller]))
        self._uncache(caller, page)
        del self._page_of[self._key_of.pop(page)]
        return page
