"""The API's records, with their states, worked out from the world. Pure."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpud.control.decide.copies import copy_sets
from gpud.control.decide.rows import ClusterRow, InstanceRow, ModelRow, Row, WorkerRow
from gpud.control.decide.world import World
from gpud.control.placement.allocation import coverage
from gpud.control.placement.shortfall import Shortfall
from gpud.protocol import records
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.wire import ExpertStatus, Status
from gpud.sizes import format_size


class Download(NamedTuple):
    done: int = 0
    total: int = 0
    failure: str = ""


class Notes(NamedTuple):
    """What a model's state needs beside the world. Both are by model."""

    shortfalls: Mapping[int, Shortfall]
    downloads: Mapping[int, Download]
    alone: bool
    """The daemon's own worker is the only one, so a model that does not fit has nothing to wait for."""


def common(row: Row) -> dict[str, Any]:
    return {"id": row.id, "name": row.name, "created_at": row.created_at, "updated_at": row.updated_at}


def cluster(world: World, row: ClusterRow) -> records.Cluster:
    members = (w for w in world.workers.values() if w.cluster == row.name and not w.maintenance)
    lost = ", ".join(worker.name for worker in members if not world.alive(worker.id))
    return records.Cluster(
        **common(row),
        provider=row.provider,
        state="degraded" if lost else "ready",
        state_message=lost and f"lost: {lost}",
    )


def worker_state(world: World, row: WorkerRow) -> tuple[records.WorkerState, str]:
    health = world.health[row.id]
    if row.draining and health.state == "ready":
        status = health.status or Status()
        experts = sum(len(expert_status.loaded) for expert_status in status.holdings)
        return "draining", f"{experts} experts and {len(status.instances)} instances left"
    resting = row.maintenance and not row.draining
    return "maintenance" if resting else health.state, health.cause or row.drain_failure


def worker(world: World, row: WorkerRow) -> records.Worker:
    health, info = world.health[row.id], row.info
    status, (state, message) = health.status or Status(), worker_state(world, row)
    devices = [
        records.Device(
            name=device.name,
            product=device.product,
            state="failed" if device.failure else "ready",
            state_message=device.failure,
            budget_bytes=device.budget_bytes,
            used_bytes=status.used_bytes.get(device.name, 0),
        )
        for device in info.devices
    ]
    return records.Worker(
        **common(row),
        state=state,
        state_message=message,
        cluster=row.cluster,
        labels=row.labels,
        maintenance=row.maintenance,
        proxy_mode=row.proxy_mode,
        address=info.address,
        version=info.version,
        devices=devices,
        backends=sorted(info.backends),
        experts=_counts(status.holdings),
        heartbeat_at=health.heartbeat_at,
    )


def instance_state(world: World, notes: Notes, row: InstanceRow) -> tuple[records.InstanceState, str]:
    if row.placement is None:
        return "pending", str(notes.shortfalls.get(row.model, "waiting to be placed"))
    host = world.workers[row.placement.device.worker]
    if not world.alive(host.id):
        return "unreachable", f"worker {host.name} is lost: {world.health[host.id].cause}"
    report = world.report(row)
    if report is None:
        return "starting", f"waiting for worker {host.name}"
    if report.state != "running":
        return report.state, report.message
    if row.retiring:
        return "paused", "finishing its requests"
    if uncovered := world.uncovered(world.models[row.model]):
        return "paused", f"{len(uncovered)} experts have no live copy"
    if cause := world.cut_off(row):
        return "paused", cause
    return "running", ""


def instance(world: World, notes: Notes, row: InstanceRow) -> records.Instance:
    state, message = instance_state(world, notes, row)
    home, report = row.placement.device.worker if row.placement else None, world.report(row)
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
        version=report.version or None if report else None,
        command=report.command if report else [],
        port=report.port if report else None,
    )


def model(world: World, notes: Notes, row: ModelRow) -> records.Model:
    states = [instance_state(world, notes, instance) for instance in world.instances[row.id]]
    state, message, progress = _model_state(world, notes, row, states)
    return records.Model(
        **common(row),
        state=state,
        state_message=message,
        progress=round(progress, 4),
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
        restart_on_error=row.restart_on_error,
        experts=_counts(
            expert_status
            for device, expert_status in world.expert_statuses[row.id].items()
            if world.alive(device.worker)
        ),
        expert_layers=list(row.pinned.footprint.expert_layers) if row.pinned else [],
    )


def _model_state(
    world: World, notes: Notes, row: ModelRow, instances: list[tuple[records.InstanceState, str]]
) -> tuple[records.ModelState, str, float]:
    if row.pinned is None:
        done, total, failure = notes.downloads.get(row.id, Download())
        message = f"downloading: {format_size(done)} of {format_size(total)}" if total else "downloading"
        return "error" if failure else "loading", failure or message, done / (total or 1)
    if not row.replicas:
        return "stopped", "", 0.0

    count, loaded, shortfall = row.pinned.footprint.experts, world.loaded(row.id), notes.shortfalls.get(row.id)
    by_worker: dict[int, ExpertSet] = {}
    for device, experts in loaded.items():
        by_worker[device.worker] = by_worker.get(device.worker, NONE) | experts
    levels = coverage(by_worker.values(), row.expert_copies)
    assignment = {
        device: experts for device, experts in world.assignments[row.id].items() if world.alive(device.worker)
    }
    arriving = sum(len(experts - loaded.get(device, NONE)) for device, experts in assignment.items())
    progress = 1 - arriving / sum(map(len, assignment.values())) if assignment else 0.0
    failures = world.load_failures(row.id)
    failures += [message for state, message in instances if state == "error"]
    failures += filter(None, (world.cut_off(instance) for instance in world.instances[row.id] if world.runs(instance)))
    waits = [message for state, message in instances if state != "running"]
    running = sum(state == "running" for state, _ in instances)
    if not count:
        progress = min(running / row.replicas, 1.0)

    if len(levels[0]) == count and (running or row.backend == "experts"):
        if running < row.wanted_instances:
            cause = next(iter(failures + waits), "more are being created")
            return "degraded", f"{running} of {row.replicas} replicas run: {cause}", progress
        if short := count - len(levels[-1]):
            cause = next(iter(failures), "loading" if arriving else "join a worker with room, or lower expert_copies")
            return "degraded", f"{short} experts have fewer than {row.expert_copies} copies: {cause}", progress
        return "ready", "", 1.0
    if failures:
        return "error", failures[0], progress
    if shortfall:
        return "error" if notes.alone and shortfall.lacks == "memory" else "pending", shortfall.message, progress
    if instances and all(state == "unreachable" for state, _ in instances):
        return "pending", instances[0][1], progress
    if not (assignment or (not count and any(instance.placement for instance in world.instances[row.id]))):
        return "pending", "waiting to be placed", 0.0
    return "loading", f"{len(levels[0])} of {count} experts loaded" if arriving else next(iter(waits), ""), progress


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


def _counts(expert_statuses: Iterable[ExpertStatus]) -> records.ExpertCounts:
    counts = [
        (len(expert_status.loaded), expert_status.loading, len(expert_status.failed))
        for expert_status in expert_statuses
    ]
    return records.ExpertCounts(*(sum(count[n] for count in counts) for n in range(3)))
