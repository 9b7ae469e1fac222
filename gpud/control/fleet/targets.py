"""From the placement to what each worker is told, so that a copy is dropped only once nobody needs it.

A move takes three steps: the new copy is loaded, the routes leave the old one, and the old one leaves its target.
"""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from gpud.control.decide.routes import ModelRoutes, route
from gpud.control.decide.rows import ExternalPin, InstanceRow, ModelRow, WorkerRow
from gpud.control.decide.world import World
from gpud.control.fleet.credentials import credentials_by_worker
from gpud.control.fleet.paces import Paces
from gpud.control.placement.allocation import DeviceRef, ExpertAssignment
from gpud.experts.channel.messages import pair_key
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.speeds import PaceTarget
from gpud.protocol.wire import Credentials, EngineTarget, InstanceTarget, ModelTarget, Peer, Target

ACK_SECONDS = 5.0


def peer_of(worker: WorkerRow, caller: int, guarded: bool) -> Peer:
    key = pair_key(_channel_secret(worker, guarded), caller)
    endpoint, speeds = worker.info.endpoint, (d.speed for d in worker.info.devices if not d.failure)
    return Peer(
        id=worker.id,
        name=worker.name,
        boot=worker.boot,
        endpoint=endpoint,
        key=key,
        speed=max([1, *speeds]),
        cpu_only=all(device.name == "cpu" for device in worker.info.devices),
    )


class Targets:
    """Each worker's current target, and what the workers have yet to acknowledge."""

    def __init__(self, epoch: str) -> None:
        self.current: dict[int, Target] = {}
        self.routes: dict[int, dict[int, ExpertSet]] = {}
        """By model and worker."""
        self._epoch, self._serial = epoch, 0
        self._credentials: dict[int, Credentials] = {}
        self._credentials_from: tuple[Credentials, list[WorkerRow]] | None = None
        self._paces = Paces()
        self._rerouted_at: dict[int, float] = {}
        self._evicting: dict[tuple[int, DeviceRef], ExpertSet] = {}
        """By model and device: told to go by a target that is not acknowledged, so reports of these may be stale."""

    def update(
        self,
        world: World,
        loaded: Mapping[int, ExpertAssignment],
        credentials: Credentials,
        benchmarks: Mapping[int, list[int]],
        neighbours: Mapping[int, list[int]],
        now: float,
    ) -> list[int]:
        """`loaded` is from `reliable`, and `neighbours` from a `Survey`. Returns those whose target has changed."""
        models: dict[int, list[ModelTarget]] = defaultdict(list)
        peers: dict[int, set[int]] = defaultdict(set)
        callers: dict[int, set[int]] = defaultdict(set)
        routings, paces = route(world, loaded), self._paces.update(world)
        self._rerouted_at = {
            model: self._rerouted_at[model] if routing.routes == self.routes.get(model) else now
            for model, routing in routings.items()
        }
        self.routes = {model: routing.routes for model, routing in routings.items()}
        for number, routing in routings.items():
            kept = routing.needed if self._acknowledged(world, number, now) else loaded[number]
            routers = _routers(world, number)
            for holder, part in _model_targets(
                world, world.models[number], routing, kept, paces.get(number, {})
            ).items():
                models[holder].append(part)
                peers[holder].update(part.routes)
                # Ahead of the routes, so that a worker knows its callers before they call.
                callers[holder].update(routers)
        # A worker goes on trying a broken link after its instance has left, or nobody would learn that it is mended.
        for worker in world.workers.values():
            for other in world.health[worker.id].severed & world.workers.keys():
                peers[worker.id].add(other)
                callers[other].add(worker.id)

        lost = {model: {s.worker for s in world.assignments[model] if not world.alive(s.worker)} for model in routings}
        by_worker = self._credentials_by_worker(credentials, list(world.workers.values()))
        before, self.current, changed = self.current, {}, []
        for worker in world.workers.values():
            if world.health[worker.id].status is None:
                continue  # until it says what it holds, nobody knows what it must keep
            old = before.get(worker.id)
            guarded = credentials.guarded
            target = Target(
                version=old.version if old else "",
                worker_id=worker.id,
                models=models[worker.id],
                peers=[peer_of(world.workers[other], worker.id, guarded) for other in sorted(peers[worker.id])],
                lost=sorted({other for part in models[worker.id] for other in lost[part.id]}),
                callers=sorted(callers[worker.id] - {worker.id}),
                surveyed=[peer_of(world.workers[other], worker.id, guarded) for other in neighbours[worker.id]]
                if worker.id in neighbours
                else None,
                channel_secret=_channel_secret(worker, guarded),
                credentials=by_worker[worker.id],
                benchmarks=benchmarks.get(worker.id, []),
            )
            if target != old:
                self._serial += 1
                target = replace(target, version=f"{self._epoch}.{self._serial}")
                changed.append(worker.id)
                self._note_evictions(old or target, target)
            self.current[worker.id] = target
        return changed

    def reliable(self, world: World) -> dict[int, ExpertAssignment]:
        """By model: the loaded copies, less those that their workers have been told to drop."""
        self._evicting = {key: gone for key, gone in self._evicting.items() if self._behind(world, key[1].worker)}
        return {model.id: self._reliable(world, model.id) for model in world.models.values() if model.pinned}

    def _credentials_by_worker(self, shared: Credentials, workers: list[WorkerRow]) -> dict[int, Credentials]:
        """Kept from pass to pass, since they take several hashes for each worker."""
        if (shared, workers) != self._credentials_from:
            self._credentials, self._credentials_from = credentials_by_worker(shared, workers), (shared, workers)
        return self._credentials

    def _reliable(self, world: World, model: int) -> ExpertAssignment:
        reliable = {}
        for device, held in world.loaded(model).items():
            if target := self.current.get(device.worker):
                held &= _experts_in(target, model, device.name)
            if held := held - self._evicting.get((model, device), NONE):
                reliable[device] = held
        return reliable

    def _note_evictions(self, old: Target, new: Target) -> None:
        for model in old.models:
            for device, experts in model.experts.items():
                if gone := experts - _experts_in(new, model.id, device):
                    key = model.id, DeviceRef(new.worker_id, device)
                    self._evicting[key] = self._evicting.get(key, NONE) | gone

    def _behind(self, world: World, worker: int) -> bool:
        """Whether it has yet to acknowledge its target."""
        target, health = self.current.get(worker), world.health.get(worker)
        return health is not None and (target is None or health.target_version != target.version)

    def _acknowledged(self, world: World, model: int, now: float) -> bool:
        """Whether every router has the model's current routes, or has had its time."""
        if (age := now - self._rerouted_at[model]) >= ACK_SECONDS:
            return True
        return age > 0 and not any(self._behind(world, w) for w in _routers(world, model) if world.alive(w))


