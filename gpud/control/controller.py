"""The controller's parts, put together."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace
from sqlite_utils import Database

from gpud.checkpoint.extent import Extent
from gpud.config import Settings
from gpud.control.benchmarks.benchmarks import Benchmarks
from gpud.control.clusters import Clusters
from gpud.control.coordinators.coordinators import Coordinators
from gpud.control.decide.world import World
from gpud.control.directory import directory_of, newest_worker
from gpud.control.fleet.authority import PoolAuthority
from gpud.control.fleet.fleet import Fleet
from gpud.control.fleet.maintenance import Maintenance
from gpud.control.fleet.sources import WeightSources
from gpud.control.fleet.targets import Targets
from gpud.control.gateway import Gateway
from gpud.control.keys import Keys
from gpud.control.metrics import FleetMetrics
from gpud.control.models.catalog import Catalog
from gpud.control.models.checkpoints import Checkpoints
from gpud.control.models.downloads import Downloads
from gpud.control.models.hashes import Hashes
from gpud.control.reader import RecordReader
from gpud.control.rebalancer import Rebalancer
from gpud.control.scheduler import Scheduler
from gpud.control.state import ClusterState
from gpud.control.store.backup import archive
from gpud.control.store.store import DATABASE, Replication, Store
from gpud.control.traffic import ExpertTraffic
from gpud.control.usage import PoolUsage
from gpud.dialer import Dialer
from gpud.errors import BadCheckpoint, Unavailable
from gpud.experts.channel.client import Channel
from gpud.loop import Loop
from gpud.protocol.directory import Directory
from gpud.protocol.leadership import Leadership
from gpud.protocol.wire import Credentials, Reply, Report
from gpud.tokens import ADMIN, lookup_hash

_IN_THE_DIRECTORY = {"model", "instance", "worker", "key", "dismissal"}
_DECIDED_ON = _IN_THE_DIRECTORY | {"cluster", "share"}


class Controller:
    """Builds the parts that decide, and runs the scheduler. The API calls those parts, or reads `directory`."""

    def __init__(
        self, settings: Settings, copy: Database | None = None, replication: Replication | None = None
    ) -> None:
        """With several controllers, the leader has `replication`. One that has yet to lead has a `copy` of its file."""
        store = Store(copy or settings.folder / DATABASE, on_commit=self._on_commit, replication=replication)
        self.is_deciding = copy is None
        self.borrow: Callable[[int, Extent], Iterator[bytes] | None] = lambda model, extent: None
        self.leadership: Callable[[], Leadership | None] = lambda: None
        self._state = state = ClusterState(store, settings, time.monotonic, self._wake)
        targets, traffic = Targets(secrets.token_hex(4)), ExpertTraffic()
        channel = Channel(lambda: self.fleet.suspect(peer.id for peer in channel.lost))
        self._channel = channel
        self.authority = PoolAuthority(settings, store.authority)
        self.dialer = Dialer(self.authority.for_calls)
        self.keys = Keys(state)
        self.usage = PoolUsage(state)
        self.clusters = Clusters(store)
        self.fleet: Fleet = Fleet(state, targets, traffic, channel)
        self.maintenance = Maintenance(state)
        self.catalog = Catalog(state)
        self.checkpoints = Checkpoints(state)
        self.hashes = Hashes(store, self.checkpoints)
        self.weight_sources = WeightSources(state, targets)
        self._downloads = Downloads(state)
        self.gateway = Gateway(
            state, targets, traffic, self.checkpoints, self.hashes, channel, self.fleet.suspect, self.keys.files[ADMIN]
        )
        self.rebalancer = Rebalancer(state, traffic)
        self._scheduler = Scheduler(state, targets)
        self.coordinators = Coordinators(state)
        self.reader = RecordReader(state, traffic, self.usage, self._publish)
        self.metrics = FleetMetrics(state)
        self._reconciler = Loop("reconciler", self._reconcile, 0.5)
        self._cleaner = Loop("cleaner", self._clean, 0.5)
        self.benchmarks = Benchmarks(state)
        self.loops = [self._reconciler, self._cleaner, self.fleet.heartbeats, self.fleet.prober]
        self.loops += [self._downloads.loop, channel.loop, self.rebalancer.loop, *self.benchmarks.loops]
        self.loops += [self.hashes.loop, self.usage.loop, self.authority.loop, self.metrics.loop]
        self.directory, self.credentials = Directory(), Credentials()
        """Both are replaced, never changed."""
        self._publish(state.world())

    @property
    def settings(self) -> Settings:
        return self._state.settings

    def all_loops(self) -> list[Loop]:
        return self.loops + self.coordinators.loops()

    def start(self) -> None:
        self.coordinators.follow(self.settings.all_coordinators)
        for loop in self.loops:
            loop.start()

    def retire(self) -> None:
        """Another controller leads. This one changes nothing any more."""
        self.is_deciding = False
        self._state.store.retire()
        self.stop(0)
        self._channel.set_peers(())

    def refresh_directory(self) -> None:
        """Its own is always the newest. A standby's is not."""

    def stop(self, patience: float = 2.0) -> None:
        for loop in self.loops:
            loop.stop(patience)
        self.coordinators.stop()
        self.fleet.stop()

    def reload(self, settings: Settings) -> None:
        self.coordinators.follow(settings.all_coordinators)
        with self._state.lock:
            self._state.settings = self._state.liveness.settings = settings
            self._state.store.events.keep = settings.max_events
        self.fleet.pace()

    def close(self) -> None:
        """After `stop`, once no request is left."""
        with contextlib.suppress(Unavailable):  # the daemons keep what is not stored, and report it again
            self.usage.store()
        self._state.store.close()

    def role_of(self, token: str) -> str | None:
        return self.credentials.roles.get(lookup_hash(token))

    def exchange(self, credential: str, report: Report) -> Reply:
        """The fleet's, with the certificate that the worker asks for. Signing that takes no lock."""
        reply, worker = self.fleet.exchange(credential, report), self.fleet.worker_of(credential)
        if leadership := self.leadership():
            reply = replace(reply, leadership=leadership)
        if worker and report.certificate_request and not reply.resend:
            return replace(reply, certificate=self.authority.certify(worker.id, report.certificate_request))
        return reply

    def weight(self, model: int, name: str) -> tuple[Iterator[bytes], int, str]:
        """Its bytes, their number, and the hash that they must have. They may come from another controller's disk."""
        try:
            extent, digest = self.hashes.weight(model, name)
            return extent.chunks(), extent.size, digest
        except BadCheckpoint:
            extent = self.checkpoints.extent(self.checkpoints.model(model), name)
            chunks = self.borrow(model, extent) if self.hashes.is_recorded(model, name) else None
            if chunks is None:
                raise
            return chunks, extent.size, self.hashes.digest(model, name)

    def backup(self, with_tokens: bool) -> bytes:
        return archive(self.settings.folder, with_tokens)

    def _on_commit(self, changed: set[str]) -> None:
        """Before the caller has its answer, so that a revoked key or a removed model is refused from then on."""
        if changed & _IN_THE_DIRECTORY:
            self._publish(self._state.world())
        if changed & _DECIDED_ON:
            self._wake()

    def _publish(self, world: World) -> None:
        if self._state.store.is_retired:  # the directory is now a copy of the leader's
            return
        self.directory = directory_of(self._state, world)
        self.credentials = self.keys.at_controller(self.coordinators.trusted)
        self.fleet.directories.publish(self.directory, world, newest_worker(self._state))

    def _wake(self) -> None:
        self._cleaner.wake()
        self._downloads.loop.wake()
        self._reconciler.wake()

    def _reconcile(self) -> float:
        began = time.thread_time()
        with self._state.lock:
            credentials = self.keys.credentials(self.coordinators.trusted, self.coordinators.models)
            world, changed, failure = self._scheduler.reconcile(credentials, self.benchmarks.queues)
            self.coordinators.observe(world)
            self._publish(world)
        self.gateway.refresh()
        self.fleet.nudge(changed)
        if failure:
            raise failure
        # In a large fleet a pass is long and wake-ups never cease. The lock is not fair, so heartbeats need a pause.
        time.sleep(spent := min(time.thread_time() - began, 0.25))
        # With no router to acknowledge it, the next step of a move is due at once.
        return 0.05 if changed else max(self._reconciler.interval, 20 * spent)

    def _clean(self) -> None:
        if self._scheduler.clean():
            self._reconciler.wake()
