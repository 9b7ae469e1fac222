"""/api/v1/events"""

from typing import Annotated

import flask
from msgspec import Meta, Struct

from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes, client_left, read_query, respond
from gpud.control.reader import RecordReader
from gpud.errors import Invalid
from gpud.protocol.records import Event

WATCHERS = 64
_Count = Annotated[int, Meta(ge=1, le=1000)]


class EventQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, le=2**62, description="An event's id; by default, the start")] | None = None
    wait: Annotated[float, Meta(ge=0, le=3600, description="Seconds to wait while there is no event")] = 0
    limit: _Count = 1000
    last: Annotated[_Count, Meta(description="So many of the newest, in place of `after`")] | None = None


class EventPage(Struct):
    items: list[Event]
    last_id: Annotated[int, Meta(description="The next request's `after`")]


def add_events(route: Routes, reader: RecordReader) -> None:
    limit = RequestLimit(WATCHERS, "waits for events")

    @route("GET /api/v1/events", EventPage, query=EventQuery)
    def index() -> flask.Response:
        """List events, oldest first. 410 means that some after that position are no longer kept"""
        query = read_query(EventQuery)
        if query.last and query.after is not None:
            raise Invalid("give `after` or `last`, not both")
        return limit.through(lambda: _answer(reader, query)) if query.wait else _answer(reader, query)


def _answer(reader: RecordReader, query: EventQuery) -> flask.Response:
    abandoned = client_left()
    items = reader.events(query.after, query.last, query.limit, query.wait, abandoned)
    return respond(EventPage(items, items[-1].id if items else query.after or 0))
