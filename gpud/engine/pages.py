"""Who has which page of the KV cache. Full pages are kept after use, for the next sequence with the same start."""

import hashlib
import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from gpud.device.interface import PAGE_TOKENS


@dataclass
class PageLease:
    """One sequence's pages."""

    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """For each of its full pages, a hash of all tokens up to that page's end."""
    salt: bytes = b""
    """Only sequences with the same one share pages."""


class Pages:
    def __init__(self, count: int, idle: float = math.inf) -> None:
        """Rather than touch a new page, it forgets an old one while more than `idle` are kept only for reuse."""
        self.count = count
        self._idle = idle
        self._untouched = 0
        self._empty: list[int] = []
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()  # full pages with no user, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._users)

    def reuse(self, lease: PageLease, tokens: list[int]) -> int:
        """Start an empty lease on pages that already hold the start of `tokens`. Returns how many tokens that is.

        The last token is always left to compute, since its logits are needed.
        """
        while (len(lease.keys) + 1) * PAGE_TOKENS < len(tokens):
            key = _next_key(lease, tokens)
            if (page := self._page_of.get(key)) is None:
                break
            self._unused.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
            lease.pages.append(page)
            lease.keys.append(key)
        return len(lease.keys) * PAGE_TOKENS

    def grow(self, lease: PageLease, length: int) -> bool:
        """Make room for `length` tokens, or return False and change nothing."""
        needed = -(-length // PAGE_TOKENS) - len(lease.pages)
        if needed > self.free:
            return False
        for _ in range(needed):
            lease.pages.append(page := self._take())
            self._users[page] = 1
        return True

    def publish(self, lease: PageLease, tokens: list[int], computed: int) -> None:
        """Offer the pages that are now full."""
        while (len(lease.keys) + 1) * PAGE_TOKENS <= computed:
            page, key = lease.pages[len(lease.keys)], _next_key(lease, tokens)
            lease.keys.append(key)
            if self._page_of.setdefault(key, page) == page:
                self._key_of[page] = key

    def release(self, lease: PageLease) -> None:
        for page in reversed(lease.pages):  # so that a prefix is forgotten from its end
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key_of:
                    self._unused[page] = None
                else:
                    self._empty.append(page)
        lease.pages, lease.keys = [], []

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self.count and len(self._unused) <= self._idle:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._unused.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page


def _next_key(lease: PageLease, tokens: list[int]) -> bytes:
    start = len(lease.keys) * PAGE_TOKENS
    before = lease.keys[-1] if lease.keys else lease.salt
    return hashlib.sha256(before + array("i", tokens[start : start + PAGE_TOKENS]).tobytes()).digest()
