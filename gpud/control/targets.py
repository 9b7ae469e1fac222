"""From the placement to what each worker is told, so that a copy is dropped only once nobody needs it.

A move takes three steps: the new copy is loaded, the routes leave the old one, and the old one leaves its target.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpud.control.board import Shares
from gpud.control.rows import InstanceRow, ModelRow, WorkerRow
from gpud.control.world import World
from gpud.expert_set import NONE, ExpertSet
from gpud.experts.messages import pair_key
from gpud.tokens import INFER, forwarding_token, token_hash
from gpud.wire import Credentials, InstanceTarget, ModelTarget, Peer, Target

ACK_SECONDS = 5.0


class Routing(NamedTuple):
    routes: dict[int, ExpertSet]
    """By worker."""
    needed: Shares
    """Copies that are no longer assigned, but whose replacements are not loaded yet."""


def route(world: World, model: int) -> Routing:
    shares, loaded = world.shares[model], world.loaded(model)
    living = {slot: experts for slot, experts in shares.items() if world.alive(slot.worker)}
    arriving = ExpertSet.union(experts - loaded.get(slot, NONE) for slot, experts in living.items())
    settled = ExpertSet.union(experts & loaded.get(slot, NONE) for slot, experts in living.items())
    needed: Shares = {}
    if shares:
        for slot, experts in loaded.items():
            old = experts - shares.get(slot, NONE)
            # A copy that was displaced must make room. Waiting only for some other copy, it cannot hold that up.
            patient = world.hosts[slot.worker].standing == "leaving"
            if old := old - (settled - arriving if patient else settled):
                needed[slot] = old

    routes: dict[int, ExpertSet] = defaultdict(ExpertSet)
    for slot, experts in loaded.items():
        routes[slot.worker] |= experts & shares.get(slot, NONE) | needed.get(slot, NONE)
    for slot, experts in living.items():
        if world.presences[slot.worker].status is None:  # the controller has restarted, and the worker may well serve
            routes[slot.worker] |= experts
    # A worker that the controller has lost stays a last resort: the routers may still reach it.
    served = ExpertSet.union(routes.values())
    for slot, experts in shares.items():
        if slot not in living and not world.presences[slot.worker].said_goodbye:
            routes[slot.worker] |= experts - served
    return Routing({worker: experts for worker, experts in routes.items() if experts}, needed)


def peer_of(worker: WorkerRow, caller: int, guarded: bool) -> Peer:
    key = pair_key(_channel_secret(worker, guarded), caller)
    return Peer(id=worker.id, name=worker.name, boot=worker.boot, endpoint=worker.introduction.endpoint, key=key)


class Targets:
    def __init__(self, epoch: str) -> None:
        self.current: dict[int, Target] = {}
        self.routes: dict[int, dict[int, ExpertSet]] = {}
        """By model and worker."""
        self._epoch, self._serial = epoch, 0
        self._rerouted_at: dict[int, float] = {}

    def update(self, world: World, credentials: Credentials, now: float) -> list[int]:
        """Returns the workers whose target has changed."""
        models: dict[int, list[ModelTarget]] = defaultdict(list)
        peers: dict[int, set[int]] = defaultdict(set)
        callers: dict[int, set[int]] = defaultdict(set)
        routings = {model.id: route(world, model.id) for model in world.models.values() if model.pinned}
        self._rerouted_at = {
            model: self._rerouted_at[model] if routing.routes == self.routes.get(model) else now
            for model, routing in routings.items()
        }
        self.routes = {model: routing.routes for model, routing in routings.items()}
        for number, routing in routings.items():
            for worker, target in self._model_targets(world, world.models[number], routing, now).items():
                models[worker].append(target)
                peers[worker].update(target.routes)
                # Ahead of the routes, so that a worker knows its callers before they call.
                callers[worker].update(_routers(world, number))

        before, self.current, changed = self.current, {}, []
        for worker in world.workers.values():
            if world.presences[worker.id].status is None:
                continue  # until it says what it holds, nobody knows what it must keep
            old = before.get(worker.id)
            guarded = credentials.guarded
            target = Target(
                version=old.version if old else "",
                worker_id=worker.id,
                models=models[worker.id],
                peers=[peer_of(world.workers[other], worker.id, guarded) for other in sorted(peers[worker.id])],
                lost=sorted(
                    {s.worker for m in models[worker.id] for s in world.shares[m.id] if not world.alive(s.worker)}
                ),
                callers=sorted(callers[worker.id] - {worker.id}),
                channel_secret=_channel_secret(worker, guarded),
                credentials=Credentials(
                    guarded=guarded, roles=credentials.roles | {token_hash(forwarding_token(worker.secret)): INFER}
                ),
            )
            if target != old:
                self._serial += 1
                target = replace(target, version=f"{self._epoch}.{self._serial}")
                changed.append(worker.id)
            self.current[worker.id] = target
        return changed

    def _model_targets(self, world: World, model: ModelRow, routing: Routing, now: float) -> Mapping[int, ModelTarget]:
        assert model.pinned and model.folder
        experts: dict[int, dict[str, ExpertSet]] = defaultdict(dict)
        kept = routing.needed if self._acknowledged(world, model.id, now) else world.loaded(model.id)
        for slot in sorted(world.shares[model.id].keys() | kept.keys()):
            experts[slot.worker][slot.device] = world.shares[model.id].get(slot, NONE) | kept.get(slot, NONE)
        instances: dict[int, list[InstanceTarget]] = defaultdict(list)
        for instance in world.instances[model.id]:
            if instance.seat:
                instances[instance.seat.slot.worker].append(_instance_target(instance))
        return {
            worker: ModelTarget(
                id=model.id,
                name=model.name,
                fingerprint=model.pinned.fingerprint,
                folder=model.folder,
                experts=experts[worker],
                instances=instances[worker],
                routes={other: held for other, held in routing.routes.items() if other != worker}
                if instances[worker]
                else {},
            )
            for worker in experts.keys() | instances.keys()
        }

    def _acknowledged(self, world: World, model: int, now: float) -> bool:
        """Whether every router has the model's current routes, or has had its time."""
        if (age := now - self._rerouted_at[model]) >= ACK_SECONDS:
            return True
        return age > 0 and all(
            worker in self.current and world.presences[worker].target_version == self.current[worker].version
            for worker in _routers(world, model)
            if world.alive(worker)
        )


def _routers(world: World, model: int) -> set[int]:
    return {instance.seat.slot.worker for instance in world.instances[model] if instance.seat}


def _channel_secret(worker: WorkerRow, guarded: bool) -> bytes:
    return worker.secret if guarded or worker.introduction.guarded else b""


def _instance_target(instance: InstanceRow) -> InstanceTarget:
    assert instance.seat
    return InstanceTarget(
        id=instance.id,
        name=instance.name,
        attempt=instance.restart_count,
        device=instance.seat.slot.device,
        retiring=instance.retiring,
        **instance.seat.room._asdict(),
    )
