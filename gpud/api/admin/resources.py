"""/api/v1: clusters, workers, models, instances and keys."""

from typing import Any

import flask

from gpud.api.http.listing import page_of, query_of
from gpud.api.http.routing import Routes, read_body, respond
from gpud.control.controller import Controller
from gpud.control.reader import RecordReader
from gpud.protocol import records
from gpud.protocol.records import Cluster, Instance, Key, Model, Moves, Page, Trial, Worker


def add_resources(route: Routes, controller: Controller) -> None:
    for kind, add_operations in (
        (Cluster, _clusters),
        (Worker, _workers),
        (Model, _models),
        (Instance, _instances),
        (Key, _keys),
    ):
        _readable(route, controller.reader, kind)
        add_operations(route, controller)


def _readable(route: Routes, reader: RecordReader, kind: type[records.Record]) -> None:
    noun = kind.__name__.lower()

    def index() -> Page[Any]:
        return page_of(kind, reader.all(kind))

    def show(name: str) -> records.Record:
        return reader.one(kind, name)

    index.__doc__, show.__doc__ = f"List the {noun}s", f"Show one {noun}"
    route(f"GET /api/v1/{noun}s", Page[kind], query=query_of(kind))(index)  # type: ignore[valid-type]
    route(f"GET /api/v1/{noun}s/<name>", kind)(show)


def _clusters(route: Routes, controller: Controller) -> None:
    @route("POST /api/v1/clusters", Cluster, status=201, body=records.NewCluster)
    def create() -> Cluster:
        """Create a cluster"""
        wish = read_body(records.NewCluster)
        controller.clusters.create(wish)
        return controller.reader.one(Cluster, wish.name)

    @route("PATCH /api/v1/clusters/<name>", Cluster, body=records.ClusterChange)
    def change(name: str) -> Cluster:
        """Change a cluster"""
        controller.clusters.change(name, read_body(records.ClusterChange))
        return controller.reader.one(Cluster, name)

    @route("DELETE /api/v1/clusters/<name>", status=204)
    def delete(name: str) -> None:
        """Delete an empty cluster"""
        controller.clusters.delete(name)


def _workers(route: Routes, controller: Controller) -> None:
    @route("PATCH /api/v1/workers/<name>", Worker, body=records.WorkerChange)
    def change(name: str) -> Worker:
        """Change a worker. Setting `maintenance` to false resumes it"""
        controller.maintenance.change(name, read_body(records.WorkerChange))
        return controller.reader.one(Worker, name)

    @route("DELETE /api/v1/workers/<name>", status=204, also={202: Worker})
    def delete(name: str) -> flask.Response | None:
        """Delete a worker. One that holds something is drained first"""
        draining = controller.maintenance.delete(name)
        return respond(draining, 202) if draining else None

    @route("POST /api/v1/workers/<name>/drain", Moves, body=Trial)
    def drain(name: str) -> Moves:
        """Move everything off a worker, and then hold it in maintenance"""
        return controller.maintenance.drain(name, read_body(Trial).dry_run)


def _models(route: Routes, controller: Controller) -> None:
    catalog, reader = controller.catalog, controller.reader

    @route("POST /api/v1/models", Model, status=201, also={200: records.Split}, body=records.NewModel)
    def create() -> Model | flask.Response:
        """Deploy a model"""
        wish = read_body(records.NewModel)
        if wish.dry_run:
            return respond(catalog.preview(wish))
        return reader.new_model(catalog.create(wish))

    @route("PATCH /api/v1/models/<name>", Model, body=records.ModelChange)
    def change(name: str) -> Model:
        """Scale or move a model. A new context, cache size, `backend_parameters` or `env` replaces its instances"""
        catalog.change(name, read_body(records.ModelChange))
        return reader.one(Model, name)

    @route("DELETE /api/v1/models/<name>", status=204)
    def delete(name: str) -> None:
        """Remove a model. Its open requests finish, and its files stay"""
        catalog.wait_until_freed(catalog.remove(name))

    @route("GET /api/v1/models/<name>/experts", records.Experts)
    def experts(name: str) -> records.Experts:
        """List a model's experts, with their copies"""
        return reader.experts(name)

    @route("POST /api/v1/models/<name>/rebalance", Moves, body=Trial)
    def rebalance(name: str) -> Moves:
        """Spread a model's experts if that is faster, or even them out by their traffic, or else by bytes"""
        return controller.rebalancer.rebalance(name, read_body(Trial).dry_run)

    @route("POST /api/v1/models/<name>/layers/<int:layer>/verify", records.Verdict)
    def verify(name: str, layer: int) -> records.Verdict:
        """Compare every resident copy of a layer's experts with the checkpoint"""
        return controller.gateway.verify(name, layer)


def _instances(route: Routes, controller: Controller) -> None:
    @route("PATCH /api/v1/instances/<name>", Instance, body=records.InstanceChange)
    def change(name: str) -> Instance:
        """An instance has no field that can be set; change its model"""
        read_body(records.InstanceChange)
        return controller.reader.one(Instance, name)

    @route("DELETE /api/v1/instances/<name>", status=204)
    def delete(name: str) -> None:
        """Delete an instance. Its open requests finish, and it is replaced"""
        controller.catalog.delete_instance(name)


def _keys(route: Routes, controller: Controller) -> None:
    @route("POST /api/v1/keys", records.CreatedKey, status=201, body=records.NewKey)
    def create() -> records.CreatedKey:
        """Create an API key, which can only infer"""
        return controller.keys.create(read_body(records.NewKey))

    @route("PATCH /api/v1/keys/<name>", Key, body=records.KeyChange)
    def change(name: str) -> Key:
        """Change an API key's limits"""
        controller.keys.change(name, read_body(records.KeyChange))
        return controller.reader.one(Key, name)

    @route("DELETE /api/v1/keys/<name>", status=204)
    def revoke(name: str) -> None:
        """Revoke an API key"""
        controller.keys.revoke(name)
