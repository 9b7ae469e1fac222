"""Which instances should exist. The world and the time in, actions out, each with its reason."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gpud.config import Settings
from gpud.control.decide.actions import (
    AbortDrain,
    Action,
    CompleteDrain,
    CreateInstance,
    DeleteInstances,
    DeleteModel,
    DeleteWorker,
    KeepInstance,
    ReplaceInstances,
    RescheduleInstance,
    RestartInstance,
    RetireInstance,
)
from gpud.control.decide.rows import InstanceRow, ModelRow
from gpud.control.decide.world import World
from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment
from gpud.control.placement.instances import place_instance
from gpud.control.placement.shortfall import Shortfall
from gpud.loop import backoff
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.wire import FIRST_RESTART, LONGEST_RESTART, Status

STABLE_SECONDS = 300.0
"""An instance that has run this long starts its backoff afresh."""
TRIES = 3
"""After so many restarts in a row, an instance tries another device."""
STUCK_SECONDS = 600.0
"""A drain that stands still this much longer than requests may take is given up, even with no cause in sight."""


class PoolHistory(NamedTuple):
    """What the world of one moment does not show."""

    ages: Mapping[int, float]
    """By instance: the seconds since it began to retire, or else came into its state."""
    restarts: Mapping[int, int]
    """By instance: since it last ran for `STABLE_SECONDS`."""
    stalls: Mapping[int, float]
    """By draining worker: the seconds since its `drain_progress` changed."""
    shortfalls: Mapping[int, Shortfall]
    """By model, from the last placement."""
    forwarding: Collection[int]
    """The models with a `forward` call in progress."""
    given_up: Collection[int]
    """The instances that `replace_at_once` has named."""


def clean(world: World, past_grace: Collection[int], mass_silence: bool) -> Iterator[Action]:
    """The instances of a worker that stays lost go, and are scheduled again."""
    for number in sorted(past_grace):
        if not (instances := world.instances_on(number)):
            continue
        worker, health = world.workers[number], world.health[number]
        if worker.maintenance and not worker.draining:
            continue
        lost = f"worker {worker.name} is {health.state} (last heartbeat {health.last_heard})"
        if not mass_silence or health.said_goodbye:
            yield DeleteInstances(instances, f"{lost}, so its instances are deleted: {_names(instances)}")
        elif fresh := [instance for instance in instances if not instance.moving]:
            yield ReplaceInstances(fresh, f"{lost} like most others, so {_names(fresh)} is kept while it is replaced")


def replace_at_once(world: World, leaving: Collection[int]) -> Iterator[ReplaceInstances]:
    """The instances of workers that are dead or stopping get their replacements now, where those have a place.

    They stay until the grace ends, in case the worker returns. Each replacement changes where the next can go, so a
    model gets one in a pass.
    """
    first: dict[int, tuple[InstanceRow, str]] = {}
    for worker in (world.workers[number] for number in sorted(leaving) if number in world.workers):
        how = "is stopping" if world.alive(worker.id) else "is dead"
        for instance in () if worker.maintenance else world.instances_on(worker.id):
            if not world.outgoing(instance):
                first.setdefault(instance.model, (instance, f"worker {worker.name} {how}"))
    for number, (instance, cause) in first.items():
        model = world.models[number]
        demand = world.demand(model)
        if len(demand.placements) == model.wanted_instances and _fits(world, _without(demand, instance)):
            yield ReplaceInstances([instance], f"{cause}, so {instance.name} is replaced")


def _without(demand: Demand, instance: InstanceRow) -> Demand:
    """As if the instance were outgoing."""
    assert instance.placement
    others = list(demand.placements)
    others.remove(instance.placement)
    return demand._replace(placements=others, outgoing=[*demand.outgoing, instance.placement])


def reconcile(world: World, history: PoolHistory, settings: Settings) -> Iterator[Action]:
    for model in world.models.values():
        if model.removed and not world.instances[model.id] and model.id not in history.forwarding:
            yield DeleteModel(model, f"{model.name} has no request left, and its memory is freed")
        elif model.pinned:
            if returned := _returned(world, model, history.given_up):
                yield KeepInstance(returned, f"{returned.name} stays, as its worker is back")
                continue
            yield from _count(world, model, model.id in history.shortfalls)
            yield from _make_way(world, model, history)
            if move := _next_move(world, model, history, settings):
                yield move
            else:
                for instance in world.instances[model.id]:
                    yield from _tend(world, instance, history, settings.drain_seconds)


def finish_drains(world: World, history: PoolHistory, settings: Settings) -> Iterator[Action]:
    for worker in (worker for worker in world.workers.values() if worker.draining):
        vacant = world.vacant(worker.id)
        if vacant or not world.alive(worker.id):
            how = "is drained" if vacant else "was lost while draining"
            if worker.deleting:
                yield DeleteWorker(worker, f"worker {worker.name} {how}, and is deleted")
            elif not world.instances_on(worker.id):  # in maintenance, its instances would never be cleaned up
                yield CompleteDrain(worker, f"worker {worker.name} {how}, and is now in maintenance")
            continue
        stall, patience = history.stalls[worker.id], settings.drain_seconds + STUCK_SECONDS
        cause = next(_obstacles(world, worker.id, history.shortfalls), "")
        if stall >= (settings.heal_seconds if cause else patience):
            cause = cause or f"nothing had moved for {patience:g} s"
            yield AbortDrain(worker, f"the drain of worker {worker.name} was given up, because {cause}")


def causes_of_healing(world: World, model: int, after: ExpertAssignment) -> list[str]:
    """What befell the workers and devices whose experts a new assignment gives to others."""
    before = world.assignments[model]
    added = ExpertSet.union(experts - before.get(device, NONE) for device, experts in after.items())
    causes = set()
    for device in (device for device, experts in before.items() if experts & added):
        host = world.hosts[device.worker]
        if host.availability in ("lost", "draining"):
            causes.add(f"worker {host.name} is {host.availability}")
        elif device.name not in host.budgets:
            causes.add(f"{world.label(device)} has failed")
        elif device in world.failing[model]:
            causes.add(f"loads keep failing on {world.label(device)}")
    return sorted(causes)


def drain_progress(world: World, worker: int, shortfalls: Mapping[int, Shortfall]) -> tuple[int, ...]:
    """Changes when something leaves the worker, and when an obstacle comes or goes."""
    status = world.health[worker].status or Status()
    experts = sum(len(expert_status.loaded) for expert_status in status.holdings)
    serving = sum(not instance.retiring for instance in world.instances_on(worker))
    return experts, serving, any(_obstacles(world, worker, shortfalls))


def _obstacles(world: World, worker: int, shortfalls: Mapping[int, Shortfall]) -> Iterator[str]:
    """What keeps a draining worker's experts and instances from going elsewhere."""
    waiting = {instance.model for instance in world.instances_on(worker) if not instance.retiring}
    for model in world.models.values():
        here = ExpertSet.union(experts for device, experts in world.loaded(model.id).items() if device.worker == worker)
        assigned = any(device.worker == worker for device in world.assignments[model.id])
        if model.id in shortfalls and (here or assigned or model.id in waiting):
            yield shortfalls[model.id].message
        for device, expert_status in world.expert_statuses[model.id].items():
            if expert_status.failed & here and world.alive(device.worker):
                name = world.workers[device.worker].name
                yield f"{model.name}'s experts fail to load on {name}: {expert_status.failure}"
        for instance in world.instances[model.id] if model.id in waiting else ():
            report = world.report(instance)
            # One that is starting again counts too, or every restart would look like progress.
            failing = instance.restart_count or (report and report.state == "error")
            if failing and not (world.runs(instance) or world.outgoing(instance)):
                yield f"{instance.name} does not start: {report.message if report else 'it is restarting'}"


