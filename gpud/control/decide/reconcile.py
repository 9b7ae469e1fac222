"""Which instances should exist. Pure: the world and the time in, actions out, each with its reason."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from gpud.config import Settings
from gpud.control.decide.rows import InstanceRow, ModelRow
from gpud.control.decide.world import World
from gpud.control.placement.allocation import Allocation, DeviceRef
from gpud.control.placement.placement import place_instance
from gpud.loop import backoff
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import FIRST_RESTART, LONGEST_RESTART, Status

STABLE_SECONDS = 300.0
"""An instance that has run this long starts its backoff afresh."""
TRIES = 3
"""After so many restarts in a row, an instance tries another device."""
STUCK_SECONDS = 600.0
"""A drain that stands still this much longer than requests may take is given up, even with no cause in sight."""


class Action(NamedTuple):
    verb: Literal["create", "delete", "replace", "keep", "retire", "restart", "move", "hold", "dismiss", "abandon"]
    ids: tuple[int, ...]
    """Of instances; but of a model for `create`, and of a worker for `hold`, `dismiss` and `abandon`."""
    reason: str
    avoid: tuple[DeviceRef, ...] = ()
    """For `move`, which restarts an instance elsewhere: the devices that it is to keep away from."""


class History(NamedTuple):
    """What the world of one moment does not show."""

    ages: Mapping[int, float]
    """By instance: the seconds since it began to retire, or else came into its state."""
    restarts: Mapping[int, int]
    """By instance: since it last ran for `STABLE_SECONDS`."""
    stalls: Mapping[int, float]
    """By draining worker: the seconds since its `drain_progress` changed."""
    shortfalls: Mapping[int, str]
    """By model, from the last placement."""


def clean(world: World, past_grace: Collection[int], mass_silence: bool) -> Iterator[Action]:
    """The instances of a worker that stays lost go, and are scheduled again."""
    for number in sorted(past_grace):
        if not (instances := world.instances_on(number)):
            continue
        worker, health = world.workers[number], world.health[number]
        if worker.maintenance and not worker.draining:
            continue
        beat = f"{health.heartbeat_at:%Y-%m-%dT%H:%M:%SZ}" if health.heartbeat_at else "before the controller started"
        lost = f"worker {worker.name} is {health.state} (last heartbeat {beat})"
        if not mass_silence or health.said_goodbye:
            yield Action("delete", _ids(instances), f"{lost}, so its instances are deleted: {_names(instances)}")
        elif fresh := [instance for instance in instances if not instance.moving]:
            yield Action(
                "replace", _ids(fresh), f"{lost} like most others, so {_names(fresh)} is kept while it is replaced"
            )


def reconcile(world: World, history: History, settings: Settings) -> Iterator[Action]:
    for model in world.models.values():
        if model.pinned:
            yield from _count(world, model, model.id in history.shortfalls)
            instances = world.instances[model.id]
            # Only one in a pass, since looking for a seat takes long in a large fleet.
            wishes = (_wish_to_move(world, instance, history, settings) for instance in instances)
            if (move := next(filter(None, wishes), None)) and _has_other_place(world, model, move):
                yield move
            else:
                for instance in instances:
                    yield from _tend(world, model, instance, history, settings.drain_seconds)


def finish_drains(world: World, history: History, settings: Settings) -> Iterator[Action]:
    for worker in (worker for worker in world.workers.values() if worker.draining):
        only, vacant = (worker.id,), world.vacant(worker.id)
        if vacant or not world.alive(worker.id):
            how = "is drained" if vacant else "was lost while draining"
            if worker.deleting:
                yield Action("dismiss", only, f"worker {worker.name} {how}, and is deleted")
            elif not world.instances_on(worker.id):  # in maintenance, its instances would never be cleaned up
                yield Action("hold", only, f"worker {worker.name} {how}, and is now in maintenance")
            continue
        stall, patience = history.stalls[worker.id], settings.drain_seconds + STUCK_SECONDS
        cause = next(_obstacles(world, worker.id, history.shortfalls), "")
        if stall >= (settings.heal_seconds if cause else patience):
            cause = cause or f"nothing has moved for {patience:g} s"
            yield Action("abandon", only, f"the drain of worker {worker.name} was given up, because {cause}")


def drain_progress(world: World, worker: int, shortfalls: Mapping[int, str]) -> tuple[int, ...]:
    """Changes when something leaves the worker, and when an obstacle comes or goes."""
    status = world.health[worker].status or Status()
    experts = sum(len(expert_status.loaded) for expert_status in status.holdings)
    serving = sum(not instance.retiring for instance in world.instances_on(worker))
    return experts, serving, any(_obstacles(world, worker, shortfalls))


def _obstacles(world: World, worker: int, shortfalls: Mapping[int, str]) -> Iterator[str]:
    """What keeps a draining worker's experts and instances from going elsewhere."""
    waiting = {instance.model for instance in world.instances_on(worker) if not instance.retiring}
    for model in world.models.values():
        here = ExpertSet.union(experts for device, experts in world.loaded(model.id).items() if device.worker == worker)
        assigned = any(device.worker == worker for device in world.assignments[model.id])
        if model.id in shortfalls and (here or assigned or model.id in waiting):
            yield shortfalls[model.id]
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


