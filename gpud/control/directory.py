"""Makes the directory that requests read."""

from collections.abc import Collection

from gpud.control.decide import views
from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.control.state import ClusterState
from gpud.protocol.directory import Directory, DirectoryEntry, Server
from gpud.tokens import forwarding_token


def directory_of(state: ClusterState, world: World, roles: dict[str, str], trusted: list[tuple[str, str]]) -> Directory:
    """Needs the state's lock."""
    awaited, notes = _awaited(world, state.liveness.past_grace(state.clock())), state.notes()
    models = {name: _entry(world, notes, model, awaited) for name, model in state.store.models.by_name.items()}
    aliases = {alias: name for name, model in state.store.models.by_name.items() for alias in model.aliases}
    keys = {key.key_hash: key.limits for key in state.store.keys}
    return Directory(models=models, aliases=aliases, awaited=awaited, roles=roles, keys=keys, trusted=trusted)


def _awaited(world: World, past_grace: Collection[int]) -> frozenset[int]:
    """A missed ping may mean no more than a busy moment, so it takes missed heartbeats or the end of the grace.

    A worker that said goodbye ends its own requests, with the reason.
    """
    return frozenset(
        worker
        for worker, health in world.health.items()
        if worker in world.workers
        if health.said_goodbye or (health.state != "not_ready" and worker not in past_grace)
    )


def _entry(world: World, notes: views.Notes, model: ModelRow, awaited: Collection[int]) -> DirectoryEntry:
    created = int(model.created_at.timestamp())
    if model.backend == "experts":
        return DirectoryEntry(created=created, generates=False)
    placements = [instance.placement for instance in world.instances[model.id] if not instance.retiring]
    context = min((placement.memory.context for placement in placements if placement), default=None)
    running, doubtful = [], []
    for instance in world.instances[model.id]:
        if instance.placement is None or instance.retiring or world.cut_off(instance):
            continue
        worker, report = world.workers[instance.placement.device.worker], world.report(instance)
        server = Server(
            id=worker.id, name=worker.name, address=worker.info.address, token=forwarding_token(worker.secret)
        )
        ran_when_last_heard = report is not None and report.state == "running"
        if world.runs(instance):
            running.append(server)
        elif worker.id in awaited and (ran_when_last_heard or world.unheard([worker.id])):
            doubtful.append(server)
    if running or doubtful:
        return DirectoryEntry(created=created, context=context, running=tuple(running), doubtful=tuple(doubtful))
    record = views.model(world, notes, model)
    cause = f": {record.state_message}" if record.state_message else ""
    return DirectoryEntry(created=created, context=context, outage=f"{model.name} is {record.state}{cause}")
