"""The Flask application: which routes a daemon has, who may call them, and how errors look."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import flask
from msgspec import Struct
from werkzeug.exceptions import HTTPException
from werkzeug.routing import IntegerConverter

from gpud.api.admin.backup import add_backup
from gpud.api.admin.benchmarks import add_benchmarks
from gpud.api.admin.events import add_events
from gpud.api.admin.logs import add_logs
from gpud.api.admin.metrics import Metrics
from gpud.api.admin.resources import add_resources
from gpud.api.exchange import add_exchange, add_peer_keys
from gpud.api.http.access import Access
from gpud.api.http.openapi import describe_api
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import PUBLIC, Routes, error_body, respond
from gpud.api.inference.dispatch import Inference, add_openai
from gpud.api.inference.forward import add_forward
from gpud.api.inference.relay import Relay
from gpud.api.page.overview import add_overview
from gpud.api.page.page import add_page
from gpud.config import Settings, is_loopback
from gpud.control.controller import Controller
from gpud.errors import GpudError, Invalid, NotFound, Unauthorized, Unavailable
from gpud.loop import Loop
from gpud.tokens import INFER, SCRAPE, token_hash
from gpud.worker.worker import Worker

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 2**20
MAX_MESSAGE = 8192
_ANY_TOKEN = [INFER, SCRAPE]


class Health(Struct):
    status: str = "ok"


class _Integer(IntegerConverter):
    regex = "[0-9]{1,18}"  # what SQLite can hold


def build_app(
    settings: Settings,
    controller: Controller | None,
    worker: Worker | None,
    relay: Relay,
    metrics: Metrics,
    loops: Callable[[], Sequence[Loop]],
) -> flask.Flask:
    route = _routes(_access(settings.guarded, controller, worker), re.sub("[^/]*@", "", settings.join or ""))
    gate = RequestLimit(settings.max_requests, "inference requests")
    _add_basics(route, worker, loops)
    metrics.add_routes(route)
    add_openai(route, Inference(controller, worker, relay), gate)
    add_logs(route, controller, worker)
    if controller:
        add_page(route)
        add_overview(route, controller)
        add_resources(route, controller)
        add_benchmarks(route, controller)
        add_events(route, controller.inventory)
        add_backup(route, controller)
        add_forward(route, controller.gateway, gate)
        add_exchange(route, controller)
    elif worker:
        add_peer_keys(route, worker)
    return route.app


def build_metrics_app(
    settings: Settings, controller: Controller | None, worker: Worker | None, metrics: Metrics
) -> flask.Flask:
    assert settings.metrics_address
    route = _routes(_access(settings.guarded or not is_loopback(settings.metrics_address[0]), controller, worker))
    metrics.add_routes(route)
    return route.app


def _access(guarded: bool, controller: Controller | None, worker: Worker | None) -> Access:
    if controller:
        return Access(lambda: guarded, controller.role_of, lambda: controller.directory.trusted)
    assert worker
    return Access(
        lambda: guarded or worker.target.credentials.guarded,
        lambda token: worker.target.credentials.roles.get(token_hash(token)),
        lambda: worker.target.credentials.trusted,
        worker.check_joined,
    )


def _routes(access: Access, controller_url: str = "") -> Routes:
    """A worker tells anybody its `controller_url`, so that must hold no password."""
    app = flask.Flask("gpud", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.extensions["access"] = access
    app.url_map.converters["int"] = _Integer
    app.url_map.strict_slashes = app.url_map.merge_slashes = False
    app.register_error_handler(Exception, _render_error)
    route = Routes(app)

    @app.before_request
    def admit() -> None:
        request = flask.request
        if controller_url and not request.endpoint and (request.path == "/" or request.path.startswith("/api/")):
            elsewhere = f"this daemon is a worker; its controller is at {controller_url}"
            try:
                access.check(_ANY_TOKEN)
            except Unauthorized:  # asking only for a token would send the caller the wrong way
                raise Unauthorized(elsewhere) from None
            raise NotFound(elsewhere)
        declared = route.declared.get(request.endpoint or "")
        access.check(declared.roles if declared else _ANY_TOKEN)

    return route


def _add_basics(route: Routes, worker: Worker | None, loops: Callable[[], Sequence[Loop]]) -> None:
    description = functools.cache(lambda: describe_api(route.declared.values()))

    @route("GET /healthz", Health, roles=[PUBLIC])
    def health() -> Health:
        """Whether every thread makes progress"""
        if stalled := [loop.name for loop in loops() if loop.stalled]:
            raise Unavailable(f"these threads have stalled: {', '.join(stalled)}")
        return Health()

    @route("GET /health", Health, roles=[PUBLIC])  # the name that coordinators probe
    @route("GET /readyz", Health, roles=[PUBLIC])
    def ready() -> Health:
        """Whether the daemon takes requests. A model has a state of its own"""
        if worker:
            worker.check_joined()
        return Health()

    @route("GET /openapi.json", dict[str, Any], roles=_ANY_TOKEN)
    def openapi() -> dict[str, Any]:
        """This description"""
        return description()


def _render_error(error: Exception) -> flask.Response:
    request, headers = flask.request, {}
    if isinstance(error, GpudError):
        status, kind, message = error.status, error.type, str(error)
    elif isinstance(error, HTTPException):
        status, kind = error.code or 500, NotFound.type if error.code == 404 else Invalid.type
        reason = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB" if status == 413 else error.name.lower()
        message = f"{request.method} {request.path}: {reason}"
        headers = {name: value for name, value in error.get_headers() if name == "Allow"}
    else:
        log.error("%s %r failed", request.method, request.path, exc_info=error)
        status, kind, message = 500, GpudError.type, f"internal error ({type(error).__name__}); see the daemon's log"
    if len(message) > MAX_MESSAGE:  # it quotes a huge value
        message = f"{message[: MAX_MESSAGE // 2]}...{message[-MAX_MESSAGE // 2 :]}"
    response = respond(error_body(message.encode(errors="replace").decode(), kind), status)
    response.headers.update(headers)
    if status in (429, 503):
        response.headers["Retry-After"] = "1" if status == 429 else "5"
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
