"""/v1: the models that can be asked, and a route for each dialect."""

from typing import Any

import flask
from msgspec import Struct

from gpud.api.http.access import current_caller
from gpud.api.http.openapi import EventStream
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes
from gpud.api.inference.dialect import Dialect
from gpud.api.inference.dispatch import Dispatcher
from gpud.api.inference.openai.dialects import ChatDialect, CompletionDialect
from gpud.errors import NotFound
from gpud.tokens import INFER

DIALECTS: list[Dialect[Any]] = [CompletionDialect(), ChatDialect()]


class ServedModel(Struct):
    id: str
    created: int
    object: str = "model"
    owned_by: str = "gpud"


class ServedModels(Struct):
    data: list[ServedModel]
    object: str = "list"


def add_inference(route: Routes, dispatcher: Dispatcher, places: RequestLimit) -> None:
    @route("GET /v1/models", ServedModels, roles=[INFER])
    def models() -> ServedModels:
        """List the models that can be asked"""
        return ServedModels([ServedModel(name, created) for name, created in dispatcher.models().items()])

    @route("GET /v1/models/<name>", ServedModel, roles=[INFER])
    def model(name: str) -> ServedModel:
        """Show one of them"""
        if (created := dispatcher.models().get(name)) is None:
            raise NotFound(f"there is no model named {name!r}")
        return ServedModel(name, created)

    for dialect in DIALECTS:
        _add_dialect(route, dialect, dispatcher, places)


def _add_dialect(route: Routes, dialect: Dialect[Any], dispatcher: Dispatcher, places: RequestLimit) -> None:
    def answer() -> flask.Response:
        return places.through(lambda: dispatcher.answer(dialect), current_caller().id)

    answer.__doc__ = dialect.summary
    reply = (dialect.reply_type, EventStream(dialect.event_data))
    route(f"POST {dialect.path}", reply, body=dialect.request_type, roles=[INFER], errors=dialect.render_error)(answer)
