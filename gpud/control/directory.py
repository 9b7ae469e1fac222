"""Makes the directory that requests read."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpud.control.decide import views
from gpud.control.decide.reconcile import TRIES
from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.control.state import ClusterState
from gpud.experts.channel.messages import CONTROLLER
from gpud.protocol.directory import Directory, DirectoryEntry, Server
from gpud.tokens import relay_token


def directory_of(state: ClusterState, world: World) -> Directory:
    """Needs the state's lock."""
    awaited, notes = _awaited(world, state.liveness.past_grace(state.clock())), state.notes()
    models = {
        name: _entry(world, notes, model, awaited, state.restarts) for name, model in state.store.models.by_name.items()
    }
    aliases = {alias: name for name, model in state.store.models.by_name.items() for alias in model.aliases}
    return Directory(models=models, aliases=aliases, awaited=awaited)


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


def _entry(
    world: World, notes: views.Notes, model: ModelRow, awaited: Collection[int], restarts: Mapping[int, int]
) -> DirectoryEntry:
    entry = DirectoryEntry(
        id=model.id,
        cluster=model.cluster,
        created=int(model.created_at.timestamp()),
        generates=model.backend != "experts",
        builtin=model.backend == "builtin",
        chat_template=model.chat_template,
        has_served=model.has_served and model.replicas > 0,
    )
    if not entry.generates:
        return entry
    placements = [instance.placement for instance in world.instances[model.id] if not instance.retiring]
    context = min((placement.memory.context for placement in placements if placement), default=None)
    running, doubtful, starting = [], [], []
    for instance in world.instances[model.id]:
        if instance.placement is None or instance.retiring or world.cut_off(instance):
            continue
        worker, report = world.workers[instance.placement.device.worker], world.report(instance)
        server = Server(
            id=worker.id,
            name=worker.name,
            address=worker.info.address,
            token=relay_token(worker.secret, CONTROLLER),
            instance=instance.name,
            context=instance.placement.memory.context,
        )
        ran_when_last_heard = report is not None and report.state == "running"
        if world.runs(instance) and not world.health[worker.id].stopping:
            running.append(server)
        elif worker.id in awaited and (ran_when_last_heard or world.unheard([worker.id])):
            doubtful.append(server)
        elif world.alive(worker.id) and (report is None or report.state != "error" or model.restart_on_error):
            starting.append(instance.id)
    # One that keeps failing is not worth a long wait.
    entry = replace(entry, context=context, starting=any(restarts.get(number, 0) < TRIES for number in starting))
    if running or doubtful:
        return replace(entry, running=tuple(running), doubtful=tuple(doubtful))
    record = views.model(world, notes, model)
    cause = f": {record.state_message}" if record.state_message else ""
    reports = filter(None, map(world.report, world.instances[model.id]))
    stays_failed = not starting and any(report.state == "error" for report in reports)
    outage = f"{model.name} is {record.state}{cause}"
    return replace(entry, outage=outage, has_served=entry.has_served and not stays_failed)


def newest_worker(state: ClusterState) -> int:
    """The highest id that any worker has had, also one that was deleted. Needs the state's lock."""
    query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'workers'"
    return int(state.store.db.execute(query).fetchone()[0])
