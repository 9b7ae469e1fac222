"""The metrics routes."""

from collections.abc import Callable, Sequence
from typing import Literal

import flask
from msgspec import Struct
from prometheus_client import REGISTRY, Counter

from gpud.api.http.access import COORDINATOR, current_caller
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes, read_query
from gpud.control.controller import Controller
from gpud.control.etcd.elected import ElectedController
from gpud.control.metrics import TargetGroup
from gpud.errors import GpudError, Unavailable
from gpud.loop import Loop
from gpud.metrics import loop_families, render
from gpud.tokens import SCRAPE, read_token
from gpud.worker.metrics import WorkerMetrics
from gpud.worker.worker import WorkerAgent

RESPONSES = Counter("gpud_http_responses", "HTTP responses, by route and status", ["method", "route", "code"])

TUNNELS, TUNNEL_SECONDS = 12, 5.0


class Scrape(Struct):
    part: Literal["controller", "worker"] | None = None
    """Where one daemon is both, each series is in exactly one part. The process's own go with the controller."""


class Metrics:
    def __init__(
        self,
        controller: Controller | None,
        worker: WorkerAgent | None,
        loops: Callable[[], Sequence[Loop]],
        elected: ElectedController | None = None,
    ) -> None:
        self._worker, self._all_loops, self._elected = worker, loops, elected
        self._fleet = controller.metrics if controller else None
        self._usage = controller.usage if controller else None
        self._tunnel = Tunnel(controller) if controller else None
        self._node = WorkerMetrics(worker) if worker else None
        self.loops = self._node.loops if self._node else []

    def add_routes(self, route: Routes) -> None:
        route.app.after_request(_count)

        @route("GET /metrics", "text/plain", query=Scrape, roles=[SCRAPE])
        def metrics() -> flask.Response:
            """Prometheus metrics"""
            scrape = read_query(Scrape)
            if self._node and current_caller().id == COORDINATOR:  # the fleet's series hold users' text, with spaces
                scrape.part = "worker"
            return _exposition(self._text(scrape))

        if not ((fleet := self._fleet) and (tunnel := self._tunnel)):
            return

        @route("GET /metrics/targets", list[TargetGroup], roles=[SCRAPE])
        def targets() -> list[TargetGroup]:
            """Service discovery: the workers that Prometheus reaches itself"""
            return fleet.direct_targets(self._worker.target.worker_id if self._worker else None)

        @route("GET /metrics/proxy-targets", list[TargetGroup], roles=[SCRAPE])
        def proxy_targets() -> list[TargetGroup]:
            """Service discovery: the workers that it reaches through the controller"""
            return fleet.tunnel_targets(flask.request.host)

        @route("GET /metrics/proxy/<name>", "text/plain", roles=[SCRAPE])
        def proxy(name: str) -> flask.Response:
            """The metrics of one of those"""
            return tunnel.fetch(name)

    def _text(self, scrape: Scrape) -> bytes:
        text = render(self._node.collect()) if self._node and scrape.part != "controller" else b""
        if self._fleet and scrape.part == "worker":
            return text
        text += render([*REGISTRY.collect(), *loop_families(self._all_loops())])
        if self._elected:
            text += render(self._elected.metrics())
        if self._fleet and self._usage and (self._elected is None or self._elected.leads):
            text += self._fleet.text() + render(self._usage.metrics())
        return text


class Tunnel:
    """Fetches workers' metrics. It shows the scrape token, since the caller's may be one that no worker should see."""

    def __init__(self, controller: Controller) -> None:
        self._reader, self._dialer = controller.reader, controller.dialer
        self._token_file = controller.settings.folder / f"{SCRAPE}.token"
        self._limit = RequestLimit(TUNNELS, "tunnelled scrapes")

    def fetch(self, name: str) -> flask.Response:
        worker = self._reader.tunnelled(name)
        client = self._dialer.client(worker.info.address, worker.id, read_token(self._token_file), TUNNEL_SECONDS)

        def answer() -> flask.Response:
            try:
                reply = client.send("GET", "/metrics", params={"part": "worker"}, allow_redirects=False)
            except GpudError as error:
                raise Unavailable(f"worker {name} gave no metrics: {error}") from None
            if reply.status_code != 200:
                raise Unavailable(f"worker {name} gave no metrics: HTTP {reply.status_code}")
            return _exposition(reply.content)

        return self._limit.through(answer)


def _exposition(text: bytes) -> flask.Response:
    return flask.Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")


def _count(response: flask.Response) -> flask.Response:
    method, _, route = (flask.request.endpoint or "unknown").rpartition(" ")
    RESPONSES.labels(method, route, response.status_code).inc()
    return response
