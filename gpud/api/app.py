"""The Flask application: which routes a daemon has, who may call them, and how errors look."""

import functools
import logging
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import flask
from msgspec import Struct
from werkzeug.exceptions import HTTPException, MethodNotAllowed
from werkzeug.routing import IntegerConverter

from gpud.api.admin.backup import add_backup
from gpud.api.admin.benchmarks import add_benchmarks
from gpud.api.admin.controllers import add_controllers
from gpud.api.admin.events import add_events
from gpud.api.admin.logs import add_logs
from gpud.api.admin.metrics import Metrics
from gpud.api.admin.resources import add_resources
from gpud.api.admin.usage import add_usage
from gpud.api.exchange import add_exchange, add_peer_keys
from gpud.api.http.access import Access
from gpud.api.http.openapi import describe_api
from gpud.api.http.readiness import Readiness
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import PUBLIC, Routes, error_record, respond
from gpud.api.inference.dispatch import Dispatcher
from gpud.api.inference.forward import add_forward
from gpud.api.inference.pool import add_model_text
from gpud.api.inference.relay import RETRY_HEADER, Interrupted
from gpud.api.inference.routes import add_inference
from gpud.api.inference.token_hop import add_token_hop
from gpud.api.leader import LeaderRoutes
from gpud.api.page.overview import add_overview
from gpud.api.page.page import add_page
from gpud.api.usage.accounts import Accounts
from gpud.api.usage.ledger import Ledger
from gpud.api.weights import add_peer_weights
from gpud.config import Settings, is_loopback
from gpud.control.controller import Controller
from gpud.errors import GpudError, Invalid, NotFound, Unauthorized, Unavailable
from gpud.loop import Loop
from gpud.tokens import INFER, SCRAPE, lookup_hash
from gpud.worker.worker import WorkerAgent

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 2**20
MAX_MESSAGE, MAX_PARAM = 8192, 256
_ANY_TOKEN = [INFER, SCRAPE]


class Health(Struct):
    status: str = "ok"


class _Integer(IntegerConverter):
    regex = "[0-9]{1,18}"  # what SQLite can hold


def build_app(
    settings: Settings,
    controller: Controller | None,
    worker: WorkerAgent | None,
    dispatcher: Dispatcher,
    ledger: Ledger,
    metrics: Metrics,
    loops: Callable[[], Sequence[Loop]],
    readiness: Readiness,
    leader_routes: LeaderRoutes | None = None,
) -> flask.Flask:
    route = _routes(_access(settings.guarded, controller, worker), re.sub("[^/]*@", "", settings.join or ""))
    places, turns = RequestLimit(settings.max_requests, "inference requests"), dispatcher.turns
    accounts = Accounts(route, ledger, turns)
    _add_basics(route, worker, loops, readiness)
    metrics.add_routes(route)
    add_inference(route, dispatcher, places, accounts)
    if dispatcher.own:
        add_token_hop(route, dispatcher.own, places, turns)
    own_routes = {endpoint for endpoint in route.declared if " /metrics/" not in endpoint}
    add_logs(route, controller, worker)
    if controller:
        add_page(route)
        add_overview(route, controller)
        add_resources(route, controller)
        add_benchmarks(route, controller)
        add_events(route, controller.reader)
        add_backup(route, controller)
        add_usage(route, controller.usage, ledger)
        add_forward(route, controller.gateway, lambda name: controller.directory.resolve(name), places, turns, accounts)
        add_exchange(route, controller)
        if leader_routes:
            leader_routes.cover(route, route.declared.keys() - own_routes)
        add_controllers(route, leader_routes.elected if leader_routes else None)
    if worker and settings.may_outlive_controller:
        add_peer_keys(route, worker)
    if worker:
        add_model_text(route, worker)
        add_peer_weights(route, worker.supply)
        accounts.add_receipts(route)
    return route.app


def build_metrics_app(
    settings: Settings,
    controller: Controller | None,
    worker: WorkerAgent | None,
    metrics: Metrics,
    leader_routes: LeaderRoutes | None,
) -> flask.Flask:
    assert settings.metrics_address
    route = _routes(_access(settings.guarded or not is_loopback(settings.metrics_address[0]), controller, worker))
    metrics.add_routes(route)
    if leader_routes:
        leader_routes.cover(route, [endpoint for endpoint in route.declared if " /metrics/" in endpoint])
    return route.app


