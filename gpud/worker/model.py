"""One model on one worker: its experts, its instances, and the router between them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gpud.checkpoint.manifest import Manifest
from gpud.config import Settings
from gpud.device import open_device
from gpud.device.interface import Array, CpuOptions, Device
from gpud.errors import GpudError, Unavailable, describe
from gpud.experts.budget import Budget
from gpud.experts.channel.client import Channel
from gpud.experts.loader import FIRST_RETRY, LONGEST_RETRY, ExpertLoad, Loader
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore
from gpud.formats.weight import Weight
from gpud.loop import backoff
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.wire import ExpertStatus, InstanceReport, ModelTarget, Peer
from gpud.worker.instance import BuiltinInstance
from gpud.worker.link import Link
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.checkpoint import Checkpoint
from gpud.worker.weights.fetcher import Fetcher
from gpud.worker.weights.read_watch import HANG_SECONDS, ReadWatch
from gpud.worker.weights.saved import SavedCheckpoint

log = logging.getLogger(__name__)

_HANG = f"a read of weights has stood still for {HANG_SECONDS:g} s; check the worker's disks, mounts and network"


@dataclass(frozen=True)
class WorkerContext:
    """What all models on a worker share."""

    settings: Settings
    cpu: CpuOptions
    link: Link
    fetcher: Fetcher
    cache: WeightCache
    budgets: Mapping[str, Budget]
    loader: Loader
    reads: ReadWatch
    channel: Channel
    on_change: Callable[[], None]


class HeldModel:
    def __init__(self, target: ModelTarget, context: WorkerContext, saved: SavedCheckpoint | None) -> None:
        self.target = target
        self.router: Router | None = None
        self.instances: dict[int, BuiltinInstance] = {}
        """Replaced, never changed."""
        self._context, self._saved = context, saved
        self._checkpoint: Checkpoint | None = None
        self._failure = ""
        self._wrong_experts = NONE
        """Found wrong as they were loaded, and not yet evicted."""
        self._wrong_copies = 0
        self._closed = threading.Event()
        self._warm: set[str] = set()
        self._warming = {name: threading.Lock() for name in context.budgets}
        threading.Thread(target=self._open, name=f"open-{target.name}", daemon=True).start()

    @property
    def manifest(self) -> Manifest | None:
        """None until the checkpoint has been read."""
        return self._checkpoint.manifest if self._checkpoint else None

    @property
    def files(self) -> Checkpoint | None:
        return self._checkpoint

    def follow(self, target: ModelTarget, peers: Mapping[int, Peer], lost: Collection[int]) -> None:
        """Compare the target with what is held: load and start what is new, evict and stop what is stale."""
        before, self.target = self.target, target
        if self._checkpoint is None:
            return
        context, manifest = self._context, self._checkpoint.manifest
        first = self.router is None
        if self.router is None:
            store = ExpertStore(manifest.spec)
            self.router = Router(target.id, target.fingerprint, store, context.channel, context.settings.heal_seconds)
        routes = {peers[worker]: experts for worker, experts in target.routes.items()}
        self.router.set_routes(routes, lost, target.pace)
        self._drop_wrong_copies(self._checkpoint, self.router.store)
        if target.wrong_copies != before.wrong_copies:
            for instance in self.instances.values():
                instance.forget_prefixes()
        self._follow_instances(self._checkpoint, self.router)
        if first or target.experts != before.experts:
            self._want(self._checkpoint, self.router.store, target.experts)

    def close(self, reason: str) -> None:
        self._closed.set()
        for instance in self.instances.values():
            instance.stop(reason)
        if self.router and self._checkpoint:
            self.router.close()
            self._checkpoint.close()
            self._want(self._checkpoint, self.router.store, {})

    def holdings(self) -> list[ExpertStatus]:
        model = self.target.id
        if self.router:
            counts = self._context.loader.counts(self.router.store)
            found = [
                ExpertStatus(model=model, device=device, wrong_copies=self._wrong_copies, **count._asdict())
                for device, count in counts.items()
            ]
            largest = self.router.store.spec.largest_expert
            return [self._with_hang(holding, largest) for holding in found]
        if self._failure:
            return [
                ExpertStatus(model=model, device=d, failed=e, failure=self._failure)
                for d, e in self.target.experts.items()
            ]
        return [
            ExpertStatus(model=model, device=device, loading=len(experts))
            for device, experts in self.target.experts.items()
        ]

    def instance_reports(self) -> list[InstanceReport]:
        if self.router is None:
            message = self._failure or "reading the checkpoint"
            return [
                InstanceReport(id=i.id, attempt=i.attempt, state="starting", message=message)
                for i in self.target.instances
            ]
        reports = [(instance.report(), self._hangs(instance.target.device)) for instance in self.instances.values()]
        return [
            replace(r, state="error", message=_HANG) if hangs and r.state == "starting" else r for r, hangs in reports
        ]

    def _with_hang(self, holding: ExpertStatus, expert_bytes: int) -> ExpertStatus:
        """A read cannot be called off. It keeps its thread and its memory, for which other loads may be waiting."""
        context, device = self._context, holding.device
        no_thread = context.reads.hung_loads >= context.settings.max_loads
        no_room = context.budgets[device].free < expert_bytes and any(name == device for _, name in context.reads.hung)
        if not (holding.loading and (self._hangs(device) or no_thread or no_room)):
            return holding
        return replace(holding, loading=0, failed=self.target.experts.get(device, NONE) - holding.loaded, failure=_HANG)

    def _hangs(self, device: str) -> bool:
        return (self.target.id, device) in self._context.reads.hung

    def _want(self, checkpoint: Checkpoint, store: ExpertStore, experts: Mapping[str, ExpertSet]) -> None:
        wanted = {device: numbers for device, numbers in experts.items() if device in self._context.budgets}
        self._context.loader.want(store, wanted, partial(self._job, checkpoint, store))

    def _drop_wrong_copies(self, checkpoint: Checkpoint, store: ExpertStore) -> None:
        """They are loaded again, from sound bytes if those can be had. If not, that load fails with the reason."""
        names = checkpoint.take_wrong()
        experts = {name for name in names if name.startswith("expert.")}
        if dense := names - experts:
            for instance in self.instances.values():
                instance.stop(f"instance {instance.target.name} had loaded a damaged copy of the weight {min(dense)}")
            self.instances = {}
        # One may be found wrong a moment before its load ends, so it is remembered until it is there to evict.
        self._wrong_experts |= ExpertSet.of(int(name.removeprefix("expert.")) for name in experts)
        if resident := self._wrong_experts & ExpertSet.union(store.loaded().values()):
            self._wrong_experts -= resident
            self._want(checkpoint, store, {device: held - resident for device, held in self.target.experts.items()})
            self._want(checkpoint, store, self.target.experts)
            self._wrong_copies += len(resident)

    def _follow_instances(self, checkpoint: Checkpoint, router: Router) -> None:
        context, kept = self._context, {}
        wanted = {target.id: target for target in self.target.instances if target.device in context.budgets}
        for number, instance in self.instances.items():
            if (target := wanted.get(number)) and replace(instance.target, retiring=target.retiring) == target:
                instance.target, kept[number] = target, instance
            else:
                instance.stop(f"instance {instance.target.name} was stopped")
        for target in (target for number, target in wanted.items() if number not in kept):
            instance = BuiltinInstance(target, context.settings.max_batch, context.on_change, self.target.chat_template)
            kept[target.id] = instance
            locate, opener = (
                partial(self._locate, checkpoint, target.device),
                partial(self._device, router.store, target.device),
            )
            instance.start(checkpoint.manifest, locate, router, context.budgets[target.device], opener)
        for instance in kept.values():
            instance.drafts = self.target.drafts
        self.instances = kept

    def _job(self, checkpoint: Checkpoint, store: ExpertStore, device: str) -> ExpertLoad:
        title = f"{self.target.name} on {device}"
        return ExpertLoad(
            title, store, device, partial(self._device, store, device), partial(self._load_experts, checkpoint)
        )

    def _load_experts(self, checkpoint: Checkpoint, device: Device, numbers: list[int]) -> list[Array]:
        with self._reading(device.name, in_loader=True):
            return checkpoint.load_experts(device, numbers)

    @contextlib.contextmanager
    def _locate(self, checkpoint: Checkpoint, device: str, name: str) -> Iterator[Weight]:
        with self._reading(device, in_loader=False), checkpoint.locate(name) as (weight,):
            yield weight

    def _reading(self, device: str, in_loader: bool) -> contextlib.AbstractContextManager[None]:
        if self._hangs(device):  # each try would lose more threads and memory
            raise Unavailable(_HANG)
        return self._context.reads.reading(self.target.id, device, in_loader)

    def _device(self, store: ExpertStore, name: str) -> Device:
        """With its kernels compiled, so that no call on a loaded expert waits for a compiler."""
        device = open_device(name, self._context.cpu)
        with self._warming[name]:
            if name not in self._warm:
                store.warm_up(device)
                self._warm.add(name)
        return device

    def _open(self) -> None:
        context, failures = self._context, 0
        while not self._closed.is_set():
            try:
                local = context.settings.local_weights
                self._checkpoint = Checkpoint(
                    self.target, context.link, context.fetcher, context.cache, self._saved, local
                )
                self._failure = ""
                return
            except Exception as error:
                if describe(error) != self._failure and not self._closed.is_set():  # its folder goes once it is closed
                    log.error("%s: %s", self.target.name, describe(error), exc_info=not isinstance(error, GpudError))
                self._failure, failures = describe(error), failures + 1
            finally:
                context.on_change()
            self._closed.wait(backoff(failures, FIRST_RETRY, LONGEST_RETRY))
