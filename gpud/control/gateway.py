"""The controller's own calls on the experts: the `forward` route, and verifying resident copies."""

import numpy as np

from gpud.control.catalog import Catalog
from gpud.control.rows import ModelRow
from gpud.control.state import State
from gpud.control.targets import peer_of
from gpud.errors import Invalid, NotFound, Unavailable
from gpud.experts.channel import Channel
from gpud.experts.messages import CONTROLLER, Call
from gpud.experts.router import Router
from gpud.experts.store import Store
from gpud.records import Verdict
from gpud.wire import PROTOCOL, Peer


class Gateway:
    def __init__(self, state: State, catalog: Catalog, channel: Channel) -> None:
        self._state, self._catalog, self._channel = state, catalog, channel
        self._routers: dict[int, Router] = {}

    def refresh(self) -> None:
        """Pass the current routes on to the routers."""
        state = self._state
        with state.lock:
            for model in self._routers.keys() - state.store.models.by_id.keys():
                self._routers.pop(model).close()
            routes = {model: state.targets.routes.get(model, {}) for model in self._routers}
            workers = {worker for held in routes.values() for worker in held} & state.store.workers.by_id.keys()
            peers = {worker: self._peer(worker) for worker in workers}
            self._channel.set_peers(peers.values())
            lost = [worker for worker, presence in state.liveness.presences.items() if presence.health != "ready"]
            for model, router in self._routers.items():
                router.set_routes({peers[n]: held for n, held in routes[model].items() if n in peers}, lost)

    def forward(self, name: str, layer: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        model, row = self._find(name, layer)
        router = self._router(model)
        spec = router.store.spec
        if x.ndim != 2 or x.shape[1] != spec.hidden:
            raise Invalid(f"hidden_states has shape {list(x.shape)}, but must be [tokens, {spec.hidden}]")
        if ids.ndim != 2 or len(ids) != len(x) or not 0 < ids.shape[1] <= spec.experts:
            raise Invalid(f"topk_ids has shape {list(ids.shape)}, but must be [{len(x)}, 1 to {spec.experts}]")
        if weights.shape != ids.shape:
            raise Invalid(f"topk_weights has shape {list(weights.shape)}, but topk_ids has {list(ids.shape)}")
        if len(wrong := ids[(ids < 0) | (ids >= spec.experts)]):
            raise Invalid(f"topk_ids: expert id {wrong[0]} is out of range; the layer has {spec.experts} experts")
        total = router.forward(row, x, np.ascontiguousarray(ids, np.int32), weights)
        counts = np.bincount(ids.ravel().astype(np.intp)).tolist()
        self._state.count_tokens(model.id, {row * spec.experts + index: count for index, count in enumerate(counts)})
        return total

    def verify(self, name: str, layer: int) -> Verdict:
        model, row = self._find(name, layer)
        assert model.pinned
        experts, size = model.pinned.footprint.layer_experts, model.pinned.footprint.expert_bytes
        with self._state.lock:
            peers = {self._peer(slot.worker) for slot in self._state.world().loaded(model.id)}
        which = {"model": model.id, "fingerprint": model.pinned.fingerprint, "row": row}
        call = Call(protocol=PROTOCOL, kind="digests", patience=30 + experts * size / 50e6, **which)  # type: ignore[arg-type]
        checked, faults = 0, []
        for peer, answer in self._channel.ask(peers, call).items():
            if answer.error:
                faults.append(f"worker {peer.name} could not be asked about layer {layer}: {answer.error}")
            for device, digests in answer.digests.items():
                for index, digest in digests.items():
                    checked += 1
                    if digest != self._catalog.digest(model.id, f"expert.{row * experts + index}"):
                        faults.append(
                            f"layer {layer}, expert {index} on {peer.name}/{device} differs from the checkpoint"
                        )
        return Verdict(checked, faults)

    def _find(self, name: str, layer: int) -> tuple[ModelRow, int]:
        model = self._state.store.models.named(name)
        if model.pinned is None or (not self._state.targets.routes.get(model.id) and not self._placed(model)):
            cause = self._state.shortfalls.get(model.id, "it is stopped, or still downloading")
            raise Unavailable(f"{name} has no experts loaded: {cause}")
        layers = model.pinned.footprint.expert_layers
        if layer not in layers:
            raise NotFound(f"layer {layer} of {name} has no experts; these have: {', '.join(map(str, layers))}")
        return model, layers.index(layer)

    def _placed(self, model: ModelRow) -> bool:
        return any(share.model == model.id for share in self._state.store.shares)

    def _router(self, model: ModelRow) -> Router:
        if (router := self._routers.get(model.id)) is None:
            manifest, heal = self._catalog.as_deployed(model), self._state.settings.heal_seconds
            router = Router(model.id, manifest.fingerprint, Store(manifest.spec, manifest.dtype), self._channel, heal)
            with self._state.lock:
                router = self._routers.setdefault(model.id, router)
                self.refresh()
        return router

    def _peer(self, worker: int) -> Peer:
        return peer_of(self._state.store.workers.by_id[worker], CONTROLLER, self._state.settings.guarded)
