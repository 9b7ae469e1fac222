"""A device's byte budget."""

import threading
import time
from collections.abc import Callable

from gpud.errors import Unavailable
from gpud.sizes import format_size

ROOM_SECONDS = 600.0
"""How long to wait for what is moving out of the device."""


class Budget:
    def __init__(self, total: int, on_release: Callable[[], None]) -> None:
        self.total = total
        self.used = 0
        self._on_release = on_release
        self._lock = threading.RLock()  # a collection inside `claim` may finalise another claim

    @property
    def free(self) -> int:
        return self.total - self.used

    def claim(self, size: int) -> "Claim | None":
        """None if there is no room now."""
        with self._lock:
            if size > self.free:
                return None
            self.used += size
        return Claim(self, size)

    def await_claim(self, size: int, device: str, stopped: threading.Event, tell: Callable[[str], None]) -> "Claim":
        """If there is no room at once, `tell` hears what is waited for."""
        doing = f"waiting for {format_size(size)} of {device} to become free"
        deadline = time.monotonic() + ROOM_SECONDS
        while (claim := self.claim(size)) is None:
            tell(doing)
            if stopped.wait(0.02) or time.monotonic() > deadline:
                raise Unavailable(f"gave up {doing}")
        return claim

    def _release(self, size: int) -> None:
        with self._lock:
            self.used -= size
        self._on_release()


class Claim:
    """Lasts as long as its last reference. Kept beside the memory, it counts bytes until they are really free."""

    def __init__(self, budget: Budget, size: int) -> None:
        self._budget, self._size = budget, size

    def __del__(self) -> None:
        self._budget._release(self._size)
