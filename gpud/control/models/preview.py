"""Where a model would go, if it were deployed beside those that the pool has."""

from concurrent.futures import ThreadPoolExecutor

from gpud.checkpoint.remote import FILES_AT_ONCE, RemoteCheckpoint
from gpud.control.decide.rows import ModelRow
from gpud.control.models.pinning import outline_own
from gpud.control.placement.allocation import Demand
from gpud.control.placement.placement import place
from gpud.control.placement.shortfall import Shortfall
from gpud.control.state import ClusterState
from gpud.errors import Conflict, Invalid
from gpud.protocol.expert_set import NONE
from gpud.protocol.records import Build, Portion, Split


def split_of(state: ClusterState, row: ModelRow) -> Split:
    """Raises Conflict if it does not fit."""
    outcome = _try_placing(state, row)
    if isinstance(outcome, Shortfall):
        raise Conflict(outcome.message)
    return outcome


def shortfall_of(state: ClusterState, row: ModelRow) -> Shortfall | None:
    outcome = _try_placing(state, row)
    return outcome if isinstance(outcome, Shortfall) else None


def judge_builds(state: ClusterState, row: ModelRow, remote: RemoteCheckpoint) -> list[Build]:
    """Each GGUF model of a repository, as `row` would deploy it."""

    def judge(file: str, size: int) -> Build:
        try:
            split_of(state, outline_own(row, remote.manifest(file)))
        except (Conflict, Invalid) as error:
            return Build(file, size, fits=False, reason=str(error))
        return Build(file, size, fits=True)

    builds = remote.builds()
    with ThreadPoolExecutor(FILES_AT_ONCE, "builds") as pool:
        return list(pool.map(judge, builds, builds.values()))


def _try_placing(state: ClusterState, row: ModelRow) -> Split | Shortfall:
    instances = [-1 - n for n in range(row.wanted_instances)]
    demand = Demand(0, row.name, row.cluster, row.worker_selector, row.sizing, row.expert_copies, unplaced=instances)
    with state.lock:
        state.store.check_cluster(row.cluster)
        world = state.world()
        plan = place(list(world.hosts.values()), [*world.demands(), demand._replace(engine=world.engine(row))])
    if 0 in plan.shortfalls:
        return plan.shortfalls[0]
    assignment, placements = plan.assignments[0], [plan.placements[n] for n in instances]
    portions = []
    for device in sorted(assignment.keys() | {device for placement in placements for device in placement.devices}):
        experts = assignment.get(device, NONE)
        memories = [placement.memory for placement in placements if device in placement.devices]
        portion = Portion(
            worker=world.hosts[device.worker].name,
            device=device.name,
            experts=len(experts),
            expert_bytes=demand.footprint.bytes_of(experts),
            instances=len(memories),
            instance_bytes=sum(memory.claim_bytes for memory in memories),
            max_context=min((memory.context for memory in memories), default=None),
        )
        portions.append(portion)
    return Split(row.name, portions)
