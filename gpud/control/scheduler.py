"""Carries out what the pure functions decide: cleaning, reconciling, placing, and the workers' targets."""

import contextlib
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, assert_never

from gpud.control.decide import actions, reconcile, views
from gpud.control.decide.actions import Action
from gpud.control.decide.reconcile import PoolHistory
from gpud.control.decide.rows import InstanceRow, ModelRow, wall_time
from gpud.control.decide.world import World
from gpud.control.fleet.targets import Targets
from gpud.control.fleet.timers import Stopwatches
from gpud.control.placement import balance, extras
from gpud.control.placement.allocation import Allocation, Demand, ExpertAssignment, InstancePlacement
from gpud.control.placement.footprint import Footprint
from gpud.control.placement.placement import place
from gpud.control.state import ClusterState
from gpud.control.store.events import Sighting
from gpud.errors import Unavailable
from gpud.protocol.records import Cluster, Model
from gpud.protocol.wire import Credentials

log = logging.getLogger(__name__)

_ALARMING = (actions.ReplaceInstances, actions.RestartInstance, actions.RescheduleInstance, actions.AbortDrain)
_ROUNDS = 3
"""In one pass, since an action can call for another: an instance retires, goes, and is replaced."""


class Pass(NamedTuple):
    world: World
    """As the pass left it. It holds for as long as the state's lock is kept."""
    changed: list[int]
    """The workers whose target changed."""
    failure: Unavailable | None
    """Why nothing could be stored. Routes need no disk."""


