"""Finds an instance for a request. A worker has only its own, and the controller takes the least busy of all."""

import contextlib
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import flask

from gpud.api.http.access import Interest, current_caller
from gpud.api.http.json_bodies import as_field, parse
from gpud.api.http.request_limit import held_until_sent
from gpud.api.http.routing import read_fields
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.builtin import BuiltinBackend
from gpud.api.inference.coordinator import answer_coordinator, is_coordinator
from gpud.api.inference.dialect import Dialect, InferenceRequest
from gpud.api.inference.passthrough import pass_through
from gpud.api.inference.relay import Interrupted, Relay
from gpud.api.usage.receipt import NO_TOKENS, Receipt
from gpud.control.controller import Controller
from gpud.errors import Busy, GpudError, Invalid, NoLiveCopy, NoSuchModel, NotFound, Unavailable
from gpud.protocol.directory import ModelCard, Server
from gpud.worker.external.instance import EngineInstance
from gpud.worker.instance import BuiltinInstance
from gpud.worker.worker import WorkerAgent

INSTANCE_HEADER = "X-Gpud-Instance"
"""Keeps a request to one of the daemon's own instances, as a benchmark needs."""
REFUSAL_SECONDS = 0.002
"""What a request costs outside its turns. One that is refused waits for no model, so nothing else slows a flood."""
MAX_INTERRUPTIONS = 2
"""One worker that dies on a request is bad luck. After a second, the request is suspect and goes to no third."""


class Dispatcher:
    """Takes a request of any dialect to an instance: in this daemon, or through the relay."""

    def __init__(
        self, controller: Controller | None, worker: WorkerAgent | None, relay: Relay, turns: InterpreterTurns
    ) -> None:
        self._controller, self._worker, self._relay, self._turns = controller, worker, relay, turns
        self._builtin = BuiltinBackend(turns)
        self._started = int(time.time())
        self._lock = threading.Lock()
        self._open: Counter[int] = Counter()
        self._last_chosen: dict[int, float] = {}

    def models(self) -> dict[str, ModelCard]:
        """Those that the caller may ask, by their names and aliases."""
        caller = current_caller()
        return {name: card for name, card in self._all_models().items() if caller.may_use(name, card.name)}

    def _all_models(self) -> dict[str, ModelCard]:
        if self._controller:
            return self._controller.directory.served_models()
        assert self._worker
        cards = {
            name: ModelCard(name, self._started, context) for name, context in self._worker.served_models().items()
        }
        return cards | {alias: cards[name] for alias, name in self._worker.aliases().items() if name in cards}

    def answer(self, dialect: Dialect, receipt: Receipt, admit: Callable[[], None]) -> flask.Response:
        """`admit` raises if the caller is past a limit."""
        try:
            request = self._read(dialect, receipt)
            admit()
            return self._answer_by_any_name(request)
        except GpudError:
            self._turns.charge(current_caller().id, REFUSAL_SECONDS)
            raise

    def _answer_by_any_name(self, request: InferenceRequest) -> flask.Response:
        """An alias may move, and its old model be removed, while a request is on its way there."""
        model = self._resolve(request.model)
        try:
            return self._answer(_addressed_to(model, request))
        except (NotFound, Unavailable) as error:
            if (successor := self._resolve(request.model)) != model:
                return self._answer(_addressed_to(successor, request))
            if isinstance(error, NoSuchModel):
                raise NoSuchModel(f"{error}; these are served: {', '.join(self.models()) or 'none'}", "model") from None
            raise

    def _resolve(self, name: str) -> str:
        """The controller has resolved a relayed request's name, from a directory that may be newer than a target."""
        if self._controller:
            return self._controller.directory.resolve(name)
        assert self._worker
        return name if current_caller().relayed else self._worker.aliases().get(name, name)

    def _answer(self, request: InferenceRequest) -> flask.Response:
        only = flask.request.headers.get(INSTANCE_HEADER, "")
        # A coordinator has chosen this worker, and cuts whatever passes through here when that instance goes.
        worker = self._worker
        if worker and is_coordinator(worker.target, request.model) and (own := worker.announced(request.model)):
            late = own.target.retiring
            answer = partial(self._ask, own, request, late)
            return answer_coordinator(own.requests, late, answer, request.interest.is_over)
        if not self._controller or (only and self._worker):
            return self._answer_here(request, only)
        return self._answer_anywhere(self._controller, request)

    def _read(self, dialect: Dialect, receipt: Receipt) -> InferenceRequest:
        caller, interest = current_caller().id, Interest()
        with self._turns.take(caller):
            interest.check()  # it may have waited long
            fields = read_fields()
            model = parse(fields.get("model", b"null"), str | None, "`model` must be a string") or self._only_model()
        receipt.asked_for, receipt.ends_stream = model, dialect.ends_stream
        return InferenceRequest(dialect, model, fields, caller, interest, receipt)

    def _only_model(self) -> str:
        cards = self.models()
        if len({card.name for card in cards.values()}) != 1:
            raise Invalid(f"`model` is missing; these are served: {', '.join(cards) or 'none'}", "model")
        return next(iter(cards))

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
                request.receipt.set_tokens(NO_TOKENS)  # the client is told nothing of this attempt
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
        self, instance: BuiltinInstance | EngineInstance, request: InferenceRequest, late: bool = False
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


def _addressed_to(model: str, request: InferenceRequest) -> InferenceRequest:
    """With the model's own name, which is the only one that an outside engine knows."""
    current_caller().check_may_use(request.model, model)
    request.receipt.model = model
    return dataclasses.replace(request, model=model, fields=request.fields | {"model": as_field(model)})