def _model_targets(
    world: World, model: ModelRow, routing: ModelRoutes, kept: ExpertAssignment, paces: Mapping[int, PaceTarget]
) -> Mapping[int, ModelTarget]:
    assert model.pinned and model.folder
    experts: dict[int, dict[str, ExpertSet]] = defaultdict(dict)
    # What a lost worker has may be a last copy by the time it returns.
    kept = kept | {
        s: h.loaded for s, h in world.expert_statuses[model.id].items() if h.loaded and not world.alive(s.worker)
    }
    for device in sorted(world.assignments[model.id].keys() | kept.keys()):
        experts[device.worker][device.name] = world.assignments[model.id].get(device, NONE) | kept.get(device, NONE)
    instances: dict[int, list[InstanceTarget]] = defaultdict(list)
    for instance in world.instances[model.id]:
        if instance.placement:
            instances[instance.placement.device.worker].append(_instance_target(instance))
    wrong_copies = sum(status.wrong_copies for status in world.expert_statuses[model.id].values())
    return {
        worker: ModelTarget(
            id=model.id,
            name=model.name,
            aliases=model.aliases,
            removed=model.removed,
            fingerprint=model.pinned.fingerprint,
            folder=model.folder,
            experts=experts[worker],
            instances=instances[worker],
            routes={other: held for other, held in routing.routes.items() if other != worker}
            if instances[worker]
            else {},
            pace=paces.get(worker),
            wrong_copies=wrong_copies if instances[worker] else 0,
            chat_template=model.chat_template if instances[worker] else None,
            drafts=model.speculation == "auto",
            engine=_engine_target(model),
        )
        for worker in experts.keys() | instances.keys()
    }


def _engine_target(model: ModelRow) -> EngineTarget | None:
    if not isinstance(model.pinned, ExternalPin):
        return None
    return EngineTarget(
        backend=model.backend,
        parameters=model.backend_parameters,
        env=model.env,
        format=model.pinned.checkpoint.format,
        files=model.pinned.stamps,
        entry=model.pinned.checkpoint.entry,
        restart_on_error=model.restart_on_error,
    )


def _experts_in(target: Target, model: int, device: str) -> ExpertSet:
    return ExpertSet.union(part.experts.get(device, NONE) for part in target.models if part.id == model)


def _routers(world: World, model: int) -> set[int]:
    return {instance.placement.device.worker for instance in world.instances[model] if instance.placement}


def _channel_secret(worker: WorkerRow, guarded: bool) -> bytes:
    return worker.secret if guarded or worker.info.guarded else b""


def _instance_target(instance: InstanceRow) -> InstanceTarget:
    assert instance.placement
    return InstanceTarget(
        id=instance.id,
        name=instance.name,
        attempt=instance.restart_count,
        device=instance.placement.device.name,
        retiring=instance.retiring,
        others=instance.placement.others,
        **instance.placement.memory._asdict(),
    )