def _returned(world: World, model: ModelRow, given_up: Collection[int]) -> InstanceRow | None:
    """One that was given up too soon, and runs again."""
    for instance in world.instances[model.id]:
        stays = instance.placement and not world.health[instance.placement.device.worker].stopping
        if instance.id in given_up and stays and not instance.retiring and world.runs(instance):
            return instance
    return None


def _count(world: World, model: ModelRow, short: bool) -> Iterator[Action]:
    wanted = model.wanted_instances
    staying = [instance for instance in world.instances[model.id] if not world.outgoing(instance)]
    if short and any(instance.placement is None for instance in staying):
        for instance in world.instances[model.id]:
            if instance.moving and not instance.retiring and world.runs(instance):
                yield KeepInstance(instance, f"{instance.name} stays, as its replacement has no place")
                return
    for _ in range(wanted - len(staying)):
        yield CreateInstance(model, f"{model.name} has {len(staying)} of {wanted} instances")
    staying.sort(key=lambda instance: (not world.runs(instance), instance.placement is None, instance.id))
    for instance in staying[wanted:]:
        yield RetireInstance(instance, f"{instance.name} retires, as {model.name} wants {wanted} instances")
    # Make before break: each outgoing instance serves until one more replacement does.
    outgoing = [i for i in world.instances[model.id] if world.outgoing(i) and not i.retiring]
    outgoing.sort(key=lambda instance: not world.runs(instance))
    for instance in outgoing[max(wanted - sum(map(world.runs, staying)), 0) :]:
        if instance.placement and world.alive(instance.placement.device.worker):
            yield RetireInstance(instance, f"{instance.name} retires, as its replacement runs")


