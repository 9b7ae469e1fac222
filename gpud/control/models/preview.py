"""Where a model would go and how fast it would be, if it were deployed beside those that the pool has."""

import time
from concurrent.futures import ThreadPoolExecutor

from gpud.checkpoint.remote import FILES_AT_ONCE, RemoteCheckpoint
from gpud.control.decide.rows import ModelRow
from gpud.control.fleet.survey import PATIENCE
from gpud.control.models.pinning import outline_own
from gpud.control.placement.allocation import Allocation, Demand
from gpud.control.placement.placement import place
from gpud.control.placement.shortfall import Shortfall
from gpud.control.placement.teams import Team
from gpud.control.state import ClusterState
from gpud.errors import Conflict, Invalid
from gpud.protocol.expert_set import NONE
from gpud.protocol.records import Build, Expectation, Portion, Split

_POLL_SECONDS = 0.05


def split_of(state: ClusterState, row: ModelRow) -> Split:
    """Raises Conflict if it does not fit."""
    if row.backend == "builtin" and row.sizing.footprint.is_sizeable:
        _await_measurements(state, row.cluster)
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


def _await_measurements(state: ClusterState, cluster: str) -> None:
    state.survey.begin(state.clock())
    state.on_change()
    for _ in range(round(PATIENCE / _POLL_SECONDS)):
        with state.lock:
            if not state.survey.is_awaited(state.world(), cluster, state.clock()):
                return
        time.sleep(_POLL_SECONDS)


def _try_placing(state: ClusterState, row: ModelRow) -> Split | Shortfall:
    instances = [-1 - n for n in range(row.wanted_instances)]
    demand = Demand(0, row.name, row.cluster, row.worker_selector, row.sizing, row.expert_copies, unplaced=instances)
    with state.lock:
        state.store.check_cluster(row.cluster)
        world = state.world()
        hosts, others = list(world.hosts.values()), world.demands()
        demand = demand._replace(engine=world.engine(row))
    plan = place(hosts, [*others, demand])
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
    if row.backend != "builtin" or not placements:
        return Split(row.name, portions)
    placed = demand._replace(assignment=assignment, placements=placements)
    return Split(row.name, portions, expected=_expectations(Allocation(hosts, [*others, placed]), placed))


def _expectations(allocation: Allocation, demand: Demand) -> list[Expectation]:
    team = Team(allocation, demand, demand.assignment)
    expected = []
    for estimate in team.outlook(team.masks(demand.assignment)):
        cause, member, share = estimate.bound
        device = team.devices[member]
        assert device
        expectation = Expectation(
            workload=estimate.workload.name,
            tokens_per_second=round(estimate.tokens_per_second, 2),
            bound=cause,
            bound_at=f"{allocation.hosts[device.worker].name}/{device.name}",
            bound_share=round(share, 2),
            measured=team.is_measured,
        )
        expected.append(expectation)
    return expected