class Scheduler:
    """Brings the stored rows in line with what is wanted, a pass at a time, and keeps the timers that this needs."""

    def __init__(self, state: ClusterState, targets: Targets) -> None:
        self._state, self._targets = state, targets
        self._instances, self._drains = Stopwatches[int](), Stopwatches[int]()
        self._given_up: set[int] = set()
        self._improved_at = state.clock()
        self._to_improve: list[int] = []
        self._lines: list[tuple[int, str]] = []

    def clean(self) -> bool:
        """Returns whether anything changed."""
        state = self._state
        with self._transaction():
            liveness, now = state.liveness, state.clock()
            lost = liveness.past_grace(now)
            stopping = {worker for worker, health in liveness.health.items() if health.stopping}
            leaving = (liveness.confirmed_dead(now) | stopping) - lost
            if not (lost or leaving):
                return False
            world = state.world()
            self._note_worker_states(world)
            if self._apply(reconcile.clean(world, lost, liveness.mass_silence)):
                return True
            replacements = list(reconcile.replace_at_once(world, leaving))
            self._given_up |= {instance.id for action in replacements for instance in action.instances}
            return self._apply(replacements)

    def reconcile(self, credentials: Credentials, benchmarks: Mapping[int, list[int]]) -> Pass:
        """The workers' targets pass both arguments on. `benchmarks` is by worker."""
        state, failure = self._state, None
        with state.lock:
            now = state.clock()
            try:
                with self._transaction():
                    world = self._decide(now)
                    loaded = self._targets.reliable(world)
                    if self._place(world, loaded):
                        world = state.world()
                    self._note_states(world)
            except Unavailable as error:
                world, failure = state.world(), error
                loaded = self._targets.reliable(world)
            state.liveness.health = {worker: world.health[worker] for worker in world.workers}
            changed = self._targets.update(world, loaded, credentials, benchmarks, state.survey.neighbours(world), now)
            return Pass(world, changed, failure)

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
        models = (model for model in world.models.values() if model.pinned)
        if any(_depends_on_speeds(world, model.sizing.footprint, model.cluster) for model in models):
            state.survey.begin(now)
        self._note_worker_states(world)  # first, so that a loss is told before what is done about it
        if state.failing.watch(world, now, state.liveness.awake_since(now), state.settings.heal_seconds / 3):
            world = state.world()
        for _ in range(_ROUNDS):
            facts = world, self._history(world, now), state.settings
            if not (self._apply(reconcile.reconcile(*facts)) or self._apply(reconcile.finish_drains(*facts))):
                break
            world = state.world()
        return state.world() if self._improve(world, now) else world

    def _note_worker_states(self, world: World) -> None:
        workers = {row.id: Sighting(row.name, *views.worker_state(world, row)) for row in world.workers.values()}
        self._state.store.events.note_states("worker", workers)

    def _note_states(self, world: World) -> None:
        """An event for each state that has changed."""
        store, notes = self._state.store, self._state.notes()

        def sightings(found: Iterable[Cluster | Model]) -> dict[int, Sighting]:
            return {record.id: Sighting(record.name, record.state, record.state_message) for record in found}

        self._note_worker_states(world)
        store.events.note_states("cluster", sightings(views.cluster(world, row) for row in store.clusters))
        instances = {
            row.id: Sighting(row.name, *views.instance_state(world, notes, row)) for row in store.instances.listed()
        }
        store.events.note_states("instance", instances)
        models = sightings(views.model(world, notes, row) for row in store.models.listed())
        for model in store.events.note_states("model", models):
            if model.state not in ("pending", "loading"):
                self._say(": ".join(filter(None, [f"{model.name} is {model.state}", model.message])))
        for number, model in models.items():
            if model.state in ("ready", "degraded", "stopped"):
                store.models.change(store.models.by_id[number], has_served=model.state != "stopped")

    def _history(self, world: World, now: float) -> PoolHistory:
        shortfalls, earliest = self._state.shortfalls, self._state.liveness.awake_since(now)
        instances = [instance for group in world.instances.values() for instance in group]
        phases = {instance.id: _phase(world, instance) for instance in instances}
        ages = self._instances.read(phases, now, earliest)
        unproven = {i.id for i in instances if not world.runs(i) or ages[i.id] < reconcile.STABLE_SECONDS}
        self._state.restarts = {number: count for number, count in self._state.restarts.items() if number in unproven}
        drains = {w.id: reconcile.drain_progress(world, w.id, shortfalls) for w in world.workers.values() if w.draining}
        self._given_up &= {instance.id for instance in instances if instance.moving}
        stalls = self._drains.read(drains, now, earliest)
        return PoolHistory(ages, self._state.restarts, stalls, shortfalls, self._state.forwarding, self._given_up)

    def _apply(self, found: Iterable[Action]) -> bool:
        """Returns whether there was anything to do."""
        todo = list(found)
        for action in todo:
            self._say(action.reason, logging.WARNING if isinstance(action, _ALARMING) else logging.INFO)
            with self._state.store.events.because(action.reason):
                self._do(action)
        return bool(todo)

    def _do(self, action: Action) -> None:
        store = self._state.store
        match action:
            case actions.CreateInstance(model):
                self._create(model.id)
            case actions.DeleteInstances(instances):
                for instance in instances:
                    store.instances.remove(instance)
            case actions.RetireInstance(instance) if instance.placement is None:
                store.instances.remove(instance)
            case actions.RetireInstance(instance):
                store.instances.change(instance, retiring=True)
            case actions.ReplaceInstances(instances):
                for instance in instances:
                    store.instances.change(instance, moving=True)
            case actions.KeepInstance(instance):
                store.instances.change(instance, moving=False)
            case actions.RestartInstance(instance):
                store.instances.change(instance, restart_count=instance.restart_count + 1, last_restart_at=wall_time())
                self._state.restarts[instance.id] = self._state.restarts.get(instance.id, 0) + 1
            case actions.RescheduleInstance():
                self._reschedule(action)
            case actions.DeleteModel(model):
                store.remove_model(model)
            case actions.CompleteDrain(worker):
                store.workers.change(worker, draining=False, maintenance=True)
            case actions.AbortDrain(worker, reason):
                store.workers.change(worker, draining=False, deleting=False, maintenance=False, drain_failure=reason)
            case actions.DeleteWorker(worker):
                self._state.store.remove_worker(worker)
            case _:
                assert_never(action)

    def _reschedule(self, action: actions.RescheduleInstance) -> None:
        """Under a new id, since a coordinator never learns a new address for an old one."""
        state, old = self._state, action.instance
        assert old.placement
        state.store.instances.remove(old)
        successor = self._create(old.model, restart_count=old.restart_count + 1, last_restart_at=wall_time())
        self._state.restarts[successor.id] = self._state.restarts.get(old.id, 0) + 1
        boot = state.store.workers.by_id[old.placement.device.worker].boot
        state.failing.add(old.model, action.avoid, boot, state.clock())

    def _create(self, number: int, **fields: Any) -> InstanceRow:
        store = self._state.store
        model = store.models.by_id[number]
        instance = store.instances.add(InstanceRow(name=f"{model.name}-{model.instances_made}", model=number, **fields))
        store.models.change(model, instances_made=model.instances_made + 1)
        return instance

    def _place(self, world: World, loaded: Mapping[int, ExpertAssignment]) -> bool:
        """Returns whether anything was given a new place."""
        state, hosts = self._state, list(world.hosts.values())
        # Taking back a copy that is already on its way out would evict another, and so on without end.
        demands = [demand._replace(loaded=loaded[demand.id]) for demand in world.demands()]
        plan = place(hosts, [demand for demand in demands if not self._waits_for_speeds(world, demand)])
        for model, shortfall in plan.shortfalls.items():
            if model not in state.shortfalls and any(host.availability == "up" for host in hosts):
                self._say(shortfall.message, logging.WARNING)
        state.shortfalls = plan.shortfalls
        for number, placement in plan.placements.items():
            self._store_placement(world, state.store.instances.by_id[number], placement)
        moved = {model: after for model, after in plan.assignments.items() if after != world.assignments[model]}
        for model, assignment in moved.items():
            self._store_assignment(world, world.models[model], assignment)
        for model, hot in plan.hot.items():
            state.store.models.change(state.store.models.by_id[model], hot=hot)
        return bool(plan.placements or moved)

    def _waits_for_speeds(self, world: World, demand: Demand) -> bool:
        """A model with nothing placed yet waits a moment, so that its experts are loaded once, in the right place."""
        is_untouched = demand.is_new and bool(demand.unplaced) and not demand.placements and not demand.outgoing
        return (
            is_untouched
            and _depends_on_speeds(world, demand.footprint, demand.cluster)
            and self._state.survey.is_awaited(world, demand.cluster, self._state.clock())
        )

    def _store_placement(self, world: World, instance: InstanceRow, placement: InstancePlacement) -> None:
        line = f"{instance.name} goes to {world.label(placement.device)}"
        if placement.memory.context:
            line += f", with a context of {placement.memory.context} tokens"
        self._say(line)
        with self._state.store.events.because(line):
            self._state.store.instances.change(instance, placement=placement)

    def _store_assignment(self, world: World, model: ModelRow, assignment: ExpertAssignment) -> None:
        self._state.store.assign(model, world.assignments[model.id], assignment)
        living = {device: experts for device, experts in assignment.items() if world.alive(device.worker)}
        split = ", ".join(f"{len(experts)} on {world.label(device)}" for device, experts in living.items())
        line = f"experts: {split or 'none'}"
        if causes := reconcile.causes_of_healing(world, model.id, assignment):
            line += f", as {' and '.join(causes)}"
        self._say(f"{model.name}'s {line}")
        if not model.removed:
            self._state.store.events.add("model.changed", model.id, model.name, None, line)

    def _improve(self, world: World, now: float) -> bool:
        """Now and then, move one settled model to a clearly better place among the workers that have stayed healthy."""
        settle = self._state.settings.settle_seconds
        if not self._to_improve and now - self._improved_at >= settle / 4:
            self._improved_at, self._to_improve = now, list(world.models)
        if not self._to_improve:
            return False
        allocation = Allocation(world.settled_hosts(now, settle), world.demands())
        while self._to_improve:
            if (demand := allocation.demands.get(self._to_improve.pop(0))) and world.is_settled(allocation, demand):
                # One in a pass, which holds the lock.
                return self._move_for_the_better(world, extras.without_extras(allocation), demand)
        return False

    def _move_for_the_better(self, world: World, allocation: Allocation, demand: Demand) -> bool:
        if (n := balance.instance_to_move(allocation, demand)) is not None:
            instance = world.instances[demand.id][n]
            return self._apply([actions.ReplaceInstances([instance], f"{instance.name} moves to a better device")])
        if assignment := balance.better_assignment(allocation, demand):
            self._say(f"{demand.name}'s experts move to better devices")
            self._state.store.assign(world.models[demand.id], world.assignments[demand.id], assignment)
        return bool(assignment)


def _depends_on_speeds(world: World, footprint: Footprint, cluster: str) -> bool:
    """Whether a model's layers might be spread, over workers that can compute at the same time."""
    if not footprint.is_worth_spreading:
        return False
    hosts = [host for host in world.hosts.values() if host.cluster == cluster]
    has_gpus = any(device != "cpu" for host in hosts for device in host.budgets)
    return len({host.id if has_gpus else host.processor or host.id for host in hosts}) > 1


def _phase(world: World, instance: InstanceRow) -> Hashable:
    """An instance's age counts from when this last changed."""
    if instance.retiring:
        return "retiring"
    report = world.report(instance)
    return instance.restart_count, report.state if report else None, bool(world.cut_off(instance))