def _make_way(world: World, model: ModelRow, history: PoolHistory) -> Iterator[Action]:
    """Where the replacements of outdated instances fit only in their memory, those retire first, one at a time."""
    instances = world.instances[model.id]
    outdated = [instance for instance in instances if instance.outdated and world.runs(instance)]
    if not (outdated and model.id in history.shortfalls and any(instance.placement is None for instance in instances)):
        return
    for instance in (instance for instance in instances if instance.placement):
        if instance.retiring or not (instance.outdated or world.runs(instance)):
            return  # the last swap is not over
    demand = world.demand(model)
    if not _fits(world, demand) and _fits(world, demand._replace(outgoing=[])):
        yield RetireInstance(outdated[0], f"{outdated[0].name} retires, as its replacement needs its memory")


def _tend(world: World, instance: InstanceRow, history: PoolHistory, drain_seconds: float) -> Iterator[Action]:
    """Delete an instance that cannot or need not go on, or restart one that has failed."""
    if instance.placement is None:
        return
    worker, devices = instance.placement.device.worker, instance.placement.devices
    if not world.alive(worker):
        if instance.removed and world.health[worker].state == "not_ready":
            yield DeleteInstances([instance], f"{instance.name} has lost its last requests with its worker")
        return
    report = world.report(instance)
    if cause := _device_fault(world, instance.id, devices):
        yield DeleteInstances([instance], f"{instance.name} is deleted, as {cause}")
    elif instance.retiring:
        busy = report is not None and report.state == "running" and not report.idle
        if not (busy or world.unheard([worker])):
            yield DeleteInstances([instance], f"{instance.name} has retired")
        elif history.ages[instance.id] >= drain_seconds:
            cause = f"its requests outlasted {drain_seconds:g} s"
            yield DeleteInstances([instance], f"{instance.name} is deleted, as {cause}")
    elif instance.outdated and not (world.runs(instance) or world.unheard([worker])):
        yield RetireInstance(instance, f"{instance.name} retires, as it does not run and its settings are outdated")
    elif report and report.state == "starting":
        if name := _stranded_on(world, devices, history.shortfalls):
            cause = f"{name}'s last copies cannot leave its device"
            yield DeleteInstances([instance], f"{instance.name} is deleted, as {cause}")
    elif report and _restart_is_due(world, instance, history):
        yield RestartInstance(instance, f"{instance.name} restarts after an error: {report.message}")


