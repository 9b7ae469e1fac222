"""The controller's parts, put together."""

import logging
import time

from gpud.config import Settings
from gpud.control import views
from gpud.control.benchmarks import Benchmarks
from gpud.control.catalog import Catalog
from gpud.control.directory import Directory
from gpud.control.fleet import Fleet
from gpud.control.gateway import Gateway
from gpud.control.scheduler import Scheduler
from gpud.control.state import State
from gpud.control.store import Store
from gpud.experts.channel import Channel
from gpud.loop import Loop
from gpud.tokens import ADMIN, INFER, JOIN, SCRAPE, WORKER, ensure_token, token_hash

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, settings: Settings) -> None:
        roles = {token_hash(ensure_token(settings.folder / f"{role}.token")): role for role in (ADMIN, JOIN, SCRAPE)}
        self.state = state = State(Store(settings.folder / "gpud.db"), settings, roles, time.monotonic)
        channel = Channel(lambda: self.fleet.suspect(peer.id for peer in channel.lost))
        self.fleet: Fleet = Fleet(state, channel)
        self.catalog = Catalog(state)
        self.gateway = Gateway(state, self.catalog, channel)
        self.benchmarks = Benchmarks(state)
        self.directory = Directory(state)
        self._scheduler = Scheduler(state)
        self._states: dict[int, str] = {}
        self._reconciler = Loop("reconciler", self._reconcile, 0.5)
        self._cleaner = Loop("cleaner", self._clean, min(settings.heartbeat_seconds, 0.5))
        state.on_change = self._on_change
        self.loops = [self._reconciler, self._cleaner, self.fleet.heartbeats, self.fleet.prober]
        self.loops += [self.catalog.downloader, channel.loop, *self.benchmarks.loops]

    def stop(self) -> None:
        for loop in self.loops:
            loop.stop()
        self.fleet.stop()

    def role_of(self, token: str) -> str | None:
        digest = token_hash(token)
        if self.fleet.worker_of(token) or any(row.credential_hash == digest for row in self.state.store.dismissals):
            return WORKER
        return INFER if any(key.key_hash == digest for key in self.state.store.keys) else self.state.roles.get(digest)

    def _on_change(self) -> None:
        self._cleaner.wake()
        self._reconciler.wake()

    def _reconcile(self) -> float | None:
        changed = self._scheduler.reconcile()
        self.gateway.refresh()
        self._log_states()
        self.fleet.nudge(changed)
        return 0.05 if changed else None  # with no router to acknowledge it, the next step of a move is due at once

    def _log_states(self) -> None:
        with self.state.lock:
            world, notes = self.state.world(), self.state.notes()
            models = [views.model(world, notes, row) for row in world.models.values()]
        for model in models:
            if model.state != self._states.get(model.id) and model.state not in ("pending", "loading"):
                log.info("%s is %s%s", model.name, model.state, model.state_message and f": {model.state_message}")
        self._states = {model.id: model.state for model in models}

    def _clean(self) -> None:
        if self._scheduler.clean():
            self._reconciler.wake()