def _access(guarded: bool, controller: Controller | None, worker: WorkerAgent | None) -> Access:
    def peer_of(token: str) -> int | None:
        return worker.directory.current.members.who(token) if worker else None

    def role_at_controller(token: str) -> str | None:
        """Another controller may lead, and show this daemon's worker a token that is valid only there."""
        assert controller
        role = controller.role_of(token)
        if role is None and worker and (digest := lookup_hash(token)) in (told := worker.target.credentials).own:
            return told.roles[digest]
        return role

    if controller:
        return Access(
            lambda: guarded,
            role_at_controller if controller.settings.etcd else controller.role_of,
            lambda: controller.credentials.trusted,
            keys=lambda: controller.credentials.keys,
            peer_of=peer_of,
        )
    assert worker
    return Access(
        lambda: guarded or worker.target.credentials.guarded,
        lambda token: worker.target.credentials.roles.get(lookup_hash(token)),
        lambda: worker.target.credentials.trusted,
        worker.check_joined,
        lambda: worker.target.credentials.keys,
        peer_of,
    )


def _routes(access: Access, controller_url: str = "") -> Routes:
    """A worker tells anybody its `controller_url`, so that must hold no password."""
    app = flask.Flask("gpud", static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.extensions["access"], app.extensions["stopped"] = access, threading.Event()
    app.url_map.converters["int"] = _Integer
    app.url_map.strict_slashes = app.url_map.merge_slashes = False
    route = Routes(app)
    app.register_error_handler(Exception, functools.partial(_render_error, route))

    @app.before_request
    def admit() -> None:
        request = flask.request
        if controller_url and not request.endpoint and (request.path == "/" or request.path.startswith("/api/")):
            elsewhere = f"this daemon is a worker; its controller is at {controller_url}"
            try:
                access.admit(_ANY_TOKEN)
            except Unauthorized:  # asking only for a token would send the caller the wrong way
                raise Unauthorized(elsewhere) from None
            raise NotFound(elsewhere)
        declared = route.declared.get(request.endpoint or "")
        access.admit(declared.roles if declared else _ANY_TOKEN)

    return route


def _add_basics(
    route: Routes, worker: WorkerAgent | None, loops: Callable[[], Sequence[Loop]], readiness: Readiness
) -> None:
    description = functools.cache(lambda: describe_api(route.declared.values()))

    @route("GET /healthz", Health, roles=[PUBLIC])
    def health() -> Health:
        """Whether every thread makes progress"""
        if stalled := [loop.name for loop in loops() if loop.stalled]:
            raise Unavailable(f"these threads have stalled: {', '.join(stalled)}")
        return Health()

    @route("GET /health", Health, roles=[PUBLIC])
    def joined() -> Health:
        """For coordinators. As /readyz, but true while the daemon stops, or they would cut its last streams"""
        if worker:
            worker.check_joined()
        return Health()

    @route("GET /readyz", Health, roles=[PUBLIC])
    def ready() -> Health:
        """Whether the daemon takes requests. A model has a state of its own"""
        joined()
        readiness.check()
        return Health()

    @route("GET /openapi.json", dict[str, Any], roles=_ANY_TOKEN)
    def openapi() -> dict[str, Any]:
        """This description"""
        return description()


def _render_error(route: Routes, cause: Exception) -> flask.Response:
    error = _as_gpud_error(cause)
    message = str(error)
    if len(message) > MAX_MESSAGE:  # it quotes a huge value
        message = f"{message[: MAX_MESSAGE // 2]}...{message[-MAX_MESSAGE // 2 :]}"
    shown = GpudError(message.encode(errors="replace").decode(), error.param and error.param[:MAX_PARAM])
    shown.status, shown.type, shown.code = error.status, error.type, error.code
    declared = route.declared.get(flask.request.endpoint or "")
    response = respond(declared.errors(shown) if declared else error_record(shown), error.status)
    if isinstance(cause, MethodNotAllowed):
        response.allow.update(cause.valid_methods or ())
    elif isinstance(cause, Interrupted):
        response.headers[RETRY_HEADER] = "false"
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after or (1 if error.status == 429 else 5))
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _as_gpud_error(cause: Exception) -> GpudError:
    request = flask.request
    if isinstance(cause, GpudError):
        return cause
    if not isinstance(cause, HTTPException):
        log.error("%s %r failed", request.method, request.path, exc_info=cause)
        return GpudError(f"internal error ({type(cause).__name__}); see the daemon's log")
    reason = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB" if cause.code == 413 else cause.name.lower()
    error = (NotFound if cause.code == 404 else Invalid)(f"{request.method} {request.path}: {reason}")
    error.status = cause.code or 500
    return error
