"""A route is declared once. Its access rule, its body's validation and its OpenAPI entry follow from that."""

import difflib
import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import flask
import msgspec

from gpud.api.http.json_bodies import LIMITS, Fields, JsonAllowance, parse_fields, split_fields
from gpud.errors import GpudError, Invalid
from gpud.protocol import wire
from gpud.protocol.validation import without_patterns
from gpud.tls import AUTHORITY_PATH
from gpud.tokens import JOIN, RELAY, WORKER

T = TypeVar("T")
View = Callable[..., Any]
PUBLIC = "public"


def error_record(error: GpudError) -> dict[str, dict[str, str]]:
    code = {"code": error.code} if error.code else {}
    return {"error": {"message": str(error), "type": error.type, **code}}


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    view: View
    roles: Collection[str]
    """Beside admin."""
    body: Any
    """A record type, that and a media type in a tuple, or None."""
    replies: Mapping[int, Any]
    """Status -> a record type, a media type or an `EventStream`, several in a tuple, or None."""
    query: type | None
    errors: Callable[[GpudError], object]
    """Makes the body of a failure."""

    @property
    def between_daemons(self) -> bool:
        return bool({JOIN, WORKER} & set(self.roles)) or set(self.roles) == {RELAY} or self.path == AUTHORITY_PATH

    def refuse_stray_fields(self) -> None:
        """A change must not be made as if a `dry_run` in the wrong place had never been sent."""
        if self.method == "GET" or not self.path.startswith("/api/") or self.between_daemons:
            return
        if not self.query and (names := list(flask.request.args)):
            where = "; its fields go in the JSON body" if self.body else " and no fields"
            raise Invalid(f"`{names[0]}` is refused: this route takes no query{where}")
        if not self.body and (names := list(read_fields())):
            raise Invalid(f"`{names[0]}` is refused: this route takes no fields")


@dataclass
class Routes:
    app: flask.Flask
    declared: dict[str, Route] = field(default_factory=dict)
    """By Flask's endpoint name."""

    def __call__(
        self,
        line: str,
        reply: Any = None,
        *,
        status: int = 200,
        also: Mapping[int, Any] | None = None,
        body: Any = None,
        query: type | None = None,
        roles: Collection[str] = (),
        errors: Callable[[GpudError], object] = error_record,
    ) -> Callable[[View], View]:
        """The view returns a record, None or a whole response. Its docstring is the route's summary."""
        method, path = line.split()

        def register(view: View) -> View:
            def handle(**arguments: Any) -> flask.Response:
                self.declared[line].refuse_stray_fields()
                result = view(**arguments)
                return result if isinstance(result, flask.Response) else respond(result, status)

            replies = {status: reply, **(also or {})}
            self.declared[line] = Route(method, path, view, roles, body, replies, query, errors)
            self.app.add_url_rule(path, line, handle, methods=[method], provide_automatic_options=False)
            return view

        return register


def respond(record: object, status: int = 200) -> flask.Response:
    if record is None:
        return flask.Response(status=status)
    return flask.Response(wire.encode(record) + b"\n", status, content_type="application/json")


def client_left() -> Callable[[], bool]:
    """A question about this request's client, which any thread may ask at any time."""
    question: Callable[[], bool] = flask.request.environ["waitress.client_disconnected"]
    return question


def read_fields(limits: Mapping[str, int] = LIMITS) -> Fields:
    """Of a JSON body, whatever the Content-Type says. No body is an empty object."""
    return split_fields(flask.request.get_data(), limits)


def read_body(kind: type[T]) -> T:
    return validate(parse_fields(read_fields()), kind)


def read_message(kind: type[T]) -> T:
    """A body that one of gpud's own programs wrote."""
    return wire.decode(JsonAllowance().admit(flask.request.get_data()), kind)


def read_query(kind: type[T]) -> T:
    return validate(flask.request.args.to_dict(), kind, strict=False)


def validate(fields: Mapping[str, Any], kind: type[T], strict: bool = True) -> T:
    """A null counts as a field that was left out, except where it resets one."""
    known: tuple[str, ...] = kind.__struct_encode_fields__  # type: ignore[attr-defined]
    absent = _never_null(kind)  # type: ignore[arg-type]
    given = {name: value for name, value in fields.items() if value is not None or name not in absent}
    try:
        return msgspec.convert(given, kind, strict=strict)
    except (msgspec.ValidationError, RecursionError) as error:
        message = str(error).replace("`$.", "`").replace("Object contains unknown", "unknown")
        place = re.search(r" - at `([^`]*)`$", message) or re.search(r"field `(.*)`$", message)
        if unknown := re.fullmatch(r"unknown field `(.*)`", message):
            close = difflib.get_close_matches(unknown[1][:64], known, 1)
            message += f"; did you mean `{close[0]}`?" if close else ", which cannot be set here"
        raise Invalid(without_patterns(message, kind), place[1] if place else None) from None


@functools.cache
def _never_null(kind: Any) -> set[str]:
    fields = msgspec.inspect.type_info(kind).fields  # type: ignore[attr-defined]
    return {field.encode_name for field in fields if not getattr(field.type, "includes_none", False)}
