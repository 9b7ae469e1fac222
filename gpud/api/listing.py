"""Filtering, searching, sorting and paging, alike for every list."""

import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpud.api.routing import read_query
from gpud.errors import Invalid
from gpud.records import Page, Pagination, Record

R = TypeVar("R", bound=Record)
_FILTERS = ("name", "state", "model", "worker", "cluster", "backend")


class _Query(Struct, kw_only=True, forbid_unknown_fields=True):
    page: Annotated[int, Meta(ge=1, le=10**9)] = 1
    per_page: Annotated[int, Meta(ge=1, le=10000)] = 100
    sort_by: Annotated[str, Meta(description="Fields with commas between; a leading - reverses one")] = "id"
    search: Annotated[str, Meta(description="A part of the name, in any case")] = ""


@functools.cache
def query_of(kind: type[Record]) -> type[_Query]:
    filters = [(name, str, "") for name in _FILTERS if name in kind.__struct_fields__]
    return msgspec.defstruct(f"{kind.__name__}Query", filters, bases=(_Query,), kw_only=True)  # type: ignore[return-value]


def page_of(kind: type[R], records: Iterable[R]) -> Page[R]:
    query = read_query(query_of(kind))
    filters = {name: value for name in _FILTERS if (value := getattr(query, name, ""))}
    items = [
        record
        for record in records
        if query.search.casefold() in record.name.casefold()
        and all(getattr(record, name) == value for name, value in filters.items())
    ]
    for term in reversed(query.sort_by.split(",")):
        name = term.strip().removeprefix("-")
        if name not in _sortable(kind):
            raise Invalid(f"sort_by: cannot sort by {name!r}; choose among {', '.join(_sortable(kind))}")
        present = [item for item in items if getattr(item, name) is not None]
        present.sort(key=operator.attrgetter(name), reverse=term.strip().startswith("-"))
        items = present + [item for item in items if getattr(item, name) is None]
    start = (query.page - 1) * query.per_page
    return Page(items[start : start + query.per_page], Pagination(query.page, query.per_page, len(items)))


@functools.cache
def _sortable(kind: Any) -> list[str]:
    types = msgspec.inspect
    nested = (types.ListType, types.DictType, types.StructType)
    return [field.name for field in types.type_info(kind).fields if not isinstance(field.type, nested)]  # type: ignore[attr-defined]
