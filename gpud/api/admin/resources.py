"""/api/v1: clusters, workers, models, instances and keys."""

from collections.abc import Callable
from typing import Any

import flask
from msgspec import UNSET

from gpud.api.http.listing import page_of, query_of
from gpud.api.http.routing import Routes, read_body, respond
from gpud.control.controller import Controller
from gpud.control.decide import views
from gpud.control.decide.rows import ClusterRow, KeyRow
from gpud.control.decide.world import World
from gpud.control.fleet import maintenance
from gpud.control.state import State
from gpud.control.store.store import Table
from gpud.errors import Conflict
from gpud.protocol import records
from gpud.protocol.records import Moves, Page, Trial
from gpud.tokens import new_token, token_hash

Show = Callable[[str], Any]


def add_resources(route: Routes, controller: Controller) -> None:
    state = controller.state
    store = state.store

    def readable(kind: type[records.Record], table: Table[Any], view: Callable[[World, Any], Any]) -> Show:
        path = f"/api/v1/{kind.__name__.lower()}s"

        def index() -> Page[Any]:
            with state.lock:
                world = state.world()
                return page_of(kind, [view(world, row) for row in table])

        def show(name: str) -> Any:
            with state.lock:
                return view(state.world(), table.named(name))

        index.__doc__, show.__doc__ = f"List the {kind.__name__.lower()}s", f"Show one {kind.__name__.lower()}"
        route(f"GET {path}", Page[kind], query=query_of(kind))(index)  # type: ignore[valid-type]
        route(f"GET {path}/<name>", kind)(show)
        return show

    _clusters(route, state, readable(records.Cluster, store.clusters, views.cluster))
    _workers(route, state, readable(records.Worker, store.workers, views.worker))
    _models(route, controller, readable(records.Model, store.models, lambda w, row: views.model(w, state.notes(), row)))
    _instances(
        route, state, readable(records.Instance, store.instances, lambda w, row: views.instance(w, state.notes(), row))
    )
    readable(records.Key, store.keys, lambda _, row: records.Key(**views.common(row)))
    _keys(route, state)


def _clusters(route: Routes, state: State, show: Show) -> None:
    store = state.store

    @route("POST /api/v1/clusters", records.Cluster, status=201, body=records.NewCluster)
    def create() -> Any:
        """Create a cluster"""
        wish = read_body(records.NewCluster)
        with store.transaction():
            return show(store.clusters.add(ClusterRow(name=wish.name, provider=wish.provider)).name)

    @route("PATCH /api/v1/clusters/<name>", records.Cluster, body=records.ClusterChange)
    def change(name: str) -> Any:
        """Change a cluster"""
        provider = read_body(records.ClusterChange).provider
        with store.transaction():
            if provider is not UNSET:
                store.clusters.change(store.clusters.named(name), provider=provider)
            return show(name)

    @route("DELETE /api/v1/clusters/<name>", status=204)
    def delete(name: str) -> None:
        """Delete an empty cluster"""
        with store.transaction():
            cluster = store.clusters.named(name)
            if name == "default":
                raise Conflict("the default cluster cannot be deleted")
            members = [row.name for row in store.workers if row.cluster == name]
            if members := members + [row.name for row in store.models if row.cluster == name]:
                raise Conflict(f"cluster {name} still has workers or models: {', '.join(members)}")
            store.clusters.remove(cluster)


def _workers(route: Routes, state: State, show: Show) -> None:
    @route("PATCH /api/v1/workers/<name>", records.Worker, body=records.WorkerChange)
    def change(name: str) -> Any:
        """Change a worker. Setting `maintenance` to false resumes it"""
        maintenance.change_worker(state, name, read_body(records.WorkerChange))
        return show(name)

    @route("DELETE /api/v1/workers/<name>", status=204, also={202: records.Worker})
    def delete(name: str) -> flask.Response | None:
        """Delete a worker. One that holds something is drained first"""
        with state.lock:
            return None if maintenance.delete_worker(state, name) else respond(show(name), 202)

    @route("POST /api/v1/workers/<name>/drain", Moves, body=Trial)
    def drain(name: str) -> Moves:
        """Move everything off a worker, and then hold it in maintenance"""
        return maintenance.drain(state, name, read_body(Trial).dry_run)


def _models(route: Routes, controller: Controller, show: Show) -> None:
    state, catalog = controller.state, controller.catalog

    @route("POST /api/v1/models", records.Model, status=201, also={200: records.Split}, body=records.NewModel)
    def create() -> Any:
        """Deploy a model"""
        wish = read_body(records.NewModel)
        return respond(catalog.preview(wish)) if wish.dry_run else show(catalog.create(wish).name)

    @route("PATCH /api/v1/models/<name>", records.Model, body=records.ModelChange)
    def change(name: str) -> Any:
        """Scale or move a model. A new context, cache size, `backend_parameters` or `env` replaces its instances"""
        catalog.change(name, read_body(records.ModelChange))
        return show(name)

    @route("DELETE /api/v1/models/<name>", status=204)
    def delete(name: str) -> None:
        """Remove a model. Its files stay"""
        catalog.remove(name)

    @route("GET /api/v1/models/<name>/experts", records.Experts)
    def experts(name: str) -> records.Experts:
        """List a model's experts, with their copies"""
        with state.lock:
            model = state.store.models.named(name)
            return views.experts(state.world(), model, state.tokens.get(model.id, {}))

    @route("POST /api/v1/models/<name>/rebalance", Moves, body=Trial)
    def rebalance(name: str) -> Moves:
        """Even out a model's experts over its devices: by their traffic, or by bytes while there is little"""
        return controller.rebalancer.rebalance(name, read_body(Trial).dry_run)

    @route("POST /api/v1/models/<name>/layers/<int:layer>/verify", records.Verdict)
    def verify(name: str, layer: int) -> records.Verdict:
        """Compare every resident copy of a layer's experts with the checkpoint"""
        return controller.gateway.verify(name, layer)


def _instances(route: Routes, state: State, show: Show) -> None:
    @route("PATCH /api/v1/instances/<name>", records.Instance, body=records.InstanceChange)
    def change(name: str) -> Any:
        """An instance has no field that can be set; change its model"""
        read_body(records.InstanceChange)
        return show(name)

    @route("DELETE /api/v1/instances/<name>", status=204)
    def delete(name: str) -> None:
        """Delete an instance. It is replaced"""
        with state.store.transaction():
            state.store.instances.remove(state.store.instances.named(name))
        state.on_change()


def _keys(route: Routes, state: State) -> None:
    @route("POST /api/v1/keys", records.CreatedKey, status=201, body=records.NewKey)
    def create() -> records.CreatedKey:
        """Create an API key, which can only infer"""
        wish, key = read_body(records.NewKey), new_token()
        with state.store.transaction():
            row = state.store.keys.add(KeyRow(name=wish.name, key_hash=token_hash(key)))
        state.on_change()
        return records.CreatedKey(**views.common(row), key=key)

    @route("DELETE /api/v1/keys/<name>", status=204)
    def revoke(name: str) -> None:
        """Revoke an API key"""
        with state.store.transaction():
            state.store.keys.remove(state.store.keys.named(name))
        state.on_change()
