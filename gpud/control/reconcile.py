"""Which instances should exist. Pure: the world and the time in, actions out, each with its reason."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from gpud.control.rows import InstanceRow, ModelRow
from gpud.control.world import World
from gpud.loop import backoff

FIRST_RESTART, LONGEST_RESTART = 1.0, 60.0


class Action(NamedTuple):
    verb: Literal["create", "delete", "replace", "retire", "restart", "hold", "dismiss"]
    ids: tuple[int, ...]
    """Of instances; but of a model for `create`, and of a worker for `hold` and `dismiss`."""
    reason: str


def clean(world: World, past_grace: Collection[int], mass_silence: bool) -> Iterator[Action]:
    """The instances of a worker that stays lost go, and are scheduled again."""
    stranded: dict[int, list[InstanceRow]] = {}
    for instances in world.instances.values():
        for instance in instances:
            if instance.seat and instance.seat.slot.worker in past_grace:
                stranded.setdefault(instance.seat.slot.worker, []).append(instance)
    for number, instances in stranded.items():
        worker, presence = world.workers[number], world.presences[number]
        if worker.maintenance:
            continue
        beat = (
            f"{presence.heartbeat_at:%Y-%m-%dT%H:%M:%SZ}" if presence.heartbeat_at else "before the controller started"
        )
        lost = f"worker {worker.name} is {presence.health} (last heartbeat {beat})"
        if not mass_silence or presence.said_goodbye:
            yield Action("delete", _ids(instances), f"{lost}, so its instances are deleted: {_names(instances)}")
        elif fresh := [instance for instance in instances if not instance.moving]:
            yield Action(
                "replace", _ids(fresh), f"{lost} like most others, so {_names(fresh)} is kept while it is replaced"
            )


def reconcile(world: World, ages: Mapping[int, float], drain_seconds: float) -> Iterator[Action]:
    """`ages` has, for each instance that has failed or is retiring, the seconds since."""
    for model in world.models.values():
        if model.pinned:
            yield from _count(world, model)
            for instance in world.instances[model.id]:
                yield from _tend(world, model, instance, ages.get(instance.id, 0.0), drain_seconds)


def finish_drains(world: World) -> Iterator[Action]:
    seated = {instance.seat.slot.worker for group in world.instances.values() for instance in group if instance.seat}
    assigned = {slot.worker for shares in world.shares.values() for slot in shares}
    for worker in (worker for worker in world.workers.values() if worker.draining):
        status = world.presences[worker.id].status
        empty = status and not status.holdings and not status.instances and worker.id not in seated | assigned
        if empty or not world.alive(worker.id):
            how = "is drained" if empty else "was lost while draining"
            if worker.deleting:
                yield Action("dismiss", (worker.id,), f"worker {worker.name} {how}, and is deleted")
            elif empty or worker.id not in seated:  # in maintenance, its instances would never be cleaned up
                yield Action("hold", (worker.id,), f"worker {worker.name} {how}, and is now in maintenance")


def _count(world: World, model: ModelRow) -> Iterator[Action]:
    wanted = model.replicas if model.backend == "builtin" else 0
    staying = [instance for instance in world.instances[model.id] if not world.outgoing(instance)]
    for _ in range(wanted - len(staying)):
        yield Action("create", (model.id,), f"{model.name} has {len(staying)} of {wanted} instances")
    staying.sort(key=lambda instance: (not world.runs(instance), instance.seat is None, instance.id))
    for instance in staying[wanted:]:
        yield Action("retire", (instance.id,), f"{instance.name} retires, as {model.name} wants {wanted} instances")
    # Make before break: each outgoing instance serves until one more replacement does.
    outgoing = [i for i in world.instances[model.id] if world.outgoing(i) and not i.retiring]
    outgoing.sort(key=lambda instance: not world.runs(instance))
    for instance in outgoing[max(wanted - sum(map(world.runs, staying)), 0) :]:
        if instance.seat and world.alive(instance.seat.slot.worker):
            yield Action("retire", (instance.id,), f"{instance.name} retires, as its replacement runs")


def _tend(world: World, model: ModelRow, instance: InstanceRow, age: float, drain_seconds: float) -> Iterator[Action]:
    report, seat, only = world.report(instance), instance.seat, (instance.id,)
    if seat and not world.alive(seat.slot.worker):
        return
    if seat and seat.slot.device not in world.hosts[seat.slot.worker].budgets:
        yield Action("delete", only, f"{instance.name} is deleted, as its device {seat.slot.device} has failed")
    elif seat and seat.room.claim_bytes > world.hosts[seat.slot.worker].budgets[seat.slot.device]:
        yield Action("delete", only, f"{instance.name} is deleted, as the budget of {seat.slot.device} has shrunk")
    elif instance.retiring:
        unheard = seat and world.presences[seat.slot.worker].status is None
        if not unheard and (not report or report.state != "running" or report.idle):
            yield Action("delete", only, f"{instance.name} has retired")
        elif age >= drain_seconds:
            yield Action("delete", only, f"{instance.name} is deleted, as its requests outlasted {drain_seconds:g} s")
    elif report and report.state == "error" and model.restart_on_error:
        if age >= backoff(instance.restart_count + 1, FIRST_RESTART, LONGEST_RESTART):
            yield Action("restart", only, f"{instance.name} restarts after an error: {report.message}")


def _ids(instances: list[InstanceRow]) -> tuple[int, ...]:
    return tuple(instance.id for instance in instances)


def _names(instances: list[InstanceRow]) -> str:
    return ", ".join(instance.name for instance in instances)