def _device_fault(world: World, instance: int, devices: list[DeviceRef]) -> str:
    """Why one of its devices can no longer hold the instance."""
    budgets = world.hosts[devices[0].worker].budgets
    for device in devices:
        if device.name not in budgets:
            return f"its device {device.name} has failed"
        if _claimed_through(world, instance, device) > budgets[device.name]:
            return f"the budget of {device.name} has shrunk"
    return ""


def _restart_is_due(world: World, instance: InstanceRow, history: PoolHistory) -> bool:
    report, wanted = world.report(instance), world.models[instance.model].restart_on_error
    return bool(wanted and report and report.state == "error" and history.ages[instance.id] >= _wait(instance, history))


def _wait(instance: InstanceRow, history: PoolHistory) -> float:
    return backoff(history.restarts.get(instance.id, 0) + 1, FIRST_RESTART, LONGEST_RESTART)


def _next_move(world: World, model: ModelRow, history: PoolHistory, settings: Settings) -> RescheduleInstance | None:
    """The first instance that should go elsewhere and has somewhere to go. Each move changes where the next can."""
    searched: set[frozenset[DeviceRef]] = set()
    for instance in world.instances[model.id]:
        if move := _wish_to_move(world, instance, history, settings):
            demand = world.demand(model)
            # A search takes long in a large fleet, and all the instances that are cut off ask for the same.
            also_avoided = frozenset(device for device in move.avoid if not demand.avoids(device))
            if also_avoided not in searched and _has_other_place(world, demand, move):
                return move
            searched.add(also_avoided)
    return None


def _wish_to_move(
    world: World, instance: InstanceRow, history: PoolHistory, settings: Settings
) -> RescheduleInstance | None:
    """For one that keeps failing, or stays cut off from experts. Neither serves, so nothing is lost."""
    report = world.report(instance)
    if instance.placement is None or report is None:
        return None
    host = world.hosts[instance.placement.device.worker]
    cut_off = world.cut_off(instance)
    if history.restarts.get(instance.id, 0) >= TRIES and _restart_is_due(world, instance, history):
        reason, avoid = f"keeps failing, and tries another device: {report.message}", instance.placement.devices
    elif cut_off and history.ages[instance.id] >= max(settings.grace_seconds, _wait(instance, history)):
        reason, avoid = f"tries another worker, as {cut_off}", [DeviceRef(host.id, name) for name in host.budgets]
    else:
        return None
    if host.availability != "up" or world.outgoing(instance):
        return None
    return RescheduleInstance(instance, f"{instance.name} {reason}", tuple(avoid))


def _has_other_place(world: World, demand: Demand, move: RescheduleInstance) -> bool:
    assert move.instance.placement
    others = list(demand.placements)
    others.remove(move.instance.placement)
    return _fits(world, demand._replace(placements=others, failing=[*demand.failing, *move.avoid]))


def _fits(world: World, demand: Demand) -> bool:
    """Whether one more instance would have a place, with this in place of its model's demand."""
    demands = [demand if other.id == demand.id else other for other in world.demands()]
    return place_instance(Allocation(world.hosts.values(), demands), demand, 1) is not None


def _stranded_on(world: World, devices: list[DeviceRef], short: Collection[int]) -> str:
    """A model with experts there that have no place to go, so that the memory they were to leave never comes free."""
    for model in (world.models[number] for number in short if number in world.models and world.assignments[number]):
        placed = ExpertSet.union(world.assigned_to_living(model.id).values())
        if any(held - placed for device, held in world.loaded(model.id).items() if device in devices):
            return model.name
    return ""


def _claimed_through(world: World, last: int, device: DeviceRef) -> int:
    """The bytes that one instance and the older ones take on a device."""
    placements = (i.placement for i in world.instances_on(device.worker) if i.id <= last)
    return sum(placement.memory.claim_bytes for placement in placements if placement and device in placement.devices)


def _names(instances: list[InstanceRow]) -> str:
    return ", ".join(instance.name for instance in instances)
