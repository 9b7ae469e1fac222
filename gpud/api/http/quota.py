"""Shares something scarce between callers: places for open requests, or bytes of memory."""

import threading
from collections import Counter
from collections.abc import Callable


class Quota:
    """A caller may hold `most`, and never more than is still free out of twice that.

    So one that is alone gets `most`, greedy ones end up with equal parts, and a newcomer finds room without anything
    being taken away. Network switches share their buffers by this rule (Choudhury and Hahne's dynamic threshold).
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self._free = 2 * most
        self._held: Counter[str] = Counter()
        self._changed = threading.Condition()

    def take(self, caller: str, amount: int) -> bool:
        with self._changed:
            if self._held[caller] + amount > min(self.most, self._free):
                return False
            self._held[caller] += amount
            self._free -= amount
            return True

    def give_back(self, caller: str, amount: int) -> None:
        with self._changed:
            self._free += amount
            self._held[caller] -= amount
            if not self._held[caller]:
                del self._held[caller]
            self._changed.notify_all()

    def wait_and_take(self, caller: str, amount: int, check: Callable[[], None]) -> None:
        """`check` raises when the wait has become pointless."""
        with self._changed:
            while True:
                check()
                if self.take(caller, amount):
                    return
                self._changed.wait(0.5)


class Holding:
    """What one request holds of a quota, as it grows."""

    def __init__(self, quota: Quota, caller: str) -> None:
        self.quota, self._caller = quota, caller
        self._amount = 0

    def grow_to(self, amount: int) -> bool:
        if amount <= self._amount:
            return True
        granted = self.quota.take(self._caller, amount - self._amount)
        if granted:
            self._amount = amount
        return granted

    def close(self) -> None:
        amount, self._amount = self._amount, 0
        if amount:
            self.quota.give_back(self._caller, amount)
