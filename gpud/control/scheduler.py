"""Carries out what the pure functions decide: cleaning, reconciling, placing, and the workers' targets."""

import logging
from collections.abc import Iterable

from gpud.control import balance, reconcile
from gpud.control.board import Board
from gpud.control.placement import place
from gpud.control.reconcile import Action
from gpud.control.rows import InstanceRow, wall_time
from gpud.control.state import State
from gpud.control.world import World

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, state: State) -> None:
        self._state = state
        self._since: dict[tuple[int, int, bool], float] = {}
        self._improved_at = state.clock()

    def clean(self) -> bool:
        """Returns whether anything changed."""
        state = self._state
        with state.store.transaction():
            if not (lost := state.liveness.past_grace(state.clock())):
                return False
            return self._apply(reconcile.clean(state.world(), lost, state.liveness.mass_silence))

    def reconcile(self) -> list[int]:
        """Returns the workers whose target changed."""
        state = self._state
        with state.lock:
            now = state.clock()
            with state.store.transaction():
                world = state.world()
                for _ in range(3):  # an action can call for another: an instance retires, goes, and is replaced
                    actions = reconcile.reconcile(world, self._ages(world, now), state.settings.drain_seconds)
                    if not (self._apply(actions) or self._apply(reconcile.finish_drains(world))):
                        break
                    world = state.world()
                if self._improve(world, now):
                    world = state.world()
                if self._place(world):
                    world = state.world()
            state.liveness.presences = {worker: world.presences[worker] for worker in world.workers}
            return state.targets.update(world, state.credentials(), now)

    def _ages(self, world: World, now: float) -> dict[int, float]:
        timed = [
            (instance.id, instance.restart_count, instance.retiring)
            for instances in world.instances.values()
            for instance in instances
            if instance.retiring or ((report := world.report(instance)) and report.state == "error")
        ]
        self._since = {key: self._since.get(key, now) for key in timed}
        return {key[0]: now - since for key, since in self._since.items()}

    def _apply(self, actions: Iterable[Action]) -> bool:
        todo = list(actions)
        for action in todo:
            log.log(logging.WARNING if action.verb in ("replace", "restart") else logging.INFO, "%s", action.reason)
            for number in action.ids:
                self._do(action.verb, number)
        return bool(todo)

    def _do(self, verb: str, number: int) -> None:
        store = self._state.store
        if verb == "create":
            model = store.models.by_id[number]
            store.instances.add(InstanceRow(name=f"{model.name}-{model.instances_made}", model=model.id))
            store.models.change(model, instances_made=model.instances_made + 1)
        elif verb == "hold":
            store.workers.change(store.workers.by_id[number], draining=False, maintenance=True)
        elif verb == "dismiss":
            self._state.remove_worker(store.workers.by_id[number])
        elif (instance := store.instances.by_id.get(number)) is None:
            return
        elif verb == "delete" or instance.seat is None:
            store.instances.remove(instance)
        elif verb == "restart":
            store.instances.change(instance, restart_count=instance.restart_count + 1, last_restart_at=wall_time())
        else:
            store.instances.change(instance, **{"retiring" if verb == "retire" else "moving": True})

    def _place(self, world: World) -> bool:
        state, hosts = self._state, world.hosts
        plan = place(list(hosts.values()), world.demands())
        for model, shortfall in plan.shortfalls.items():
            if model not in state.shortfalls and any(host.standing == "up" for host in hosts.values()):
                log.warning("%s", shortfall)
        state.shortfalls = plan.shortfalls
        for number, seat in plan.seats.items():
            instance = state.store.instances.change(state.store.instances.by_id[number], seat=seat)
            place_name = f"{hosts[seat.slot.worker].name}/{seat.slot.device}"
            log.info("%s goes to %s, with a context of %d tokens", instance.name, place_name, seat.room.context)
        moved = {model: shares for model, shares in plan.shares.items() if shares != world.shares[model]}
        for model, shares in moved.items():
            state.assign(world.models[model], world.shares[model], shares)
            split = ", ".join(
                f"{len(experts)} on {hosts[slot.worker].name}/{slot.device}"
                for slot, experts in shares.items()
                if world.alive(slot.worker)
            )
            log.info("%s's experts: %s", world.models[model].name, split or "none")
        return bool(plan.seats or moved)

    def _improve(self, world: World, now: float) -> bool:
        """Now and then, move one settled model to a clearly better place among the workers that have stayed healthy."""
        state, settle = self._state, self._state.settings.settle_seconds
        if now - self._improved_at < settle / 4:
            return False
        self._improved_at = now
        hosts = [
            host._replace(standing="held")
            if host.standing == "up" and now - world.presences[host.id].since < settle
            else host
            for host in world.hosts.values()
        ]
        demands = world.demands()
        board = Board(hosts, demands)
        for demand in demands:
            if demand.unseated or demand.outgoing or not demand.shares or board.counted(demand) != demand.loaded:
                continue
            if (n := balance.better_seat(board, demand)) is not None:
                instance = world.instances[demand.id][n]
                return self._apply([Action("replace", (instance.id,), f"{instance.name} moves to a better device")])
            if shares := balance.better_shares(board, demand):
                log.info("%s's experts move to better devices", demand.name)
                state.assign(world.models[demand.id], world.shares[demand.id], shares)
                return True
        return False
