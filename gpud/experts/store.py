"""The experts of one model that are in this process's memory."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpud.checkpoint.spec import ModelSpec
from gpud.device.interface import Array, Device, ExpertTable
from gpud.formats.mlp import MlpLayout
from gpud.protocol.expert_set import NONE, ExpertSet


class Resident(NamedTuple):
    claim: object
    """Stands for the memory in a budget, for as long as it lasts."""
    array: Array  # last, because a tuple lets go of its items from the end


class ResidentLayer:
    """One device's experts of one layer, at one moment.

    Whoever has it keeps them in memory, so eviction never races a kernel. Nobody may keep it during a wait.
    A GPU frees memory in order with its kernels, so there it need be kept only until they are launched.
    """

    def __init__(
        self, device: Device, layout: MlpLayout, residents: Mapping[int, Resident], addresses: np.ndarray
    ) -> None:
        self.device, self._layout = device, layout
        self.residents = residents
        """By index in the layer."""
        self.addresses = addresses
        """int64 [E], with 0 for an expert that is not here."""
        self.held = addresses != 0
        self.whole = len(residents) == len(addresses)
        self.lacking = np.append(np.where(self.held, -1, np.arange(len(addresses))), -1).astype(np.int32)
        """Indexed by ids, it gives those that are not here, and -1 for the others."""

    @cached_property
    def table(self) -> ExpertTable:
        """For a single call. An instance has `AddressTables` instead."""
        return ExpertTable(self.device.upload(self.addresses), self._layout)

    def has_all(self, ids: np.ndarray) -> bool:
        """For the few ids of a decoding step, a set is several times faster than NumPy."""
        named = set(ids.ravel().tolist())
        named.discard(-1)
        return named <= self.residents.keys()


class ExpertStore:
    """Loaders add experts and evict them, while tokens read frozen views. A change outdates one layer's view only.

    A GPU may also have a cache's copies of the host's experts. They serve like the others, but do not count as loaded.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.changes = [0] * len(spec.moe_layers)
        """By MoE index. It rises with each expert that is loaded or evicted."""
        self._lock = threading.Lock()
        self._devices: dict[str, Device] = {}
        self._residents: dict[tuple[str, int], dict[int, Resident]] = {}
        """By device and MoE index, and then by index in the layer."""
        self._addresses: dict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(spec.experts, np.int64))
        self._views: dict[tuple[str, int], ResidentLayer] = {}
        self._loaded: dict[str, int] = {}
        self._copies: dict[str, int] = {}
        """Both have the bits of an `ExpertSet`, by device."""

    def add(self, device: Device, number: int, resident: Resident) -> None:
        with self._lock:
            self._put(device, number, resident)
            self._loaded[device.name] = self._loaded.get(device.name, 0) | 1 << number
            self._copies[device.name] = self._copies.get(device.name, 0) & ~(1 << number)
            self.changes[number // self.spec.experts] += 1

    def keep_only(self, wanted: Mapping[str, ExpertSet]) -> None:
        """A copy goes with its original, which may have been found wrong."""
        evicted = []  # freed after the lock, which a token may need
        with self._lock:
            for name, loaded in self.loaded().items():
                stale = loaded - wanted.get(name, NONE)
                self._loaded[name] = (loaded - stale).bits
                for number in stale:
                    evicted.append(self._remove(name, number))
                    self.changes[number // self.spec.experts] += 1
            for gpu in self._copies:
                self._remove_copies(gpu, self.copies(gpu) - self.loaded().get("cpu", NONE))

    def on_host_alone(self) -> ExpertSet:
        """The experts that are loaded in host memory, and on no GPU."""
        loaded = self.loaded()
        return loaded.pop("cpu", NONE) - ExpertSet.union(loaded.values())

    def originals(self, numbers: Iterable[int]) -> dict[int, Resident]:
        """Those of the experts that the host has, in the same order."""
        with self._lock:
            return {number: original for number in numbers if (original := self._original(number))}

    def copies(self, gpu: str) -> ExpertSet:
        return ExpertSet(self._copies.get(gpu, 0))

    def add_copies(self, gpu: Device, copies: Mapping[int, Resident], originals: Mapping[int, Resident]) -> None:
        """Leaves out those whose originals have gone since, and those that were loaded on that GPU meanwhile."""
        with self._lock:
            for number, copy in copies.items():
                if self._original(number) is originals[number] and not self._loaded.get(gpu.name, 0) >> number & 1:
                    self._put(gpu, number, copy)
                    self._copies[gpu.name] = self._copies.get(gpu.name, 0) | 1 << number

    def drop_copies(self, gpu: str, numbers: Iterable[int]) -> None:
        with self._lock:
            self._remove_copies(gpu, self.copies(gpu) & ExpertSet.of(numbers))

    def loaded(self) -> dict[str, ExpertSet]:
        return {name: ExpertSet(bits) for name, bits in self._loaded.copy().items() if bits}

    def layer(self, device: str, moe_index: int) -> ResidentLayer | None:
        """None if the device has none of the layer's experts."""
        if view := self._views.get((device, moe_index)):
            return view
        if not self._residents.get((device, moe_index)):
            return None
        with self._lock:
            return self._view(device, moe_index)

    def held(self, moe_index: int) -> np.ndarray:
        """bool [E]: a layer's experts that are on any device."""
        held = np.zeros(self.spec.experts, bool)
        for layer in self.layers(moe_index):
            held |= layer.held
        return held

    def compute(self, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> "LocalWork":
        """Take on those of ids [T,K] that are held here."""
        tasks: list[tuple[ResidentLayer, np.ndarray]] = []
        rest = ids
        for layer in self.layers(moe_index):
            if layer.whole or layer.has_all(rest):
                return LocalWork(x, weights, [*tasks, (layer, rest)], None)
            mine = (rest >= 0) & layer.held[rest]
            if mine.any():
                tasks.append((layer, np.where(mine, rest, -1)))
                rest = np.where(mine, -1, rest)
        return LocalWork(x, weights, tasks, rest if not tasks or rest.max() >= 0 else None)

    def digests(self, moe_index: int) -> dict[str, dict[int, str]]:
        """SHA-256 of each loaded expert of an MoE layer, by device and index."""
        first, loaded = moe_index * self.spec.experts, self.loaded()
        return {
            layer.device.name: {
                index: hashlib.sha256(layer.device.download(resident.array).data).hexdigest()
                for index, resident in sorted(layer.residents.items())
                if first + index in loaded.get(layer.device.name, NONE)
            }
            for layer in self.layers(moe_index)
        }

    def warm_up(self, device: Device) -> None:
        """Compile every kernel that a call of any size will need."""
        spec = self.spec
        for layout in set(spec.expert_layouts):
            absent = device.upload(np.zeros(spec.experts, np.int64))
            for tokens in {1, 2, 32 * spec.experts // spec.top_k, 64 * spec.experts // spec.top_k}:
                ids = np.full((tokens, spec.top_k), -1, np.int32)
                inputs = (np.zeros((tokens, spec.hidden), np.float32), ids, np.zeros(ids.shape, np.float32))
                x, ids, weights = map(device.upload, inputs)
                device.download(device.experts(x, ids, weights, ExpertTable(absent, layout)))

    def layers(self, moe_index: int) -> list[ResidentLayer]:
        """Of each device that has any of the layer's experts, GPUs first."""
        views = [self.layer(name, moe_index) for name in self._devices]
        return [view for view in views if view]

    def _original(self, number: int) -> Resident | None:
        moe_index, index = divmod(number, self.spec.experts)
        return self._residents.get(("cpu", moe_index), {}).get(index)

    def _put(self, device: Device, number: int, resident: Resident) -> None:
        moe_index, index = divmod(number, self.spec.experts)
        if device.name not in self._devices:  # GPUs first
            self._devices = {device.name: device} | self._devices if device.is_gpu else self._devices | {"cpu": device}
        self._residents.setdefault((device.name, moe_index), {})[index] = resident
        self._addresses[device.name, moe_index][index] = device.address(resident.array)
        self._views.pop((device.name, moe_index), None)

    def _remove(self, device: str, number: int) -> Resident:
        moe_index, index = divmod(number, self.spec.experts)
        self._addresses[device, moe_index][index] = 0
        self._views.pop((device, moe_index), None)
        return self._residents[device, moe_index].pop(index)

    def _remove_copies(self, gpu: str, numbers: ExpertSet) -> None:
        self._copies[gpu] = (self.copies(gpu) - numbers).bits
        for number in numbers:
            self._remove(gpu, number)

    def _view(self, name: str, moe_index: int) -> ResidentLayer:
        if (name, moe_index) not in self._views:
            residents, addresses = dict(self._residents[name, moe_index]), self._addresses[name, moe_index].copy()
            layout = self.spec.expert_layouts[moe_index]
            self._views[name, moe_index] = ResidentLayer(self._devices[name], layout, residents, addresses)
        return self._views[name, moe_index]


class LocalWork(NamedTuple):
    """The part of a call that this process will compute."""

    x: np.ndarray
    weights: np.ndarray
    tasks: list[tuple[ResidentLayer, np.ndarray]]
    rest: np.ndarray | None
    """The ids that are not held, with -1 in place of the others; or None if all are."""

    def add_to(self, total: np.ndarray) -> None:
        """The GPUs are started first, so that they work while the CPU does."""
        started = []
        for layer, ids in self.tasks:
            x, weights = self.x, self.weights
            if layer.device.is_gpu:
                x, ids, weights = map(layer.device.upload, (x, ids, weights))
            started.append((layer.device, layer.device.experts(x, ids, weights, layer.table)))
        for device, result in started:
            total += device.download(result)
