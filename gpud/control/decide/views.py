"""The API's records, with their states, worked out from the world. None claims what is not known."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpud.control.decide.copies import copy_sets
from gpud.control.decide.rows import ClusterRow, InstanceRow, ModelRow, Row, WorkerRow
from gpud.control.decide.world import World
from gpud.control.placement.shortfall import Shortfall
from gpud.protocol import records
from gpud.protocol.expert_set import NONE
from gpud.protocol.records import UNKNOWN
from gpud.protocol.wire import DeviceInfo, ExpertStatus, Status
from gpud.sizes import format_size


class Download(NamedTuple):
    """How far a model's checkpoint has come, in bytes."""

    done: int = 0
    total: int = 0
    failure: str = ""
    shortfall: Shortfall | None = None
    """What keeps it from starting."""


class Notes(NamedTuple):
    """What a model's state needs beside the world. Both are by model."""

    shortfalls: Mapping[int, Shortfall]
    downloads: Mapping[int, Download]
    alone: bool
    """The daemon's own worker is the only one, so a model that does not fit has nothing to wait for."""


class _Condition(NamedTuple):
    """Of a model."""

    state: records.ModelState
    message: str
    progress: float


def common(row: Row) -> dict[str, Any]:
    return {"id": row.id, "name": row.name, "created_at": row.created_at, "updated_at": row.updated_at}


def cluster(world: World, row: ClusterRow) -> records.Cluster:
    members = [worker for worker in world.workers.values() if worker.cluster == row.name and not worker.maintenance]
    state: records.ClusterState = "ready"
    message = ""
    if lost := [worker.name for worker in members if not world.alive(worker.id)]:
        state, message = "degraded", f"lost: {', '.join(lost)}"
    elif message := _awaited(world, (worker.id for worker in members)):
        state = UNKNOWN
    return records.Cluster(**common(row), provider=row.provider, state=state, state_message=message)


def worker_state(world: World, row: WorkerRow) -> tuple[records.WorkerState, str]:
    health = world.health[row.id]
    if row.maintenance and not row.draining:
        return "maintenance", health.cause or row.drain_failure
    if health.state != "ready":
        return health.state, health.cause
    if health.status is None:
        return UNKNOWN, "waiting for its first report"
    if row.draining:
        experts = _counts(health.status.holdings).loaded
        return "draining", f"{experts} experts and {len(health.status.instances)} instances left"
    return "ready", row.drain_failure


def worker(world: World, row: WorkerRow) -> records.Worker:
    health, info = world.health[row.id], row.info
    status = health.current_status
    state, message = worker_state(world, row)
    return records.Worker(
        **common(row),
        state=state,
        state_message=message,
        cluster=row.cluster,
        labels=row.labels,
        maintenance=row.maintenance,
        proxy_mode=row.proxy_mode,
        channel="ucx" if info.endpoint.ucx else "zeromq",
        address=info.address,
        version=info.version,
        devices=[_device(device, status) for device in info.devices],
        backends=sorted(info.backends),
        experts=_counts(status.holdings if status else ()),
        heartbeat_at=health.heartbeat_at,
    )


def _device(info: DeviceInfo, status: Status | None) -> records.Device:
    return records.Device(
        name=info.name,
        product=info.product,
        state="failed" if info.failure else "ready" if status else UNKNOWN,
        state_message=info.failure,
        budget_bytes=info.budget_bytes,
        used_bytes=status.used_bytes.get(info.name, 0) if status else 0,
    )


def instance_state(world: World, notes: Notes, row: InstanceRow) -> tuple[records.InstanceState, str]:
    if row.placement is None:
        return "pending", _why_unplaced(world, notes, world.models[row.model])
    host = world.workers[row.placement.device.worker]
    if not world.alive(host.id):
        return "unreachable", f"worker {host.name} is lost: {world.health[host.id].cause}"
    if awaited := _awaited(world, [host.id]):
        return UNKNOWN, awaited
    report = world.report(row)
    if report is None:
        return "starting", f"waiting for worker {host.name}"
    if report.state != "running":
        return report.state, report.message
    if row.retiring:
        return "paused", "finishing its requests"
    if uncovered := world.uncovered(world.models[row.model]):
        holders = (device.worker for device, held in world.assignments[row.model].items() if held & uncovered)
        if awaited := _awaited(world, holders):
            return UNKNOWN, awaited
        return "paused", f"{len(uncovered)} experts have no live copy"
    if cause := world.cut_off(row):
        return "paused", cause
    return "running", ""


