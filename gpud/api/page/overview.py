"""What the status page polls. A reply is built once for all open tabs, and is sent only if it has changed."""

import gzip
import hashlib
import threading
import time
from collections.abc import Callable
from typing import Annotated, NamedTuple

import flask
from msgspec import Meta, Struct

from gpud import __version__
from gpud.api.http.routing import PUBLIC, Routes
from gpud.control.controller import Controller
from gpud.control.decide.copies import copy_sets
from gpud.control.reader import RecordReader
from gpud.protocol import records, wire
from gpud.protocol.expert_set import ExpertSet

CORE_SHARE = 0.01
"""A reply is kept for so long that building it takes no more of a core than this."""


class Guard(Struct):
    guarded: bool


class Overview(Struct):
    version: str
    workers: Annotated[list[records.Worker], Meta(description="A ready worker's `heartbeat_at` is null here")]
    models: list[records.Model]
    instances: list[records.Instance]


class CopyRuns(records.Copy):
    edges: Annotated[list[int], Meta(description="In pairs: the first expert of a run, and the one after its last")]


class ExpertMap(Struct):
    """Experts are numbered from 0, layer after layer."""

    layers: list[int]
    tokens: list[int]
    copies: list[CopyRuns]


def add_overview(route: Routes, controller: Controller) -> None:
    reader, replies = controller.reader, SharedReplies(time.monotonic, time.thread_time)

    @route("GET /static/guard.json", Guard, roles=[PUBLIC])
    def guard() -> Guard:
        """Whether the status page must ask for a token"""
        return Guard(controller.settings.guarded)

    @route("GET /api/v1/overview", Overview, also={304: None})
    def overview() -> flask.Response:
        """Show all workers, models and instances. In a large fleet this may be a few seconds old"""
        return replies.get("", lambda: _overview(reader)).response(flask.request)

    @route("GET /api/v1/models/<name>/map", ExpertMap, also={304: None})
    def expert_map(name: str) -> flask.Response:
        """Show a model's experts, with their copies, in a compact form"""
        return replies.get(name, lambda: _expert_map(reader, name)).response(flask.request)


def _overview(reader: RecordReader) -> Overview:
    with reader.moment() as world:
        workers = reader.all_in(world, records.Worker)
        models = reader.all_in(world, records.Model)
        instances = reader.all_in(world, records.Instance)
    for worker in workers:
        if worker.state == "ready":
            worker.heartbeat_at = None  # or no two replies would be the same
    return Overview(__version__, workers, models, instances)


def _expert_map(reader: RecordReader, name: str) -> ExpertMap:
    with reader.model_moment(name) as (world, model, counts):
        if model.pinned is None:
            return ExpertMap([], [], [])
        footprint = model.pinned.footprint
        tokens = [counts[number] for number in range(footprint.experts)] if counts else [0] * footprint.experts
        copies = [
            CopyRuns(copy.worker, copy.device, copy.state, list(ExpertSet(members.bits ^ members.bits << 1)))
            for copy, members in copy_sets(world, model)
        ]
    return ExpertMap(list(footprint.expert_layers), tokens, copies)


class CachedReply(NamedTuple):
    body: bytes
    tag: str
    expires: float

    def response(self, request: flask.Request) -> flask.Response:
        response = flask.Response(content_type="application/json", headers={"Cache-Control": "no-store"})
        response.set_etag(self.tag, weak=True)
        if request.if_none_match.contains_weak(self.tag):
            response.status_code = 304
        elif request.accept_encodings["gzip"]:
            response.data, response.content_encoding = gzip.compress(self.body, 1), "gzip"
        else:
            response.data = self.body
        return response


class SharedReplies:
    def __init__(self, clock: Callable[[], float], cpu_clock: Callable[[], float]) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self._lock = threading.Lock()
        self._kept: dict[str, CachedReply] = {}

    def get(self, key: str, build: Callable[[], object]) -> CachedReply:
        with self._lock:
            now, began = self._clock(), self._cpu_clock()
            self._kept = {name: reply for name, reply in self._kept.items() if reply.expires > now}
            if key not in self._kept:
                body = wire.encode(build()) + b"\n"
                tag = hashlib.sha256(body).hexdigest()[:32]
                self._kept[key] = CachedReply(body, tag, now + (self._cpu_clock() - began) / CORE_SHARE)
            return self._kept[key]
