"""/openapi.json, from the declared routes."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from gpud import __version__
from gpud.api.http.routing import PUBLIC, Route

_ARGUMENT = re.compile(r"<(?:(\w+):)?(\w+)>")


@dataclass(frozen=True)
class EventStream:
    """A reply of server-sent events."""

    data: tuple[type | str, ...]
    """The records and the fixed words that an event may carry."""


class Problem(Struct):
    message: str
    type: str
    code: str | None = None
    param: str | None = None


class Error(Struct):
    error: Problem


def describe_api(routes: Collection[Route]) -> dict[str, Any]:
    """Leaves out the routes between daemons, which change with the protocol version."""
    routes = [route for route in routes if not route.between_daemons]
    bodies = [Error, *(body for route in routes for body in (route.body, *route.replies.values()))]
    kinds = [kind for body in bodies for kind in _alternatives(body)]
    kinds += [data for kind in kinds if isinstance(kind, EventStream) for data in kind.data]
    records = list(dict.fromkeys(kind for kind in kinds if not isinstance(kind, str | EventStream)))
    references, components = msgspec.json.schema_components(records, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(records, references, strict=True))

    def event_schema(stream: EventStream) -> dict[str, Any]:
        words = [{"const": data} for data in stream.data if isinstance(data, str)]
        records = {"anyOf": [schemas[data] for data in stream.data if not isinstance(data, str)]}
        record = {"type": "string", "contentMediaType": "application/json", "contentSchema": records}
        return {"type": "object", "required": ["data"], "properties": {"data": {"anyOf": [*words, record]}}}

    def content(reply: Any) -> dict[str, Any]:
        media = {}
        for kind in _alternatives(reply):
            if isinstance(kind, EventStream):
                media["text/event-stream"] = {"schema": event_schema(kind)}
            elif isinstance(kind, str):
                media[kind] = {"schema": {"type": "string"}}
            else:
                media["application/json"] = {"schema": schemas[kind]}
        return {"content": media} if media else {}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation: dict[str, Any] = {
            "summary": route.view.__doc__,
            "parameters": _parameters(route),
            "responses": {
                str(status): {"description": "Success", **content(reply)} for status, reply in route.replies.items()
            }
            | {"default": {"description": "Failure", **content(Error)}},
        }
        if route.body:
            operation["requestBody"] = content(route.body)
        if PUBLIC not in route.roles:
            operation["security"] = [{"token": []}, {}]
        paths.setdefault(_ARGUMENT.sub(r"{\2}", route.path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpud", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _alternatives(reply: Any) -> tuple[Any, ...]:
    return reply if isinstance(reply, tuple) else () if reply is None else (reply,)


def _parameters(route: Route) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "integer" if kind == "int" else "string"}}
        for kind, name in _ARGUMENT.findall(route.path)
    ]
    if route.query:
        (schema,) = msgspec.json.schema_components([route.query])[1].values()
        parameters += [{"name": name, "in": "query", "schema": field} for name, field in schema["properties"].items()]
    return parameters
