"""The facts from which the controller decides."""

from collections.abc import Callable

from gpud.config import Settings
from gpud.control.decide.liveness import Liveness
from gpud.control.decide.views import Download, Notes
from gpud.control.decide.world import World
from gpud.control.fleet.survey import Survey
from gpud.control.fleet.timers import FailingDevices
from gpud.control.placement.shortfall import Shortfall
from gpud.control.store.store import Store


class ClusterState:
    """Just what it takes to make a `World` and its `Notes`, under one lock. Each fact has one writer.

    Whatever else a part of the controller knows is its own.
    """

    def __init__(
        self, store: Store, settings: Settings, clock: Callable[[], float], on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.store, self.settings, self.clock = store, settings, clock
        self.lock, store.events.keep = store.lock, settings.max_events
        self.on_change = on_change
        """Asks for a pass of the scheduler. A commit does so by itself, so this is for facts that are no rows."""
        self.liveness = Liveness(settings, store.workers.by_id, clock())
        """Written by `Fleet`."""
        self.shortfalls: dict[int, Shortfall] = {}
        self.failing = FailingDevices()
        self.restarts: dict[int, int] = {}
        """By instance: how many it has had in a row. All three are written by `Scheduler`."""
        self.survey = Survey()
        """Begun by `Scheduler`, or by a dry run."""
        self.downloads: dict[int, Download] = {}
        """Written by `Downloads`."""
        self.forwarding: list[int] = []
        """The model of each `forward` call in progress. Written by `Gateway`, which takes no lock for it."""

    def world(self) -> World:
        store = self.store
        return World(
            store.workers, self.liveness.health, store.models, store.instances, store.assignments, self.failing
        )

    def notes(self) -> Notes:
        store = self.store
        alone = self.settings.worker and len(store.workers.by_id) == 1
        leaving = (row for row in store.instances if row.retiring or row.outdated)
        memory_comes_free = any(leaving) or any(row.removed for row in store.models)
        return Notes(self.shortfalls, self.downloads, alone and not memory_comes_free)
