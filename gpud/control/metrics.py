"""The fleet's metrics, as text that a thread keeps ready, and where Prometheus finds the workers."""

import copy
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import filterfalse

from msgspec import Struct
from prometheus_client.core import Metric

from gpud import __version__
from gpud.control.decide import views
from gpud.control.decide.rows import ClusterRow, ModelRow, WorkerRow, is_removed
from gpud.control.decide.world import World
from gpud.control.state import ClusterState
from gpud.loop import Loop
from gpud.metrics import MetricFamily, one_word, render
from gpud.protocol.wire import ProxyMode

REFRESH_SECONDS = 3.0

Labels = dict[str, str]


class TargetGroup(Struct):
    """An item of Prometheus's HTTP service discovery."""

    targets: list[str]
    labels: Labels


class FleetMetrics:
    def __init__(self, state: ClusterState) -> None:
        self.loop = Loop("fleet-metrics", self.refresh, REFRESH_SECONDS)
        self._state = state
        self._rendered: dict[str, tuple[Metric, bytes]] = {}
        self._cache = b"", state.clock()

    def text(self) -> bytes:
        """Takes no lock, so a scrape is answered whatever the controller is doing."""
        text, made_at = self._cache
        age = MetricFamily("gpud_metrics_cache_age_seconds", "Time since the fleet's metrics were worked out")
        return text + render([age.add(self._state.clock() - made_at)])

    def refresh(self) -> None:
        state = self._state
        with state.lock:
            now, world, notes, clusters = state.clock(), state.world(), state.notes(), list(state.store.clusters)
            # Rows never change, but health does.
            world.health = {number: copy.copy(health) for number, health in world.health.items()}
            silent = state.liveness.mass_silence
        places = {row.name: _cluster_labels(row) for row in clusters}
        families = [
            MetricFamily("gpud_mass_silence", "1 while most workers are lost, so nothing is deleted").add(silent),
            *_clusters(world, clusters),
            *_workers(world, places),
            *_models(world, notes, places),
            *_instances(world, notes, places),
        ]
        for family in families:  # writing the text is most of the work, and few families change
            if (known := self._rendered.get(family.name)) is None or known[0] != family:
                self._rendered[family.name] = family, render([family])
        self._cache = b"".join(text for _, text in self._rendered.values()), now

    def direct_targets(self, own_worker: int | None) -> list[TargetGroup]:
        """A group for each cluster. A lost worker stays listed, or `up == 0` would never show."""
        groups: dict[tuple[str, bool], TargetGroup] = {}
        for worker, labels in self._workers("direct"):
            own = worker.id == own_worker
            # The controller's own worker shares its address, where the fleet's series would be scraped a second time.
            group = TargetGroup([], labels | {"__param_part": "worker"} if own else labels)
            address, port = worker.info.address, worker.info.metrics_port
            address = f"{address.rpartition(':')[0]}:{port}" if port else address
            groups.setdefault((worker.cluster, own), group).targets.append(address)
        return list(groups.values())

    def tunnel_targets(self, controller_address: str) -> list[TargetGroup]:
        """All are at one address, so `instance` has to tell them apart."""
        return [
            TargetGroup(
                [controller_address],
                labels | {"instance": worker.name, "__metrics_path__": f"/metrics/proxy/{worker.name}"},
            )
            for worker, labels in self._workers("tunnel")
        ]

    def _workers(self, mode: ProxyMode) -> list[tuple[WorkerRow, Labels]]:
        """Takes no lock either. So a worker may name a cluster that was made or deleted this very moment."""
        store = self._state.store
        places = {row.name: _cluster_labels(row) for row in store.clusters}
        return [(row, places[row.cluster]) for row in store.workers if row.proxy_mode == mode and row.cluster in places]


def label_names(keys: Collection[str]) -> dict[str, str]:
    """A name of its own for each of the users' keys. Of those that come out alike, the later ones are numbered."""
    plain = {key: "label_" + re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key, flags=re.ASCII).lower() for key in keys}
    owners: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (plain[key] != f"label_{key}", key)):
        owners.setdefault(plain[key], key)
    for key in sorted(set(keys) - set(owners.values())):
        numbered = (f"{plain[key]}_{n}" for n in itertools.count(2))
        owners[next(name for name in numbered if name not in owners)] = key
    return {key: name for name, key in owners.items()}


