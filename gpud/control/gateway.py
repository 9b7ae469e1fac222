"""The way to the experts for callers without an instance: the `forward` route, Python clients, and `verify`."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from gpud.checkpoint.inventory import take_fingerprint
from gpud.checkpoint.source import Repository
from gpud.control.decide.rows import ModelRow
from gpud.control.fleet.targets import Targets, peer_of
from gpud.control.models.checkpoints import Checkpoints
from gpud.control.models.hashes import Hashes
from gpud.control.models.verification import ResidentCopy, Verifier
from gpud.control.state import ClusterState
from gpud.control.traffic import ExpertTraffic
from gpud.errors import Conflict, Unavailable
from gpud.experts.channel.client import Channel
from gpud.experts.channel.messages import CONTROLLER, ExpertCall, client_id
from gpud.experts.inputs import checked_forward, row_of
from gpud.experts.lease import Lease, Origin, Outline, Renewal, sample_experts
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore
from gpud.protocol.records import Verdict
from gpud.protocol.wire import PROTOCOL, Peer
from gpud.tokens import rehash, token_hash


class Gateway:
    def __init__(
        self,
        state: ClusterState,
        targets: Targets,
        traffic: ExpertTraffic,
        checkpoints: Checkpoints,
        hashes: Hashes,
        channel: Channel,
        suspect: Callable[[Iterable[int]], None],
        admin_hash: str,
    ) -> None:
        self._state, self._checkpoints, self._channel, self._suspect = state, checkpoints, channel, suspect
        self._targets, self._traffic, self._admin_hash = targets, traffic, admin_hash
        self._verifier = Verifier(checkpoints, hashes)
        self._routers: dict[int, Router] = {}
        self._origins: dict[int, Origin] = {}

    def refresh(self) -> None:
        """Pass the current routes on to the routers."""
        state = self._state
        with state.lock:
            for model in self._routers.keys() - state.store.models.by_id.keys():
                self._routers.pop(model).close()
            for model in self._origins.keys() - state.store.models.by_id.keys():
                del self._origins[model]
            routes = {model: self._targets.routes.get(model, {}) for model in self._routers}
            workers = {worker for held in routes.values() for worker in held} & state.store.workers.by_id.keys()
            peers = {worker: self._peer(worker) for worker in workers}
            self._channel.set_peers(peers.values())
            lost = self._lost()
            for model, router in self._routers.items():
                router.set_routes({peers[n]: held for n, held in routes[model].items() if n in peers}, lost)

    def forward(self, name: str, layer: int, x: ArrayLike, ids: ArrayLike, weights: ArrayLike) -> np.ndarray:
        model, row = self._find(name, layer)
        self._state.forwarding.append(model.id)
        try:
            total, counts = checked_forward(self._router(model), row, x, ids, weights)
        finally:
            self._state.forwarding.remove(model.id)
        self._traffic.count(model, dict(enumerate(counts.tolist(), row * len(counts))))
        return total

    def lease(self, name: str, token: str, renewal: Renewal) -> Lease:
        """`token` has been found valid, if tokens are on."""
        state, model, outline = self._state, self._serving(name), None
        if renewal.model == model.id:
            self._traffic.count(model, renewal.tokens)
        else:
            outline = Outline.of(self._checkpoints.manifest(model), state.settings.heal_seconds)
        # With tokens off here a caller is as good as the admin, and a worker may want tokens all the same.
        caller = client_id(rehash(token_hash(token) if state.settings.guarded else self._admin_hash))
        with state.lock:
            if model.id not in self._targets.routes and renewal.model == model.id:
                raise Unavailable("the controller has just started")  # no routes would be worse than the last ones
            workers = state.store.workers.by_id
            routes = {n: held for n, held in self._targets.routes.get(model.id, {}).items() if n in workers}
            self._suspect(routes.keys() & renewal.suspects)
            return Lease(
                model=model.id,
                outline=outline,
                caller=caller,
                peers=[self._peer(worker, caller) for worker in routes],
                routes=routes,
                lost=self._lost(),
                interval=state.liveness.interval,
            )

    def origin(self, name: str) -> Origin:
        model = self._serving(name)
        assert model.folder
        if (found := self._origins.get(model.id)) is None:
            files, folder = self._checkpoints.inventory(model.id), Path(model.folder)
            found = Origin(
                source=str(Repository(model.repository, folder.name)) if model.repository else model.folder,
                fingerprint=take_fingerprint(folder, files.config, files.tensors, files.stamps),
                expert_samples=sample_experts(self._checkpoints.manifest(model), folder),
            )
            with self._state.lock:
                self._origins[model.id] = found
        return found

    def verify(self, name: str, layer: int) -> Verdict:
        if layer == 0 and _is_dense(dense := self._state.store.models.named(name)):
            return Verdict(0, self._verifier.dense_faults(dense))
        model, row = self._find(name, layer)
        assert model.pinned
        experts, size = model.pinned.footprint.layer_experts, model.pinned.footprint.expert_sizes[row]
        with self._state.lock:
            peers = {self._peer(device.worker) for device in self._state.world().loaded(model.id)}
        which = {"model": model.id, "fingerprint": model.pinned.fingerprint, "row": row}
        call = ExpertCall(protocol=PROTOCOL, kind="digests", patience=30 + experts * size / 50e6, **which)  # type: ignore[arg-type]
        copies, faults = [], []
        for peer, answer in self._channel.ask(peers, call).items():
            if answer.error:
                faults.append(f"worker {peer.name} could not be asked about layer {layer}: {answer.error}")
            for device, digests in answer.digests.items():
                copies += [ResidentCopy(index, f"{peer.name}/{device}", digest) for index, digest in digests.items()]
        return Verdict(len(copies), faults + self._verifier.faults(model, row, copies))

    def _find(self, name: str, layer: int) -> tuple[ModelRow, int]:
        model = self._serving(name)
        assert model.pinned
        return model, row_of(name, model.pinned.footprint.expert_layers, layer)

    def _serving(self, name: str) -> ModelRow:
        model = self._state.store.models.named(name)
        if model.outside:
            raise Conflict(f"{name} runs under {model.backend}, which keeps its experts to itself; use backend experts")
        if _is_dense(model):
            raise Conflict(f"{name} is a dense model, with no experts; use /v1/chat/completions or /v1/completions")
        if model.pinned is None or (not self._targets.routes.get(model.id) and not self._placed(model)):
            cause = self._state.shortfalls.get(model.id, "it is stopped, or still downloading")
            raise Unavailable(f"{name} has no experts loaded: {cause}")
        return model

    def _placed(self, model: ModelRow) -> bool:
        return any(row.model == model.id for row in self._state.store.assignments)

    def _router(self, model: ModelRow) -> Router:
        if (router := self._routers.get(model.id)) is None:
            manifest, heal = self._checkpoints.manifest(model), self._state.settings.heal_seconds
            router = Router(model.id, manifest.fingerprint, ExpertStore(manifest.spec), self._channel, heal)
            with self._state.lock:
                router = self._routers.setdefault(model.id, router)
                self.refresh()
        return router

    def _lost(self) -> list[int]:
        return [worker for worker, health in self._state.liveness.health.items() if health.state != "ready"]

    def _peer(self, worker: int, caller: int = CONTROLLER) -> Peer:
        return peer_of(self._state.store.workers.by_id[worker], caller, self._state.settings.guarded)


def _is_dense(model: ModelRow) -> bool:
    return not model.outside and model.pinned is not None and not model.pinned.footprint.experts
