"""Filtering, searching, sorting and paging, alike for every list."""

import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpud.api.http.routing import read_query
from gpud.errors import Invalid
from gpud.protocol.records import Page, Pagination, Record

R = TypeVar("R", bound=Record)
_FILTERS = ("name", "state", "model", "worker", "cluster", "backend", "instance", "dataset", "profile")


class _Query(Struct, kw_only=True, forbid_unknown_fields=True):
    page: Annotated[int, Meta(ge=1, le=10**9)] = 1
    per_page: Annotated[int, Meta(ge=1, le=10000)] = 100
    sort_by: Annotated[str, Meta(description="Fields with commas between; a leading - reverses one")] = "id"
    search: Annotated[str, Meta(description="A part of the name, in any case")] = ""


@functools.cache
def query_of(kind: type[Record]) -> type[_Query]:
    filters = [(name, str, "") for name in _FILTERS if name in kind.__struct_fields__]
    return msgspec.defstruct(f"{kind.__name__}Query", filters, bases=(_Query,), kw_only=True)  # type: ignore[return-value]


class Selection(NamedTuple):
    filters: dict[str, str]
    search: str
    order: list[tuple[str, bool]]
    """Fields, each with whether it descends."""
    page: int
    per_page: int

    @property
    def start(self) -> int:
        return (self.page - 1) * self.per_page


def read_selection(kind: type[Record]) -> Selection:
    query = read_query(query_of(kind))
    order: dict[str, bool] = {}
    for term in map(str.strip, query.sort_by.split(",")):
        if (name := term.removeprefix("-")) not in _sortable(kind):
            raise Invalid(f"sort_by: cannot sort by {name!r}; choose among {', '.join(_sortable(kind))}")
        order.setdefault(name, term.startswith("-"))
    filters = {name: value for name in _FILTERS if (value := getattr(query, name, ""))}
    return Selection(filters, query.search, list(order.items()), query.page, query.per_page)


def page_of(kind: type[R], records: Iterable[R]) -> Page[R]:
    asked = read_selection(kind)
    items = [
        record
        for record in records
        if asked.search.casefold() in record.name.casefold()
        and all(getattr(record, name) == value for name, value in asked.filters.items())
    ]
    for name, descends in reversed(asked.order):
        present = [item for item in items if getattr(item, name) is not None]
        present.sort(key=operator.attrgetter(name), reverse=descends)
        items = present + [item for item in items if getattr(item, name) is None]
    return Page(items[asked.start :][: asked.per_page], Pagination(asked.page, asked.per_page, len(items)))


@functools.cache
def _sortable(kind: Any) -> list[str]:
    types = msgspec.inspect
    nested = (types.ListType, types.DictType, types.StructType)
    return [
        field.name
        for field in types.type_info(kind).fields  # type: ignore[attr-defined]
        if not any(isinstance(choice, nested) for choice in getattr(field.type, "types", [field.type]))
    ]
