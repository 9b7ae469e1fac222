"""The metrics routes."""

from collections.abc import Callable, Sequence

import flask
import prometheus_client

from gpud.api.routing import Routes
from gpud.control.controller import Controller
from gpud.loop import Loop
from gpud.metrics import registry_of
from gpud.tokens import SCRAPE
from gpud.worker.worker import Worker


class Metrics:
    def __init__(
        self, controller: Controller | None, worker: Worker | None, loops: Callable[[], Sequence[Loop]]
    ) -> None:
        self.loops: list[Loop] = []
        self._registry = registry_of(loops, lambda: controller.state.liveness.mass_silence if controller else None)

    def add_routes(self, route: Routes) -> None:
        @route("GET /metrics", "text/plain", roles=[SCRAPE])
        def metrics() -> flask.Response:
            """Prometheus metrics"""
            text = prometheus_client.generate_latest(self._registry)
            return flask.Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")
