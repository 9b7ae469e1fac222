"""How long things have been as they are, which the world of one moment does not show."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from gpud.control.decide.world import World
from gpud.control.placement.allocation import DeviceRef

K = TypeVar("K")
FORGIVE_SECONDS = 300.0


class Stopwatches(Generic[K]):
    def __init__(self) -> None:
        self._started: dict[tuple[K, Hashable], float] = {}

    def read(self, values: Mapping[K, Hashable], now: float, earliest: float) -> dict[K, float]:
        """For each key, how long its value has stayed the same."""
        self._started = {item: max(self._started.get(item, now), earliest) for item in values.items()}
        return {key: now - started for (key, _), started in self._started.items()}


class FailingDevices:
    """Those on which a model's loads or instances keep failing. Remembered for a while, or it would go back."""

    def __init__(self) -> None:
        self._stalls = Stopwatches[tuple[int, DeviceRef, str]]()
        self._seen_at: dict[tuple[int, DeviceRef, str], float] = {}
        """By model, device and the worker's boot: a restart may be the cure."""

    def watch(self, world: World, now: float, earliest: float, patience: float) -> bool:
        """Returns whether a device was added or forgiven."""
        progress = {
            (model, device, world.workers[device.worker].boot): expert_status.loaded
            for model in world.models
            for device, expert_status in world.expert_statuses[model].items()
            if expert_status.failed and world.alive(device.worker)
        }
        stalls, before = self._stalls.read(progress, now, earliest), self._seen_at
        self._seen_at = {
            (model, device, boot): seen_at
            for (model, device, boot), seen_at in self._seen_at.items()
            if now - seen_at < FORGIVE_SECONDS and (worker := world.workers.get(device.worker)) and worker.boot == boot
        } | {key: now for key, stall in stalls.items() if stall >= patience}
        return self._seen_at.keys() != before.keys()

    def add(self, model: int, devices: Iterable[DeviceRef], boot: str, now: float) -> None:
        """The model's others are remembered afresh, so that every device has its turn before any has a second."""
        known = [key for key in self._seen_at if key[0] == model]
        self._seen_at |= dict.fromkeys([*known, *((model, device, boot) for device in devices)], now)

    def __iter__(self) -> Iterator[tuple[int, DeviceRef]]:
        return ((model, device) for model, device, _ in self._seen_at)
