"""/openapi.json, from the declared routes."""

import re
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct

from gpud import __version__
from gpud.api.http.routing import PUBLIC, Route

EVENTS = "text/event-stream"
_ARGUMENT = re.compile(r"<(?:(\w+):)?(\w+)>")


class Problem(Struct):
    message: str
    type: str


class Error(Struct):
    error: Problem


def describe_api(routes: Collection[Route]) -> dict[str, Any]:
    """Leaves out the routes between daemons, which change with the protocol version."""
    routes = [route for route in routes if not route.between_daemons]
    bodies = [Error, *(body for route in routes for body in (route.body, *route.replies.values()))]
    kinds = [kind for body in bodies for kind in _alternatives(body)]
    records = list(dict.fromkeys(kind for kind in kinds if not isinstance(kind, str)))
    references, components = msgspec.json.schema_components(records, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(records, references, strict=True))

    def content(reply: Any) -> dict[str, Any]:
        media = {
            kind if isinstance(kind, str) else "application/json": {"schema": schemas.get(kind, {"type": "string"})}
            for kind in _alternatives(reply)
        }
        if EVENTS in media:  # the reply's record, piece by piece
            pieces = {"anyOf": [media["application/json"]["schema"], schemas[Error]]}
            piece = {"type": "string", "contentMediaType": "application/json", "contentSchema": pieces}
            data = {"anyOf": [{"const": "[DONE]"}, piece]}
            media[EVENTS] = {"schema": {"type": "object", "required": ["data"], "properties": {"data": data}}}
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
