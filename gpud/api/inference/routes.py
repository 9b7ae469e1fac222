"""/v1: the models that can be asked, and a route for each dialect."""

from datetime import UTC, datetime
from typing import Annotated

import flask
from msgspec import Meta, Struct

from gpud.api.http.access import current_caller
from gpud.api.http.openapi import EventStream
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes
from gpud.api.inference.anthropic.dialects import CountDialect, MessageDialect
from gpud.api.inference.dialect import Dialect
from gpud.api.inference.dispatch import Dispatcher
from gpud.api.inference.openai.dialects import ChatDialect, CompletionDialect, EmbeddingDialect, RerankDialect
from gpud.api.inference.openai.errors import openai_error
from gpud.api.inference.responses.dialect import ResponseDialect
from gpud.api.usage.accounts import Accounts
from gpud.errors import NoSuchModel
from gpud.protocol.directory import ModelCard
from gpud.tokens import INFER, RELAY

DIALECTS: list[Dialect] = [
    CompletionDialect(),
    ChatDialect(),
    ResponseDialect(),
    MessageDialect(),
    CountDialect(),
    EmbeddingDialect(),
    RerankDialect(),
]


class ServedModel(Struct, kw_only=True):
    """OpenAI's fields, then Anthropic's. Clients know the context's length under three names."""

    id: str
    created: int
    object: str = "model"
    owned_by: str = "gpud"
    root: Annotated[str, Meta(description="The model's own name, which differs from `id` for an alias")]
    type: str = "model"
    display_name: str
    created_at: datetime
    lifecycle: str = "active"
    max_model_len: int | None
    context_length: int | None
    max_input_tokens: int | None


class ServedModels(Struct):
    data: list[ServedModel]
    object: str = "list"
    has_more: bool = False


def _served_model(name: str, card: ModelCard) -> ServedModel:
    return ServedModel(
        id=name,
        root=card.name,
        created=card.created,
        display_name=name,
        created_at=datetime.fromtimestamp(card.created, UTC),
        max_model_len=card.context,
        context_length=card.context,
        max_input_tokens=card.context,
    )


def add_inference(route: Routes, dispatcher: Dispatcher, places: RequestLimit, accounts: Accounts) -> None:
    @route("GET /v1/models", ServedModels, roles=[INFER], errors=openai_error)
    def models() -> ServedModels:
        """List the models that can be asked"""
        return ServedModels([_served_model(name, card) for name, card in dispatcher.models().items()])

    @route("GET /v1/models/<name>", ServedModel, roles=[INFER], errors=openai_error)
    def model(name: str) -> ServedModel:
        """Show one of them"""
        if (card := dispatcher.models().get(name)) is None:
            raise NoSuchModel(f"there is no model named {name!r}", "model")
        return _served_model(name, card)

    for dialect in DIALECTS:
        _add_dialect(route, dialect, dispatcher, places, accounts)


def _add_dialect(
    route: Routes, dialect: Dialect, dispatcher: Dispatcher, places: RequestLimit, accounts: Accounts
) -> None:
    def answer() -> flask.Response:
        receipt = accounts.open()
        return places.through(lambda: dispatcher.answer(dialect, receipt, accounts.admit), current_caller().id)

    accounts.cover(f"POST {dialect.path}")
    answer.__doc__ = dialect.summary
    reply = (dialect.reply_type, EventStream(dialect.event_data)) if dialect.event_data else dialect.reply_type
    route(f"POST {dialect.path}", reply, body=dialect.request_type, roles=[INFER, RELAY], errors=dialect.render_error)(
        answer
    )
