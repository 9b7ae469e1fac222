"""The cache's memory on a GPU. A slot is allocated once, and holds one expert after another."""

import logging
import sys
from collections import deque

from gpud.device.interface import Gpu
from gpud.errors import describe
from gpud.experts.budget import Budget
from gpud.experts.store import Resident

log = logging.getLogger(__name__)


class _Loan:
    """A slot becomes idle again when the last view of the expert in it has gone."""

    def __init__(self, slot: Resident, idle: deque[Resident]) -> None:
        self._slot, self._idle = slot, idle

    def __del__(self) -> None:
        self._idle.append(self._slot)


class Slots:
    def __init__(self, gpu: Gpu, budget: Budget, size: int) -> None:
        """Each has `size` bytes."""
        self.size = size
        self.allowed = 0
        self.ceiling = sys.maxsize
        """Lower once the GPU has run out of memory within its budget, as when another program uses it."""
        self._gpu, self._budget = gpu, budget
        self._idle: deque[Resident] = deque()
        self._made = 0

    @property
    def surplus(self) -> int:
        return max(self._made - self.allowed, 0)

    @property
    def available(self) -> int:
        return len(self._idle) + self.allowed - self._made

    def take(self, count: int) -> list[Resident]:
        """Fewer if the others are still in use, or the budget has no room yet."""
        while len(self._idle) < count and self._made < self.allowed:
            claim = self._budget.claim(self.size)
            if claim is None:
                break
            try:
                self._idle.append(Resident(claim, self._gpu.reserve(self.size)))
            except Exception as error:
                self.allowed = self.ceiling = self._made * 3 // 4  # which leaves the steps some memory
                log.warning(
                    "the expert cache on %s keeps to %d experts: %s", self._gpu.name, self.ceiling, describe(error)
                )
                break
            self._made += 1
        slots = [self._idle.popleft() for _ in range(min(count, len(self._idle)))]
        return [Resident(_Loan(slot, self._idle), slot.array) for slot in slots]

    def close(self) -> None:
        """Those still in use are freed with the last of them."""
        self._idle, self._made, self.allowed = deque(), 0, 0

    def free_surplus(self) -> None:
        """A slot that a step still reads must wait for a later call."""
        while self._idle and self.surplus:
            self._idle.popleft()
            self._made -= 1
