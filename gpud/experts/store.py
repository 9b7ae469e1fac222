"""The experts of one model that are in this process's memory."""

import hashlib
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpud.checkpoint.spec import ModelSpec
from gpud.device.interface import Array, Device, ExpertTable
from gpud.experts.budget import Claim
from gpud.protocol.expert_set import ExpertSet

_I64 = np.dtype(np.int64)


class Resident(NamedTuple):
    claim: Claim | None
    array: Array  # last, because a tuple lets go of its items from the end


class ResidentExperts(NamedTuple):
    """One device's experts at one moment. Whoever has it keeps them in memory, so eviction never races a kernel."""

    device: Device
    version: int
    banks: list[ExpertTable]
    """One for each MoE layer."""
    held: np.ndarray
    """bool [MoE layers, E]"""
    whole: list[bool]
    """Whether each MoE layer has all of its experts here."""
    residents: Mapping[int, Resident]


class ExpertStore:
    def __init__(self, spec: ModelSpec, dtype: str) -> None:
        self.spec = spec
        self.block = replace(spec.expert, dtype=dtype)
        self.expert_bytes = self.block.size
        self._lock = threading.Lock()
        self._version = 0
        self._devices: dict[str, Device] = {}
        self._residents: dict[str, dict[int, Resident]] = {}
        self._loaded: dict[str, int] = {}
        self._shelves: dict[str, ResidentExperts] | None = None

    def add(self, device: Device, number: int, resident: Resident) -> None:
        with self._lock:
            self._devices[device.name] = device
            self._residents.setdefault(device.name, {})[number] = resident
            self._loaded[device.name] = self._loaded.get(device.name, 0) | 1 << number
            self._shelves = None

    def keep_only(self, wanted: Mapping[str, ExpertSet]) -> None:
        evicted = []  # freed after the lock, which every token needs
        with self._lock:
            for name, loaded in self.loaded().items():
                if stale := loaded - wanted.get(name, ExpertSet()):
                    evicted += [self._shelves, *(self._residents[name].pop(number) for number in stale)]
                    self._loaded[name] = (loaded - stale).bits
                    self._shelves = None

    def loaded(self) -> dict[str, ExpertSet]:
        return {name: ExpertSet(bits) for name, bits in self._loaded.copy().items() if bits}

    def shelves(self) -> Mapping[str, ResidentExperts]:
        """By device, GPUs first."""
        if (shelves := self._shelves) is not None:
            return shelves
        with self._lock:
            if self._shelves is None:
                self._version += 1
                self._shelves = {name: self._shelf(name) for name in sorted(self.loaded(), key=lambda n: n == "cpu")}
            return self._shelves

    def compute(self, row: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> "LocalWork":
        """Take on those of ids [T,K] in the `row`-th MoE layer that are held here."""
        tasks: list[tuple[ResidentExperts, np.ndarray]] = []
        rest = ids
        for shelf in self.shelves().values():
            if shelf.whole[row]:
                return LocalWork(row, x, weights, [*tasks, (shelf, rest)], None)
            mine = (rest >= 0) & shelf.held[row][rest]
            if mine.any():
                tasks.append((shelf, np.where(mine, rest, -1)))
                rest = np.where(mine, -1, rest)
        return LocalWork(row, x, weights, tasks, rest if not tasks or rest.max() >= 0 else None)

    def digests(self, row: int) -> dict[str, dict[int, str]]:
        """SHA-256 of each resident expert of an MoE layer, by device and index."""
        return {
            name: {
                index: hashlib.sha256(_bytes(shelf, row * self.spec.experts + index)).hexdigest()
                for index in np.flatnonzero(shelf.held[row]).tolist()
            }
            for name, shelf in self.shelves().items()
        }

    def warm_up(self, device: Device) -> None:
        """Compile every kernel that a call of any size will need."""
        spec = self.spec
        bank = ExpertTable(device.upload(np.zeros(spec.experts, np.int64)), self.block)
        for tokens in {1, 2, 32 * spec.experts // spec.top_k, 64 * spec.experts // spec.top_k}:
            ids = np.full((tokens, spec.top_k), -1, np.int32)
            inputs = (np.zeros((tokens, spec.hidden), np.float32), ids, np.zeros(ids.shape, np.float32))
            x, ids, weights = map(device.upload, inputs)
            device.download(device.experts(x, ids, weights, bank))

    def _shelf(self, name: str) -> ResidentExperts:
        device, residents, spec = self._devices[name], dict(self._residents[name]), self.spec
        addresses = np.zeros(spec.expert_count, np.int64)
        addresses[list(residents)] = [device.address(resident.array) for resident in residents.values()]
        tables = device.split(device.upload(addresses), [((spec.experts,), _I64)] * len(spec.moe_layers))
        held = addresses.reshape(-1, spec.experts) != 0
        banks = [ExpertTable(table, self.block) for table in tables]
        return ResidentExperts(device, self._version, banks, held, held.all(1).tolist(), residents)


class LocalWork(NamedTuple):
    """The part of a call that this process will compute."""

    row: int
    x: np.ndarray
    weights: np.ndarray
    tasks: list[tuple[ResidentExperts, np.ndarray]]
    rest: np.ndarray | None
    """The ids that are not held, with -1 in place of the others; or None if all are."""

    def add_to(self, total: np.ndarray) -> None:
        """The GPUs are started first, so that they work while the CPU does."""
        started = []
        for shelf, ids in self.tasks:
            x, ids, weights = map(shelf.device.upload, (self.x, ids, self.weights))
            started.append((shelf.device, shelf.device.experts(x, ids, weights, shelf.banks[self.row])))
        for device, result in started:
            total += device.download(result)


def _bytes(shelf: ResidentExperts, number: int) -> memoryview:
    return shelf.device.download(shelf.residents[number].array).view(np.uint8).data