def instance(world: World, notes: Notes, row: InstanceRow) -> records.Instance:
    state, message = instance_state(world, notes, row)
    home = row.placement.device.worker if row.placement else None
    report = world.report(row) if home and world.health[home].current_status else None
    holders = {device.worker for device in world.loaded(row.model)} - {home}
    return records.Instance(
        **common(row),
        state=state,
        state_message=message,
        model=world.models[row.model].name,
        worker=world.workers[home].name if home else None,
        device=row.placement.device.name if row.placement else None,
        devices=[device.name for device in row.placement.devices] if row.placement else [],
        max_context=row.placement.memory.context if row.placement else None,
        subordinate_workers=sorted(world.workers[holder].name for holder in holders) if home else [],
        restart_count=row.restart_count,
        last_restart_at=row.last_restart_at,
        version=report.version if report and report.version else None,
        command=report.command if report else [],
        port=report.port if report else None,
    )


def model(world: World, notes: Notes, row: ModelRow) -> records.Model:
    states = [instance_state(world, notes, instance) for instance in world.instances[row.id]]
    state, message, progress = _model_condition(world, notes, row, states)
    return records.Model(
        **common(row),
        state=state,
        state_message=message,
        outage=row.has_served and state in ("pending", "loading", "error"),
        progress=round(progress, 4),
        aliases=row.aliases,
        source=row.source,
        revision=Path(row.folder).name if row.repository and row.folder else None,
        cluster=row.cluster,
        backend=row.backend,
        backend_parameters=row.backend_parameters,
        env=dict.fromkeys(row.env, records.HIDDEN),
        replicas=row.replicas,
        ready_replicas=sum(state == "running" for state, _ in states),
        expert_copies=row.expert_copies,
        worker_selector=row.worker_selector,
        max_context=row.max_context,
        kv_cache_bytes=row.kv_cache_bytes,
        chat_template=row.chat_template,
        speculation=row.speculation,
        restart_on_error=row.restart_on_error,
        experts=_counts(world.live_statuses(row.id).values()),
        expert_layers=list(row.pinned.footprint.expert_layers) if row.pinned else [],
    )


def _model_condition(
    world: World, notes: Notes, row: ModelRow, instances: list[tuple[records.InstanceState, str]]
) -> _Condition:
    if row.pinned is None:
        download = notes.downloads.get(row.id, Download())
        progress = download.done / (download.total or 1)
        if download.failure:
            return _Condition("error", download.failure, progress)
        if download.shortfall:
            return _Condition("error" if notes.alone else "pending", download.shortfall.message, progress)
        sizes = f": {format_size(download.done)} of {format_size(download.total)}" if download.total else ""
        return _Condition("loading", f"downloading{sizes}", progress)
    if not row.replicas:
        return _Condition("stopped", "", 0.0)
    reported = _reported_condition(world, notes, row, instances)
    if reported.state != "ready" and (awaited := _awaited(world, _workers_that_matter(world, notes, row))):
        return _Condition(UNKNOWN, awaited, reported.progress)
    return reported


