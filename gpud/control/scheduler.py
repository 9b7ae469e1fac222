"""Carries out what the pure functions decide: cleaning, reconciling, placing, and the workers' targets."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpud.control.decide import reconcile, views
from gpud.control.decide.reconcile import Action, History
from gpud.control.decide.rows import InstanceRow, wall_time
from gpud.control.decide.world import World
from gpud.control.fleet.timers import Stopwatches
from gpud.control.placement import balance
from gpud.control.placement.allocation import Allocation, Demand
from gpud.control.placement.placement import place
from gpud.control.state import State
from gpud.control.store.events import Sighting
from gpud.errors import Unavailable
from gpud.protocol.records import Cluster, Model

log = logging.getLogger(__name__)


class Pass(NamedTuple):
    world: World
    """As the pass left it. It holds for as long as the state's lock is kept."""
    changed: list[int]
    """The workers whose target changed."""
    failure: Unavailable | None
    """Why nothing could be stored. Routes need no disk."""


class Scheduler:
    def __init__(self, state: State) -> None:
        self._state = state
        self._instances, self._drains = Stopwatches[int](), Stopwatches[int]()
        self._restarts: dict[int, int] = {}
        self._improved_at = state.clock()
        self._to_improve: list[int] = []
        self._lines: list[tuple[int, str]] = []

    def clean(self) -> bool:
        """Returns whether anything changed."""
        state = self._state
        with self._transaction():
            if not (lost := state.liveness.past_grace(state.clock())):
                return False
            return self._apply(reconcile.clean(state.world(), lost, state.liveness.mass_silence))

    def reconcile(self) -> Pass:
        state, failure = self._state, None
        with state.lock:
            now = state.clock()
            try:
                with self._transaction():
                    world = self._decide(now)
                    self._note_states(world)
            except Unavailable as error:
                world, failure = state.world(), error
            state.liveness.health = {worker: world.health[worker] for worker in world.workers}
            return Pass(world, state.targets.update(world, state.credentials(), state.benchmarks, now), failure)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """The log tells only of what was committed."""
        with self._state.lock:
            self._lines = []
            with self._state.store.transaction():
                yield
            for level, line in self._lines:
                log.log(level, "%s", line)

    def _say(self, line: str, level: int = logging.INFO) -> None:
        self._lines.append((level, line))

    def _decide(self, now: float) -> World:
        state = self._state
        world = state.world()
        if state.failing.watch(world, now, state.liveness.awake_since(now), state.settings.heal_seconds / 3):
            world = state.world()
        for _ in range(3):  # an action can call for another: an instance retires, goes, and is replaced
            facts = world, self._history(world, now), state.settings
            if not (self._apply(reconcile.reconcile(*facts)) or self._apply(reconcile.finish_drains(*facts))):
                break
            world = state.world()
        if self._improve(world, now):
            world = state.world()
        return state.world() if self._place(world) else world

    def _note_states(self, world: World) -> None:
        store, notes = self._state.store, self._state.notes()

        def sightings(found: Iterable[Cluster | Model]) -> dict[int, Sighting]:
            return {record.id: Sighting(record.name, record.state, record.state_message) for record in found}

        workers = {row.id: Sighting(row.name, *views.worker_state(world, row)) for row in store.workers}
        store.events.note_states("worker", workers)
        store.events.note_states("cluster", sightings(views.cluster(world, row) for row in store.clusters))
        instances = {row.id: Sighting(row.name, *views.instance_state(world, notes, row)) for row in store.instances}
        store.events.note_states("instance", instances)
        for model in store.events.note_states("model", sightings(views.model(world, notes, r) for r in store.models)):
            if model.state not in ("pending", "loading"):
                self._say(f"{model.name} is {model.state}" + (model.message and f": {model.message}"))

    def _history(self, world: World, now: float) -> History:
        shortfalls, earliest = self._state.shortfalls, self._state.liveness.awake_since(now)
        instances = [instance for group in world.instances.values() for instance in group]
        phases = {
            i.id: i.retiring or (i.restart_count, (report := world.report(i)) and report.state, bool(world.cut_off(i)))
            for i in instances
        }
        ages = self._instances.read(phases, now, earliest)
        unproven = {i.id for i in instances if not world.runs(i) or ages[i.id] < reconcile.STABLE_SECONDS}
        self._restarts = {number: count for number, count in self._restarts.items() if number in unproven}
        drains = {w.id: reconcile.drain_progress(world, w.id, shortfalls) for w in world.workers.values() if w.draining}
        return History(ages, self._restarts, self._drains.read(drains, now, earliest), shortfalls)

    def _apply(self, actions: Iterable[Action]) -> bool:
        todo = list(actions)
        for action in todo:
            alarming = action.verb in ("replace", "restart", "move", "abandon")
            self._say(action.reason, logging.WARNING if alarming else logging.INFO)
            with self._state.store.events.because(action.reason):
                for number in action.ids:
                    self._do(action.verb, number, action)
        return bool(todo)

    def _do(self, verb: str, number: int, action: Action) -> None:
        store = self._state.store
        if verb == "create":
            self._create(number)
        elif verb == "hold":
            store.workers.change(store.workers.by_id[number], draining=False, maintenance=True)
        elif verb == "abandon":
            worker = store.workers.by_id[number]
            store.workers.change(worker, draining=False, deleting=False, maintenance=False, drain_failure=action.reason)
        elif verb == "dismiss":
            self._state.remove_worker(store.workers.by_id[number])
        elif (instance := store.instances.by_id.get(number)) is None:
            return
        elif verb == "delete" or instance.placement is None:
            store.instances.remove(instance)
        elif verb == "restart":
            store.instances.change(instance, restart_count=instance.restart_count + 1, last_restart_at=wall_time())
            self._restarts[number] = self._restarts.get(number, 0) + 1
        elif verb == "move":  # under a new id, since a coordinator never learns a new address for an old one
            store.instances.remove(instance)
            successor = self._create(
                instance.model, restart_count=instance.restart_count + 1, last_restart_at=wall_time()
            )
            self._restarts[successor.id] = self._restarts.get(number, 0) + 1
            boot = store.workers.by_id[instance.placement.device.worker].boot
            self._state.failing.add(instance.model, action.avoid, boot, self._state.clock())
        elif verb == "retire":
            store.instances.change(instance, retiring=True)
        else:
            store.instances.change(instance, moving=verb == "replace")

    def _create(self, number: int, **fields: Any) -> InstanceRow:
        store = self._state.store
        model = store.models.by_id[number]
        instance = store.instances.add(InstanceRow(name=f"{model.name}-{model.instances_made}", model=number, **fields))
        store.models.change(model, instances_made=model.instances_made + 1)
        return instance

    def _place(self, world: World) -> bool:
        state, hosts = self._state, world.hosts
        # Taking back a copy that is already on its way out would evict another, and so on without end.
        demands = [demand._replace(loaded=state.targets.reliable(world, demand.id)) for demand in world.demands()]
        plan = place(list(hosts.values()), demands)
        for model, shortfall in plan.shortfalls.items():
            if model not in state.shortfalls and any(host.availability == "up" for host in hosts.values()):
                self._say(shortfall, logging.WARNING)
        state.shortfalls = plan.shortfalls
        for number, placement in plan.placements.items():
            instance = state.store.instances.by_id[number]
            line = f"{instance.name} goes to {hosts[placement.device.worker].name}/{placement.device.name}"
            self._say(
                line := line + f", with a context of {placement.memory.context} tokens" * bool(placement.memory.context)
            )
            with state.store.events.because(line):
                state.store.instances.change(instance, placement=placement)
        moved = {
            model: assignment
            for model, assignment in plan.assignments.items()
            if assignment != world.assignments[model]
        }
        for model, assignment in moved.items():
            state.assign(world.models[model], world.assignments[model], assignment)
            split = ", ".join(
                f"{len(experts)} on {hosts[device.worker].name}/{device.name}"
                for device, experts in assignment.items()
                if world.alive(device.worker)
            )
            name, line = world.models[model].name, f"experts: {split or 'none'}"
            self._say(f"{name}'s {line}")
            state.store.events.add("model.changed", model, name, None, line)
        return bool(plan.placements or moved)

    def _improve(self, world: World, now: float) -> bool:
        """Now and then, move one settled model to a clearly better place among the workers that have stayed healthy."""
        settle = self._state.settings.settle_seconds
        if not self._to_improve and now - self._improved_at >= settle / 4:
            self._improved_at, self._to_improve = now, list(world.models)
        if not self._to_improve:
            return False
        hosts = [
            host._replace(availability="cordoned")
            if host.availability == "up" and now - world.health[host.id].since < settle
            else host
            for host in world.hosts.values()
        ]
        allocation = Allocation(hosts, world.demands())
        while self._to_improve:
            if (demand := allocation.demands.get(self._to_improve.pop(0))) and world.is_settled(allocation, demand):
                return self._move_for_the_better(world, allocation, demand)  # one in a pass, which holds the lock
        return False

    def _move_for_the_better(self, world: World, allocation: Allocation, demand: Demand) -> bool:
        if (n := balance.instance_to_move(allocation, demand)) is not None:
            instance = world.instances[demand.id][n]
            return self._apply([Action("replace", (instance.id,), f"{instance.name} moves to a better device")])
        if assignment := balance.better_assignment(allocation, demand):
            self._say(f"{demand.name}'s experts move to better devices")
            self._state.assign(world.models[demand.id], world.assignments[demand.id], assignment)
        return bool(assignment)
