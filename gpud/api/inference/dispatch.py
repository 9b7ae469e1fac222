"""Finds an instance for a request. A worker has only its own, and the controller takes the least busy of all."""

import contextlib
import threading
import time
from collections import Counter
from functools import partial

import flask

from gpud.api.http.access import Interest, current_caller
from gpud.api.http.json_bodies import as_field, parse
from gpud.api.http.request_limit import held_until_sent
from gpud.api.http.routing import read_fields
from gpud.api.http.turns import Turns
from gpud.api.inference.builtin import BuiltinBackend
from gpud.api.inference.coordinator import answer_coordinator, is_coordinator
from gpud.api.inference.dialect import Dialect, InferenceRequest
from gpud.api.inference.passthrough import pass_through
from gpud.api.inference.relay import Interrupted, Relay
from gpud.control.controller import Controller
from gpud.errors import Busy, GpudError, Invalid, NoLiveCopy, NotFound, Unavailable
from gpud.protocol.directory import ModelCard, Server
from gpud.worker.external.instance import EngineInstance
from gpud.worker.instance import Instance
from gpud.worker.worker import Worker

INSTANCE_HEADER = "X-Gpud-Instance"
"""Keeps a request to one of the daemon's own instances, as a benchmark needs."""
REFUSAL_SECONDS = 0.002
"""What a request costs outside its turns. One that is refused waits for no model, so nothing else slows a flood."""
MAX_INTERRUPTIONS = 2
"""One worker that dies on a request is bad luck. After a second, the request is suspect and goes to no third."""


class Dispatcher:
    """Takes a request of any dialect to an instance: in this daemon, or through the relay."""

    def __init__(self, controller: Controller | None, worker: Worker | None, relay: Relay, turns: Turns) -> None:
        self._controller, self._worker, self._relay, self._turns = controller, worker, relay, turns
        self._builtin = BuiltinBackend(turns)
        self._started = int(time.time())
        self._lock = threading.Lock()
        self._open: Counter[int] = Counter()
        self._last_chosen: dict[int, float] = {}

    def models(self) -> dict[str, ModelCard]:
        if self._controller:
            return self._controller.directory.served_models()
        contexts = self._worker.served_models() if self._worker else {}
        return {name: ModelCard(self._started, context) for name, context in contexts.items()}

    def answer(self, dialect: Dialect) -> flask.Response:
        try:
            return self._answer(dialect)
        except GpudError:
            self._turns.charge(current_caller().id, REFUSAL_SECONDS)
            raise

    def _answer(self, dialect: Dialect) -> flask.Response:
        request, only = self._read(dialect), flask.request.headers.get(INSTANCE_HEADER, "")
        # A coordinator has chosen this worker, and cuts whatever passes through here when that instance goes.
        worker = self._worker
        if worker and is_coordinator(worker.target, request.model) and (own := worker.announced(request.model)):
            late = own.target.retiring
            answer = partial(self._ask, own, request, late)
            return answer_coordinator(own.requests, late, answer, request.interest.is_over)
        if not self._controller or (only and self._worker):
            return self._answer_here(request, only)
        return self._answer_anywhere(self._controller, request)

    def _read(self, dialect: Dialect) -> InferenceRequest:
        caller, interest = current_caller().id, Interest()
        with self._turns.take(caller):
            interest.check()  # it may have waited long
            fields = read_fields()
            model = parse(fields.get("model", b"null"), str | None, "`model` must be a string") or self._only_model()
        return InferenceRequest(dialect, model, fields | {"model": as_field(model)}, caller, interest)

    def _only_model(self) -> str:
        if len(names := list(self.models())) != 1:
            raise Invalid(f"`model` is missing; these are served: {', '.join(names) or 'none'}", "model")
        return names[0]

    def _answer_anywhere(self, controller: Controller, request: InferenceRequest) -> flask.Response:
        """Each worker is tried at most once, for as long as nothing has been sent to the client."""
        tried: set[int] = set()
        failure: GpudError = Unavailable(f"{request.model} has no instance")
        interruptions = 0
        while server := self._choose(controller.directory.servers(request.model), tried):
            tried.add(server.id)
            try:
                return self._answer_on(server, request)
            except NoLiveCopy:
                raise
            except (Unavailable, Busy, NotFound) as error:
                interruptions += isinstance(error, Interrupted)
                if interruptions == MAX_INTERRUPTIONS:
                    raise Interrupted(f"{error}; that is the second instance lost on this request") from None
                failure = Busy(str(error)) if isinstance(error, Busy) else Unavailable(str(error))
            request.interest.check()
        raise failure

    def _answer_on(self, server: Server, request: InferenceRequest) -> flask.Response:
        with contextlib.ExitStack() as stack:
            stack.callback(self._release, server)
            is_here = self._worker and server.id == self._worker.target.worker_id
            response = self._answer_here(request) if is_here else self._relay.to_worker(server, request)
            return held_until_sent(response, stack)

    def _answer_here(self, request: InferenceRequest, only: str = "") -> flask.Response:
        assert self._worker
        return self._ask(self._worker.instance_of(request.model, only), request)

    def _ask(
        self, instance: Instance | EngineInstance, request: InferenceRequest, late: bool = False
    ) -> flask.Response:
        if isinstance(instance, EngineInstance):
            return pass_through(self._relay, instance, request, late)
        return self._builtin.answer(instance, request, late)

    def _choose(self, tiers: list[list[Server]], tried: set[int]) -> Server | None:
        """A worker is listed once for each of its instances. Equally busy ones take turns."""
        with self._lock:
            for tier in tiers:
                instances = Counter(server for server in tier if server.id not in tried)
                loads = {
                    server: (self._open[server.id] / count, self._last_chosen.get(server.id, 0))
                    for server, count in instances.items()
                }
                if loads:
                    best = min(loads, key=loads.__getitem__)
                    self._open[best.id] += 1
                    self._last_chosen[best.id] = time.monotonic()
                    return best
        return None

    def _release(self, server: Server) -> None:
        with self._lock:
            self._open[server.id] -= 1
