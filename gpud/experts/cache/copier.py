"""Brings copies of the host's experts into a GPU's slots, and into the store."""

from collections.abc import Callable, Iterable

import numpy as np
from prometheus_client import Counter

from gpud.device.interface import Gpu
from gpud.experts.cache.slots import Slots
from gpud.experts.store import ExpertStore

COPIED_BYTES = Counter(
    "gpud_expert_cache_copied_bytes", "Bytes of the host's experts that were copied to a GPU", ["device", "purpose"]
)

Arrival = Callable[[], list[int]]
"""Waits for copies, puts them to use, and returns their numbers. It must be called, as the memory is in use."""


class Copier:
    """The two ways of using the slots, caching and streaming, share this."""

    def __init__(self, store: ExpertStore, gpu: Gpu, slots: Slots) -> None:
        self.slots, self._store, self._gpu = slots, store, gpu
        for purpose in ("cache", "prompt"):
            COPIED_BYTES.labels(gpu.name, purpose)

    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """By expert number: those that have a copy, and those that may have one."""
        store, count = self._store, self._store.spec.expert_count
        return store.copies(self._gpu.name).mask(count), store.on_host_alone().mask(count)

    def begin(self, numbers: Iterable[int], purpose: str) -> Arrival:
        """Of as many as there are idle slots for, the first ones first."""
        originals = self._store.originals(numbers)
        slots = self.slots.take(len(originals))
        copies = dict(zip(originals, slots, strict=False))
        if not copies:
            return list
        sources = [originals[number].array for number in copies]
        wait = self._gpu.copy_beside(sources, [slot.array for slot in slots])

        def arrive() -> list[int]:
            wait()
            self._store.add_copies(self._gpu, copies, originals)
            COPIED_BYTES.labels(self._gpu.name, purpose).inc(sum(source.nbytes for source in sources))
            return list(copies)

        return arrive

    def drop(self, numbers: Iterable[int]) -> None:
        self._store.drop_copies(self._gpu.name, numbers)
