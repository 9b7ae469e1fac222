"""What operators do to a running pool: drain, resume, change or delete a worker."""

import logging

from msgspec import UNSET

from gpud.control.decide import views
from gpud.control.decide.rows import WorkerRow
from gpud.control.decide.world import World
from gpud.control.placement import balance
from gpud.control.placement.allocation import Demand, DeviceRef, ExpertAssignment, InstancePlacement
from gpud.control.placement.placement import place
from gpud.control.state import ClusterState
from gpud.errors import Conflict
from gpud.protocol.records import Move, Moves, Worker, WorkerChange

log = logging.getLogger(__name__)


class Maintenance:
    """The operations on one worker. None of them takes a model's last copies or instances away from a living one."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self._store = state, state.store

    def drain(self, name: str, dry_run: bool) -> Moves:
        with self._store.transaction():
            worker = self._store.workers.named(name)
            moves = _drain_moves(self._state.world(), worker)
            if not dry_run:
                self._store.workers.change(worker, draining=True, drain_failure="")
                log.info("draining worker %s", name)
        return Moves(moves, dry_run)

    def change(self, name: str, change: WorkerChange) -> None:
        fields = change.given()
        if change.maintenance is not UNSET:
            fields["drain_failure"] = ""
        if change.maintenance is False:  # which also calls off a drain
            fields |= {"draining": False, "deleting": False}
        with self._store.transaction():
            if change.cluster is not UNSET:
                self._store.check_cluster(change.cluster)
            self._store.workers.change(self._store.workers.named(name), **fields)

    def delete(self, name: str) -> Worker | None:
        """A living worker that holds something is drained first, and its record is returned."""
        draining = None
        with self._store.transaction():
            worker, world = self._store.workers.named(name), self._state.world()
            if world.alive(worker.id) and not world.vacant(worker.id):
                _drain_moves(world, worker)
                worker = self._store.workers.change(worker, draining=True, deleting=True, drain_failure="")
                draining = views.worker(world, worker)
            else:
                self._store.remove_worker(worker)
        log.info("draining worker %s, to delete it" if draining else "deleted worker %s", name)
        return draining


def moves_between(world: World, demand: Demand, after: ExpertAssignment) -> list[Move]:
    return [
        Move(
            demand.name, _label(world, source), _label(world, target), len(experts), demand.footprint.bytes_of(experts)
        )
        for source, target, experts in balance.transfers(demand.assignment, after)
    ]


def _drain_moves(world: World, worker: WorkerRow) -> list[Move]:
    """Raises Conflict unless the others can take all that the worker has."""
    hosts = [host._replace(availability="draining") if host.id == worker.id else host for host in world.hosts.values()]
    demands: list[Demand] = []
    replaced: dict[int, tuple[str, InstancePlacement]] = {}
    for demand in world.demands():
        leaving = [placement for placement in demand.placements if placement.device.worker == worker.id]
        stand_ins = {-1 - len(replaced) - n: (demand.name, placement) for n, placement in enumerate(leaving)}
        replaced |= stand_ins
        staying = [placement for placement in demand.placements if placement not in leaving]
        unplaced = [*stand_ins, *demand.unplaced]
        demands.append(demand._replace(placements=staying, outgoing=[*demand.outgoing, *leaving], unplaced=unplaced))
    plan, moves = place(hosts, demands), []
    for demand in demands:
        homeless = any(n in replaced and n not in plan.placements for n in demand.unplaced)
        if homeless or any(device.worker == worker.id for device in plan.assignments[demand.id]):
            raise Conflict(f"worker {worker.name} cannot be drained, because without it {plan.shortfalls[demand.id]}")
        if any(device.worker == worker.id for device in demand.assignment):
            moves += moves_between(world, demand, plan.assignments[demand.id])
    for number, (name, old) in replaced.items():
        new = plan.placements[number]
        size = new.memory.claim_bytes * len(new.devices)
        moves.append(Move(name, _label(world, old.device), _label(world, new.device), 0, size, instances=1))
    return moves


def _label(world: World, device: DeviceRef | None) -> str | None:
    return f"{world.workers[device.worker].name}/{device.name}" if device else None
