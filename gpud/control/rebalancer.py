"""Rebalancing a model: on request, and by itself when the traffic or a change of the pool promises a clear gain."""

import logging
from typing import Literal

import numpy as np

from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.control.fleet.maintenance import moves_between
from gpud.control.placement import balance, extras, spreading, traffic
from gpud.control.placement.allocation import Allocation, Demand, ExpertAssignment
from gpud.control.state import ClusterState
from gpud.control.traffic import ExpertTraffic
from gpud.errors import Conflict
from gpud.loop import Loop
from gpud.protocol.records import Moves

log = logging.getLogger(__name__)

LEAST_TOKENS = 32
"""For each expert, on average. Fewer say more about chance than about the traffic."""
CLEAR_GAIN = 1.15
"""Of a whole step, of which the experts are only a part."""
HALF_LIFE_SECONDS = 600.0

_Ground = Literal["traffic", "speed", "bytes"]


class Rebalancer:
    """Moves a serving model's experts. It plans outside the lock, as that takes long enough to hold up heartbeats."""

    def __init__(self, state: ClusterState, counts: ExpertTraffic) -> None:
        self.loop = Loop("rebalancer", self.watch, 30.0)
        self._state, self._counts = state, counts
        self._promising: set[int] = set()
        self._judged: dict[int, object] = {}
        """By model: the pool as it was when spreading the model was last considered."""
        self._watched_at = state.clock()

    def rebalance(self, name: str, dry_run: bool) -> Moves:
        state = self._state
        with state.lock:
            model = state.store.models.named(name)
            if model.pinned is None or model.id in state.shortfalls:
                cause = state.shortfalls.get(model.id, "it is still downloading")
                raise Conflict(f"{name} cannot be rebalanced: {cause}")
            if not model.outside and not model.pinned.footprint.experts:
                raise Conflict(f"{name} is a dense model, with no experts to rebalance")
            allocation, demand, tokens = self._facts(world := state.world(), model)
        ground: _Ground
        if faster := spreading.plan(allocation, demand):
            assignment, ground = faster, "speed"
        elif evened := traffic.plan(allocation, demand, tokens) if tokens is not None else None:
            assignment, ground = evened, "traffic"
        elif model.hot is None and not demand.engine:
            assignment, ground = balance.spread(allocation, demand), "bytes"
        else:
            return Moves([], dry_run)
        if not dry_run and not self._adopt(allocation, demand, assignment, ground):
            raise Conflict(f"the pool changed while {name}'s moves were being planned; try again")
        return Moves(moves_between(world, demand, assignment), dry_run)

    def watch(self) -> float:
        self._follow_the_pool()
        self._follow_the_traffic()
        return min(max(self._state.settings.settle_seconds, 1.0), 60.0)

    def _follow_the_pool(self) -> None:
        """Spread a model over the workers that have stayed healthy. Only a change of the pool reopens that question."""
        state = self._state
        with state.lock:
            models = [
                model for model in state.store.models if model.pinned and model.pinned.footprint.is_worth_spreading
            ]
        self._judged = {model.id: self._judged.get(model.id) for model in models}
        for model in models:
            with state.lock:
                world = state.world()
                allocation = Allocation(world.hosts.values(), world.demands())
                demand = allocation.demands.get(model.id)
                if demand is None or model.id in state.shortfalls or not world.is_settled(allocation, demand):
                    continue
                steady = world.settled_hosts(state.clock(), state.settings.settle_seconds)
            others = {number: held for number, held in allocation.assignments.items() if number != model.id}
            pool = steady, others, allocation.placements, demand.copies
            if pool != self._judged[model.id]:
                faster = spreading.plan(Allocation(steady, allocation.demands.values()), demand)
                if faster is None or self._adopt(allocation, demand, faster, "speed"):
                    self._judged[model.id] = pool

    def _follow_the_traffic(self) -> None:
        """A gain counts when it is seen twice running, so that a burst moves nothing."""
        state, promising = self._state, set()
        with state.lock:
            fading = 0.5 ** ((state.clock() - self._watched_at) / HALF_LIFE_SECONDS)
            self._watched_at = state.clock()
            busy = self._counts.fade(fading, state.store.models.by_id)
        for number in busy:
            with state.lock:
                if (model := state.store.models.by_id.get(number)) is None or number in state.shortfalls:
                    continue
                allocation, demand, tokens = self._facts(world := state.world(), model)
                settled = world.is_settled(allocation, demand)
            if tokens is None or not settled:
                continue
            evened = traffic.plan(allocation, demand, tokens)
            if (
                evened
                and evened != demand.assignment
                and traffic.gain(allocation, demand, tokens, evened) >= CLEAR_GAIN
            ):
                if number in self._promising:
                    self._adopt(allocation, demand, evened, "traffic")
                else:
                    promising.add(number)
        self._promising = promising

    def _facts(self, world: World, model: ModelRow) -> tuple[Allocation, Demand, np.ndarray | None]:
        tokens = self._counts.recent(model.id)
        allocation = Allocation(world.hosts.values(), world.demands())
        return (
            allocation,
            allocation.demands[model.id],
            None if tokens is None or tokens.mean() < LEAST_TOKENS else tokens,
        )

    def _adopt(self, allocation: Allocation, demand: Demand, assignment: ExpertAssignment, ground: _Ground) -> bool:
        """Unless the plan is out of date."""
        state = self._state
        with state.store.transaction():
            if (model := state.store.models.by_id.get(demand.id)) is None:
                return False
            now = self._facts(state.world(), model)[0]
            if (now.hosts, now.free, now.assignments) != (allocation.hosts, allocation.free, allocation.assignments):
                return False
            loads = sum(len(move.experts) for move in balance.transfers(demand.assignment, assignment) if move.target)
            if assignment != demand.assignment:
                line = f"rebalancing by {ground} loads {loads} experts"
                hot = None if ground == "bytes" else extras.allowance(allocation, demand, assignment)
                state.store.assign(model, dict(demand.assignment), assignment)
                state.store.models.change(model, hot=hot)
                state.store.events.add("model.changed", model.id, model.name, None, line)
                log.info("%s: %s", model.name, line)
        if ground == "traffic":
            self._counts.start_afresh(demand.id)  # the next plan answers only to what comes after this one
        return True
