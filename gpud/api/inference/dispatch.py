"""/v1: OpenAI's API. A worker answers from its own instances, and the controller from the least busy of all."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import flask
from msgspec import Struct

from gpud.api.http.openapi import EVENTS
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes, client_left, read_json, respond
from gpud.api.inference.coordinator import answer_coordinator, is_coordinator
from gpud.api.inference.openai.replies import Completion, Writer
from gpud.api.inference.openai.requests import ChatRequest, CompletionRequest, parse_request
from gpud.api.inference.passthrough import pass_through
from gpud.api.inference.relay import Relay, event_stream
from gpud.control.controller import Controller
from gpud.engine.generation import Generation
from gpud.errors import Busy, Invalid, NoLiveCopy, NotFound, Unavailable
from gpud.protocol import wire
from gpud.protocol.directory import Server
from gpud.tokens import INFER
from gpud.worker.external.instance import EngineInstance
from gpud.worker.instance import Instance
from gpud.worker.worker import Worker

Request = CompletionRequest | ChatRequest
_REPLY = (Completion, EVENTS)
INSTANCE_HEADER = "X-Gpud-Instance"
"""Keeps a request to one of the daemon's own instances, as a benchmark needs."""


class ServedModel(Struct):
    id: str
    created: int
    object: str = "model"
    owned_by: str = "gpud"


class ServedModels(Struct):
    data: list[ServedModel]
    object: str = "list"


class Inference:
    def __init__(self, controller: Controller | None, worker: Worker | None, relay: Relay) -> None:
        self._controller, self._worker, self._relay = controller, worker, relay
        self._started = int(time.time())
        self._lock = threading.Lock()
        self._open: Counter[int] = Counter()
        self._last_turn: dict[int, float] = {}

    def models(self) -> dict[str, int]:
        if self._controller:
            return self._controller.directory.served_models()
        return dict.fromkeys(self._worker.served_models() if self._worker else (), self._started)

    def answer(self, kind: type[Request]) -> flask.Response:
        fields = read_json()
        if not isinstance(name := fields.get("model") or self._only_model(), str):
            raise Invalid("`model` must be a string")
        # Only the instance checks the rest, since an outside engine has rules of its own.
        fields["model"], only = name, flask.request.headers.get(INSTANCE_HEADER, "")
        abandoned = client_left()
        # A coordinator has chosen this worker, and cuts whatever passes through here when that instance goes.
        if self._worker and is_coordinator(self._worker.target, name) and (own := self._worker.announced(name)):
            late = own.target.retiring
            answer = partial(self._ask, own, kind, fields, abandoned, late)
            return answer_coordinator(own.requests, late, answer, abandoned)
        if not self._controller or (only and self._worker):
            return self._answer_here(kind, fields, abandoned, only)
        tried: set[int] = set()
        failure: Unavailable | Busy | None = None
        while not (failure and abandoned()) and (
            server := self._choose(self._controller.directory.servers(name), tried)
        ):
            tried.add(server.id)
            with contextlib.ExitStack() as stack:
                stack.callback(self._release, server)
                try:
                    if self._worker and server.id == self._worker.target.worker_id:
                        response = self._answer_here(kind, fields, abandoned)
                    else:
                        response = self._relay.to_worker(server, flask.request.path, _encoded(fields), abandoned)
                except NoLiveCopy:
                    raise
                except (Unavailable, Busy, NotFound) as error:
                    failure = Busy(str(error)) if isinstance(error, Busy) else Unavailable(str(error))
                    continue
                response.call_on_close(stack.pop_all().close)
                return response
        raise failure or Unavailable(f"{name} has no instance")

    def _only_model(self) -> str:
        if len(names := list(self.models())) != 1:
            raise Invalid(f"`model` is missing; these are served: {', '.join(names) or 'none'}")
        return names[0]

    def _choose(self, tiers: list[list[Server]], tried: set[int]) -> Server | None:
        """A worker is listed once for each of its instances. Equally busy ones take turns."""
        with self._lock:
            for tier in tiers:
                instances = Counter(worker.id for worker in tier)
                if fresh := [worker for worker in tier if worker.id not in tried]:
                    best = min(fresh, key=lambda w: (self._open[w.id] / instances[w.id], self._last_turn.get(w.id, 0)))
                    self._open[best.id] += 1
                    self._last_turn[best.id] = time.monotonic()
                    return best
        return None

    def _release(self, server: Server) -> None:
        with self._lock:
            self._open[server.id] -= 1

    def _answer_here(
        self, kind: type[Request], fields: dict[str, Any], abandoned: Callable[[], bool], only: str = ""
    ) -> flask.Response:
        assert self._worker
        return self._ask(self._worker.instance_of(fields["model"], only), kind, fields, abandoned)

    def _ask(
        self,
        instance: Instance | EngineInstance,
        kind: type[Request],
        fields: dict[str, Any],
        abandoned: Callable[[], bool],
        late: bool = False,
    ) -> flask.Response:
        if isinstance(instance, EngineInstance):
            return pass_through(self._relay, instance, flask.request.path, _encoded(fields), abandoned)
        return self._generate(instance, fields["model"], parse_request(fields, kind), abandoned, late)  # type: ignore[type-var]

    def _generate(
        self, instance: Instance, name: str, request: Request, abandoned: Callable[[], bool], late: bool
    ) -> flask.Response:
        with contextlib.ExitStack() as stack:
            engine = stack.enter_context(instance.serve(late))
            order = request.order(engine.text)
            generation = stack.enter_context(contextlib.closing(Generation(engine, order)))
            writer, pieces = Writer(name, request, order, engine.text, generation), generation.pieces(abandoned)
            if not request.stream:
                return respond(writer.whole(pieces))
            first = list(itertools.islice(pieces, 1))  # a failure up to here still gets its own status
            response = event_stream(writer.events(itertools.chain(first, pieces)))
            response.call_on_close(stack.pop_all().close)
            return response


def _encoded(fields: dict[str, Any]) -> bytes:
    try:
        return wire.encode(fields)
    except RecursionError:  # the stack is deeper here than where it was decoded
        raise Invalid("the body is nested too deeply") from None


def add_openai(route: Routes, inference: Inference, gate: RequestLimit) -> None:
    @route("GET /v1/models", ServedModels, roles=[INFER])
    def models() -> ServedModels:
        """List the models that can be asked"""
        return ServedModels([ServedModel(name, created) for name, created in inference.models().items()])

    @route("GET /v1/models/<name>", ServedModel, roles=[INFER])
    def model(name: str) -> ServedModel:
        """Show one of them"""
        if (created := inference.models().get(name)) is None:
            raise NotFound(f"there is no model named {name!r}")
        return ServedModel(name, created)

    @route("POST /v1/completions", _REPLY, body=CompletionRequest, roles=[INFER])
    def complete() -> flask.Response:
        """Continue a prompt"""
        return gate.through(lambda: inference.answer(CompletionRequest))

    @route("POST /v1/chat/completions", _REPLY, body=ChatRequest, roles=[INFER])
    def chat() -> flask.Response:
        """Answer a chat"""
        return gate.through(lambda: inference.answer(ChatRequest))