def _count(world: World, model: ModelRow, short: bool) -> Iterator[Action]:
    wanted = model.wanted_instances
    staying = [instance for instance in world.instances[model.id] if not world.outgoing(instance)]
    if short and any(instance.placement is None for instance in staying):
        for instance in world.instances[model.id]:
            if instance.moving and not instance.retiring and world.runs(instance):
                yield Action("keep", (instance.id,), f"{instance.name} stays, as its replacement has no place")
                return
    for _ in range(wanted - len(staying)):
        yield Action("create", (model.id,), f"{model.name} has {len(staying)} of {wanted} instances")
    staying.sort(key=lambda instance: (not world.runs(instance), instance.placement is None, instance.id))
    for instance in staying[wanted:]:
        yield Action("retire", (instance.id,), f"{instance.name} retires, as {model.name} wants {wanted} instances")
    # Make before break: each outgoing instance serves until one more replacement does.
    outgoing = [i for i in world.instances[model.id] if world.outgoing(i) and not i.retiring]
    outgoing.sort(key=lambda instance: not world.runs(instance))
    for instance in outgoing[max(wanted - sum(map(world.runs, staying)), 0) :]:
        if instance.placement and world.alive(instance.placement.device.worker):
            yield Action("retire", (instance.id,), f"{instance.name} retires, as its replacement runs")


def _tend(
    world: World, model: ModelRow, instance: InstanceRow, history: History, drain_seconds: float
) -> Iterator[Action]:
    report, placement, only, age = world.report(instance), instance.placement, (instance.id,), history.ages[instance.id]
    if placement and not world.alive(placement.device.worker):
        return
    devices, budgets = (placement.devices, world.hosts[placement.device.worker].budgets) if placement else ([], {})
    if failed := [device.name for device in devices if device.name not in budgets]:
        yield Action("delete", only, f"{instance.name} is deleted, as its device {failed[0]} has failed")
    elif shrunk := [
        device.name for device in devices if _claimed_through(world, instance.id, device) > budgets[device.name]
    ]:
        yield Action("delete", only, f"{instance.name} is deleted, as the budget of {shrunk[0]} has shrunk")
    elif instance.retiring:
        unheard = placement and world.health[placement.device.worker].status is None
        if not unheard and (not report or report.state != "running" or report.idle):
            yield Action("delete", only, f"{instance.name} has retired")
        elif age >= drain_seconds:
            yield Action("delete", only, f"{instance.name} is deleted, as its requests outlasted {drain_seconds:g} s")
    elif report and report.state == "starting" and (name := _stranded_on(world, devices, history.shortfalls)):
        yield Action("delete", only, f"{instance.name} is deleted, as {name}'s last copies cannot leave its device")
    elif report and _restart_is_due(world, instance, history):
        yield Action("restart", only, f"{instance.name} restarts after an error: {report.message}")


def _restart_is_due(world: World, instance: InstanceRow, history: History) -> bool:
    report, wanted = world.report(instance), world.models[instance.model].restart_on_error
    return bool(wanted and report and report.state == "error" and history.ages[instance.id] >= _wait(instance, history))


def _wait(instance: InstanceRow, history: History) -> float:
    return backoff(history.restarts.get(instance.id, 0) + 1, FIRST_RESTART, LONGEST_RESTART)


def _wish_to_move(world: World, instance: InstanceRow, history: History, settings: Settings) -> Action | None:
    """For one that keeps failing, or stays cut off from experts. Neither serves, so nothing is lost."""
    if not (instance.placement and (report := world.report(instance))):
        return None
    host = world.hosts[instance.placement.device.worker]
    if history.restarts.get(instance.id, 0) >= TRIES and _restart_is_due(world, instance, history):
        reason, avoid = f"keeps failing, and tries another device: {report.message}", instance.placement.devices
    elif (cause := world.cut_off(instance)) and history.ages[instance.id] >= max(
        settings.grace_seconds, _wait(instance, history)
    ):
        reason, avoid = f"tries another worker, as {cause}", [DeviceRef(host.id, device) for device in host.budgets]
    else:
        return None
    free_to_go = host.availability == "up" and not world.outgoing(instance)
    return Action("move", (instance.id,), f"{instance.name} {reason}", tuple(avoid)) if free_to_go else None


def _has_other_place(world: World, model: ModelRow, move: Action) -> bool:
    demand = world.demand(model)
    placements = [
        i.placement for i in world.instances[model.id] if i.placement and i.id not in move.ids and not world.outgoing(i)
    ]
    demand = demand._replace(placements=placements, failing=[*demand.failing, *move.avoid])
    allocation = Allocation(
        world.hosts.values(), [demand if other.id == model.id else other for other in world.demands()]
    )
    return place_instance(allocation, demand, 1) is not None


def _stranded_on(world: World, devices: list[DeviceRef], short: Collection[int]) -> str:
    """A model with experts there that have no place to go, so that the room they were to leave never comes free."""
    for model in (world.models[number] for number in short if number in world.models and world.assignments[number]):
        placed = ExpertSet.union(
            held for device, held in world.assignments[model.id].items() if world.alive(device.worker)
        )
        if any(held - placed for device, held in world.loaded(model.id).items() if device in devices):
            return model.name
    return ""


def _claimed_through(world: World, last: int, device: DeviceRef) -> int:
    """The bytes that one instance and the older ones take on a device."""
    placements = (i.placement for i in world.instances_on(device.worker) if i.id <= last)
    return sum(placement.memory.claim_bytes for placement in placements if placement and device in placement.devices)


def _ids(instances: list[InstanceRow]) -> tuple[int, ...]:
    return tuple(instance.id for instance in instances)


def _names(instances: list[InstanceRow]) -> str:
    return ", ".join(instance.name for instance in instances)
