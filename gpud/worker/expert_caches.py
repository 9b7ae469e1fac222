"""Gives the GPU memory that the target leaves spare to expert caches, and takes it back when the target needs it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from gpud.device.interface import Device, Gpu
from gpud.experts.budget import Budget
from gpud.experts.cache.cache import ExpertCache
from gpud.experts.router import Router
from gpud.protocol.expert_set import NONE
from gpud.protocol.wire import ModelTarget


class ExpertCaches:
    """A model gets one on each GPU where an instance of it runs, while the host has some of its experts."""

    def __init__(self, budgets: Mapping[str, Budget], open_device: Callable[[str], Device]) -> None:
        self._budgets, self._open_device = budgets, open_device
        self._caches: dict[tuple[Router, str], ExpertCache] = {}

    def follow(self, models: Sequence[ModelTarget], routers: Mapping[int, Router], running: set[int]) -> None:
        """`routers` are by model, and `running` has the ids of instances."""
        users = {
            (routers[model.id], instance.device): model
            for model in models
            for instance in model.instances
            if instance.id in running and instance.device != "cpu" and model.experts.get("cpu") and model.id in routers
        }
        if not users:
            self.stop()
            return
        assigned, sharers = _assigned_bytes(models, routers), Counter(gpu for _, gpu in users)
        rooms = {(router, gpu): (self._budgets[gpu].total - assigned[gpu]) // sharers[gpu] for router, gpu in users}
        # With less than a layer, it would not be worth pinning the host's memory.
        rooms = {key: room for key, room in rooms.items() if room >= _layer_bytes(key[0])}
        self._close(self._caches.keys() - rooms.keys())
        for (router, gpu), room in rooms.items():
            model = users[router, gpu]
            is_loading = model.experts["cpu"] - router.store.loaded().get("cpu", NONE)  # which would spoil its timing
            if (router, gpu) not in self._caches and not is_loading:
                self._open(model.name, router, gpu)
            if cache := self._caches.get((router, gpu)):
                cache.resize(room)

    def stop(self) -> None:
        self._close(list(self._caches))

    def _open(self, model: str, router: Router, gpu: str) -> None:
        device = cast(Gpu, self._open_device(gpu))
        cache = ExpertCache(f"{model} on {gpu}", router.store, device, self._budgets[gpu])
        self._caches[router, gpu] = router.caches[gpu] = cache
        cache.loop.start()

    def _close(self, keys: Iterable[tuple[Router, str]]) -> None:
        for router, gpu in keys:
            del router.caches[gpu]
            self._caches.pop((router, gpu)).close()


def _assigned_bytes(models: Sequence[ModelTarget], routers: Mapping[int, Router]) -> Counter[str]:
    """By GPU. A model's experts count once its checkpoint has been read, which is before they can load."""
    assigned: Counter[str] = Counter()
    for model in models:
        for instance in model.instances:
            assigned.update(dict.fromkeys((instance.device, *instance.others), instance.claim_bytes))
        for device, experts in model.experts.items():
            if device != "cpu" and model.id in routers:
                assigned[device] += sum(map(routers[model.id].store.spec.expert_bytes, experts))
    return assigned


def _layer_bytes(router: Router) -> int:
    spec = router.store.spec
    return spec.experts * spec.largest_expert
