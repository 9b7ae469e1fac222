"""Finds an instance for a request. Every daemon does so, for every model in its directory."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial

import flask

from gpud.api.http.access import Interest, current_caller
from gpud.api.http.json_bodies import as_field, parse
from gpud.api.http.request_limit import held_until_sent
from gpud.api.http.routing import read_fields
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.balancer import Balancer
from gpud.api.inference.builtin import BuiltinBackend
from gpud.api.inference.coordinator import answer_coordinator, is_coordinator
from gpud.api.inference.dialect import Dialect, InferenceRequest
from gpud.api.inference.instance_stream import OwnInstances
from gpud.api.inference.journey import Roads
from gpud.api.inference.passthrough import pass_through
from gpud.api.inference.pool import Pool
from gpud.api.inference.relay import Interrupted, Relay
from gpud.api.inference.text_models import TextModels
from gpud.api.usage.receipt import NO_TOKENS, Receipt
from gpud.config import Settings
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
"""One outside engine that dies on a request is bad luck. After a second, the request goes to no third."""


class Dispatcher:
    """Takes a request of any dialect to the builtin backend, or passes it on to an outside engine."""

    def __init__(self, settings: Settings, pool: Pool, worker: WorkerAgent | None) -> None:
        self.turns = InterpreterTurns()
        self.own = OwnInstances(worker, self.turns) if worker else None
        self._pool, self._worker = pool, worker
        self._relay, texts = Relay(lambda server: pool.directory.is_lost(server), pool.dialer), TextModels(pool, worker)
        # Clients that have chosen a worker are spread out already. Those of a controller are not.
        self._balancer = Balancer(lambda server: bool(settings.join) and pool.is_here(server))
        self._roads = Roads(pool, self._relay, self._balancer, self.own, settings.heal_seconds)
        self._builtin = BuiltinBackend(self._roads, texts, self.turns)
        self.loops = [self._relay.loop, texts.loop]

    def stop(self) -> None:
        """Ends with an error the requests that would go on elsewhere, or wait for an instance."""
        self._roads.closed.set()

    def models(self) -> dict[str, ModelCard]:
        """Those that the caller may ask, by their names and aliases."""
        self._pool.refresh()
        return self._known_models()

    def _known_models(self) -> dict[str, ModelCard]:
        caller, cards = current_caller(), self._pool.directory.served_models()
        return {name: card for name, card in cards.items() if caller.may_use(name, card.name)}

    def answer(self, dialect: Dialect, receipt: Receipt, admit: Callable[[], None]) -> flask.Response:
        """`admit` raises if the caller is past a limit."""
        try:
            request = self._read(dialect, receipt)
            admit()
            return self._answer_or_list_models(request)
        except GpudError:
            self.turns.charge(current_caller().id, REFUSAL_SECONDS)
            raise

    def _answer_or_list_models(self, request: InferenceRequest) -> flask.Response:
        try:
            return self._answer_by_any_name(request)
        except NoSuchModel as error:
            served = ", ".join(self._known_models()) or "none"
            raise NoSuchModel(f"{error}; these are served: {served}", "model") from None

    def _answer_by_any_name(self, request: InferenceRequest) -> flask.Response:
        """An alias may move, and a model be removed or deployed again, while a request is on its way there."""
        model = self._resolve(request.model)
        number = self._id_of(model)
        try:
            return self._answer(_addressed_to(model, request))
        except (NotFound, Unavailable):
            successor = self._resolve(request.model)
            if self._id_of(successor) == number or request.receipt.read_tokens().output:
                raise
        return self._answer(_addressed_to(successor, request))

    def _id_of(self, model: str) -> int | None:
        entry = self._pool.directory.models.get(model)
        return entry.id if entry else None

    def _resolve(self, name: str) -> str:
        """A relayed request's entrance has done that, from a directory that may be newer than this one."""
        if current_caller().relayed:
            return name
        directory = self._pool.directory
        entry = directory.models.get(directory.resolve(name))
        if entry is None or entry.outage:
            self._pool.refresh()
        return self._pool.directory.resolve(name)

    def _answer(self, request: InferenceRequest) -> flask.Response:
        only = flask.request.headers.get(INSTANCE_HEADER, "")
        # A coordinator has chosen this worker, and cuts whatever passes through here when that instance goes.
        worker = self._worker
        if worker and is_coordinator(worker.target, request.model) and (own := worker.announced(request.model)):
            late = own.target.retiring
            answer = partial(self._ask, own, request, late)
            return answer_coordinator(own.requests, late, answer, request.interest.is_over)
        if worker and (only or current_caller().relayed):
            return self._answer_here(request, only)
        entry = self._pool.directory.entry(request.model)
        return self._builtin.answer(entry, request) if entry.builtin else self._pass_on(request)

    def _read(self, dialect: Dialect, receipt: Receipt) -> InferenceRequest:
        caller, interest = current_caller().id, Interest()
        with self.turns.take(caller):
            interest.check()  # it may have waited long
            fields = read_fields()
            model = parse(fields.get("model", b"null"), str | None, "`model` must be a string")
        model = model or self._only_model()
        receipt.asked_for, receipt.ends_stream = model, dialect.ends_stream
        return InferenceRequest(dialect, model, fields, caller, interest, receipt)

    def _only_model(self) -> str:
        cards = self._known_models()
        if not _are_one_model(cards):
            cards = self.models()
        if not _are_one_model(cards):
            raise Invalid(f"`model` is missing; these are served: {', '.join(cards) or 'none'}", "model")
        return next(iter(cards))

    def _pass_on(self, request: InferenceRequest) -> flask.Response:
        """Each worker is tried at most once, for as long as nothing has been sent to the client."""
        tried: set[int] = set()
        failure: GpudError = Unavailable(f"{request.model} has no instance")
        interruptions = 0
        while candidates := self._balancer.candidates(self._pool.directory.servers(request.model), tried):
            try:
                return self._pass_to_one(candidates, tried, request)
            except NoLiveCopy:
                raise
            except (Unavailable, Busy, NotFound) as error:
                request.receipt.set_tokens(NO_TOKENS)  # the client is told nothing of this attempt
                interruptions += isinstance(error, Interrupted)
                if interruptions == MAX_INTERRUPTIONS:
                    raise Interrupted(f"{error}; that is the second instance lost on this request") from None
                failure = Busy(str(error)) if isinstance(error, Busy) else Unavailable(str(error))
            request.interest.check()
        self._pool.refresh()  # the name may be another model's by now
        raise failure

    def _pass_to_one(self, candidates: list[Server], tried: set[int], request: InferenceRequest) -> flask.Response:
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(self._balancer.choose(candidates, {}))
            tried.add(server.id)
            is_here = self._pool.is_here(server)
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
        return self._builtin.answer_at(instance, request, late)


def _are_one_model(cards: dict[str, ModelCard]) -> bool:
    return len({card.name for card in cards.values()}) == 1


def _addressed_to(model: str, request: InferenceRequest) -> InferenceRequest:
    """With the model's own name, which is the only one that an outside engine knows."""
    current_caller().check_may_use(request.model, model)
    request.receipt.model = model
    return dataclasses.replace(request, model=model, fields=request.fields | {"model": as_field(model)})