def _reported_condition(
    world: World, notes: Notes, row: ModelRow, instances: list[tuple[records.InstanceState, str]]
) -> _Condition:
    """By the reports that have come."""
    experts, levels = row.sizing.footprint.experts, world.copy_levels(row)
    assignment, loaded = world.assigned_to_living(row.id), world.loaded(row.id)
    arriving = sum(len(held - loaded.get(device, NONE)) for device, held in assignment.items())
    running = sum(state == "running" for state, _ in instances)
    if experts:
        is_placed = bool(assignment)
        progress = 1 - arriving / sum(map(len, assignment.values())) if assignment else 0.0
    else:
        is_placed = any(instance.placement for instance in world.instances[row.id])
        progress = min(running / row.replicas, 1.0)
    failures = _failures(world, row, instances)
    waits = [message for state, message in instances if state != "running"]

    serves = len(levels[0]) == experts and (running or row.backend == "experts")
    if serves:
        if running < row.wanted_instances:
            cause = [*failures, *waits, "more are being created"][0]
            return _Condition("degraded", f"{running} of {row.replicas} replicas run: {cause}", progress)
        if short := experts - len(levels[-1]):
            cause = [*failures, "loading" if arriving else "join a worker with room, or lower expert_copies"][0]
            message = f"{short} experts have fewer than {row.expert_copies} copies: {cause}"
            return _Condition("degraded", message, progress)
        return _Condition("ready", "", 1.0)
    if failures:
        return _Condition("error", failures[0], progress)
    if shortfall := notes.shortfalls.get(row.id):
        nothing_to_wait_for = notes.alone and shortfall.lacks == "memory"
        return _Condition("error" if nothing_to_wait_for else "pending", shortfall.message, progress)
    if instances and all(state == "unreachable" for state, _ in instances):
        return _Condition("pending", waits[0], progress)
    if not is_placed:
        return _Condition("pending", "waiting to be placed", 0.0)
    if arriving:
        return _Condition("loading", f"{len(levels[0])} of {experts} experts loaded", progress)
    return _Condition("loading", waits[0] if waits else "", progress)


def _failures(world: World, row: ModelRow, instances: list[tuple[records.InstanceState, str]]) -> list[str]:
    errors = [message for state, message in instances if state == "error"]
    cut_off = [world.cut_off(instance) for instance in world.instances[row.id] if world.runs(instance)]
    return [*world.load_failures(row.id), *errors, *filter(None, cut_off)]


def _why_unplaced(world: World, notes: Notes, row: ModelRow) -> str:
    if row.id not in notes.shortfalls:
        return "waiting to be placed"
    return _awaited(world, _workers_that_matter(world, notes, row)) or notes.shortfalls[row.id].message


def _workers_that_matter(world: World, notes: Notes, row: ModelRow) -> set[int]:
    """Those that have a part of the model and, if it lacks a place, those that could give it one."""
    workers = {device.worker for device in world.assignments[row.id]}
    workers |= {instance.placement.device.worker for instance in world.instances[row.id] if instance.placement}
    if row.id in notes.shortfalls and world.unheard_workers:
        demand = world.demand(row)
        workers |= {worker for worker in world.unheard_workers if demand.allows(world.hosts[worker])}
    return workers


def _awaited(world: World, workers: Iterable[int]) -> str:
    """Says which of them have yet to report to this process of the controller, if any has."""
    unheard = sorted(world.unheard_workers.intersection(workers))
    if not unheard:
        return ""
    others = f" and {len(unheard) - 1} more" if len(unheard) > 1 else ""
    return f"waiting for a first report from worker {world.workers[unheard[0]].name}{others}"


def experts(world: World, row: ModelRow, tokens: Mapping[int, int]) -> records.Experts:
    if row.pinned is None:
        return records.Experts([])
    footprint = row.pinned.footprint
    found = [
        records.Expert(layer, index, tokens.get(n * footprint.layer_experts + index, 0), [])
        for n, layer in enumerate(footprint.expert_layers)
        for index in range(footprint.layer_experts)
    ]
    for copy, members in copy_sets(world, row):
        for number in members:
            found[number].copies.append(copy)
    return records.Experts(found)


def _counts(statuses: Collection[ExpertStatus]) -> records.ExpertCounts:
    return records.ExpertCounts(
        loaded=sum(len(status.loaded) for status in statuses),
        loading=sum(status.loading for status in statuses),
        failed=sum(len(status.failed) for status in statuses),
    )