def _cluster_labels(row: ClusterRow) -> Labels:
    return {"cluster_id": str(row.id), "cluster_name": row.name}


def _worker_labels(row: WorkerRow) -> Labels:
    return {"worker_id": str(row.id), "worker_name": row.name}


def _model_labels(row: ModelRow) -> Labels:
    return {"model_id": str(row.id), "model_name": row.name}


def _clusters(world: World, rows: Iterable[ClusterRow]) -> Iterator[Metric]:
    info = MetricFamily("gpud_cluster_info", "1 for each cluster")
    status = MetricFamily("gpud_cluster_status", "1 for the state that a cluster is in")
    for row in rows:
        info.add(1, _cluster_labels(row), provider=row.provider)
        status.add(1, _cluster_labels(row), state=views.cluster(world, row).state)
    yield from (info, status)


def _workers(world: World, places: dict[str, Labels]) -> Iterator[Metric]:
    info = MetricFamily("gpud_worker_info", "1 for each worker, with its labels")
    status = MetricFamily("gpud_worker_status", "1 for the state that a worker is in")
    experts = MetricFamily("gpud_worker_experts", "Copies of experts on a worker, unless it is silent")
    # Over the whole fleet, so that a name never stands for two keys.
    names = label_names({key for row in world.workers.values() for key in row.labels})
    for row in world.workers.values():
        record, labels = views.worker(world, row), places[row.cluster] | _worker_labels(row)
        given = {names[key]: value for key, value in row.labels.items()}
        info.add(1, labels | given, address=record.address, version=record.version, proxy_mode=row.proxy_mode)
        status.add(1, labels, state=record.state)
        if world.health[row.id].current_status:
            for state in ("loaded", "loading", "failed"):
                experts.add(getattr(record.experts, state), labels, state=state)
    yield from (info, status, experts)


def _models(world: World, notes: views.Notes, places: dict[str, Labels]) -> Iterator[Metric]:
    info = MetricFamily("gpud_model_info", "1 for each model")
    status = MetricFamily("gpud_model_status", "1 for the state that a model is in")
    desired = MetricFamily("gpud_model_desired_instances", "Instances that a model should have")
    running = MetricFamily("gpud_model_running_instances", "Instances of a model that serve")
    uncovered = MetricFamily(
        "gpud_model_experts_without_live_copy", "Experts of a model that no living worker has loaded"
    )
    for row in filterfalse(is_removed, world.models.values()):
        record, labels = views.model(world, notes, row), places[row.cluster] | _model_labels(row)
        runtime = {"runtime": row.backend, "runtime_version": one_word(_runtime_version(world, row))}
        source = "huggingface" if row.repository else "local"
        info.add(1, labels | runtime, source=source, source_key=row.repository or row.source)
        status.add(1, labels, state=record.state)
        desired.add(row.wanted_instances, labels)
        if record.state == "unknown":
            continue
        running.add(record.ready_replicas, labels)
        if row.pinned and not row.outside:
            uncovered.add(len(world.uncovered(row)) if row.replicas else 0, labels)
    yield from (info, status, desired, running, uncovered)


def _runtime_version(world: World, row: ModelRow) -> str:
    if not row.outside:
        return __version__
    return next(
        (report.version for report in map(world.report, world.instances[row.id]) if report and report.version), ""
    )


def _instances(world: World, notes: views.Notes, places: dict[str, Labels]) -> Iterator[Metric]:
    status = MetricFamily("gpud_model_instance_status", "1 for the state that an instance is in")
    restarts = MetricFamily("gpud_model_instance_restarts_total", "Restarts of an instance", "counter")
    restarted = MetricFamily(
        "gpud_model_instance_last_restart_timestamp_seconds", "When it last restarted, or 0 if never"
    )
    for model in world.models.values():
        for row in filterfalse(is_removed, world.instances[model.id]):
            labels = places[model.cluster] | _model_labels(model) | {"model_instance_name": row.name}
            placement = _worker_labels(world.workers[row.placement.device.worker]) if row.placement else {}
            status.add(1, labels | placement, state=views.instance_state(world, notes, row)[0])
            restarts.add(row.restart_count, labels)
            restarted.add(row.last_restart_at.timestamp() if row.last_restart_at else 0, labels)
    yield from (status, restarts, restarted)
