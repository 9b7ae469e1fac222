"""The controller's parts, put together."""

import time

from gpud.config import Settings
from gpud.control.benchmarks.benchmarks import Benchmarks
from gpud.control.coordinators.coordinators import Coordinators
from gpud.control.directory import Directory
from gpud.control.fleet.fleet import Fleet
from gpud.control.gateway import Gateway
from gpud.control.models.catalog import Catalog
from gpud.control.models.checkpoints import Checkpoints
from gpud.control.models.downloads import Downloads
from gpud.control.rebalancer import Rebalancer
from gpud.control.scheduler import Scheduler
from gpud.control.state import State
from gpud.control.store.store import Store
from gpud.experts.channel.client import Channel
from gpud.loop import Loop
from gpud.tokens import ADMIN, INFER, JOIN, SCRAPE, WORKER, ensure_token, forwarding_token, token_hash


class Controller:
    def __init__(self, settings: Settings) -> None:
        roles = {token_hash(ensure_token(settings.folder / f"{role}.token")): role for role in (ADMIN, JOIN, SCRAPE)}
        self.state = state = State(Store(settings.folder / "gpud.db"), settings, roles, time.monotonic)
        channel = Channel(lambda: self.fleet.suspect(peer.id for peer in channel.lost))
        self.fleet: Fleet = Fleet(state, channel)
        self.catalog = Catalog(state)
        self.checkpoints = Checkpoints(state)
        self._downloads = Downloads(state)
        self.gateway = Gateway(state, self.checkpoints, channel, self.fleet.suspect)
        self.benchmarks = Benchmarks(state)
        self.directory = Directory(state)
        self.rebalancer = Rebalancer(state)
        self._scheduler = Scheduler(state)
        self.coordinators = Coordinators(state)
        self._reconciler = Loop("reconciler", self._reconcile, 0.5)
        self._cleaner = Loop("cleaner", self._clean, 0.5)
        state.on_change = self._on_change
        self.loops = [self._reconciler, self._cleaner, self.fleet.heartbeats, self.fleet.prober]
        self.loops += [self._downloads.loop, channel.loop, self.rebalancer.loop, *self.benchmarks.loops]

    def stop(self) -> None:
        for loop in self.loops:
            loop.stop()
        self.coordinators.stop()
        self.fleet.stop()

    def reload(self, settings: Settings) -> None:
        self.coordinators.follow(settings.all_coordinators)
        with self.state.lock:
            self.state.settings = self.state.liveness.settings = settings
            self.state.store.events.keep = settings.max_events
        self.fleet.pace()

    def role_of(self, token: str) -> str | None:
        digest = token_hash(token)
        if self.fleet.worker_of(token) or any(row.credential_hash == digest for row in self.state.store.dismissals):
            return WORKER
        if any(key.key_hash == digest for key in self.state.store.keys):
            return INFER
        settings = self.state.settings
        own = settings.worker and self.state.store.workers.by_name.get(settings.worker_name)
        return INFER if own and digest == token_hash(forwarding_token(own.secret)) else self.state.roles.get(digest)

    def _on_change(self) -> None:
        self._cleaner.wake()
        self._downloads.loop.wake()
        self._reconciler.wake()

    def _reconcile(self) -> float:
        began = time.thread_time()
        with self.state.lock:
            world, changed, failure = self._scheduler.reconcile()
            self.coordinators.observe(world)
        self.gateway.refresh()
        self.fleet.nudge(changed)
        if failure:
            raise failure
        # In a large fleet a pass is long and wake-ups never cease. The lock is not fair, so heartbeats need a pause.
        time.sleep(spent := min(time.thread_time() - began, 0.25))
        # With no router to acknowledge it, the next step of a move is due at once.
        return 0.05 if changed else max(self._reconciler.interval, 20 * spent)

    def _clean(self) -> None:
        self.checkpoints.forget_removed()
        if self._scheduler.clean():
            self._reconciler.wake()
