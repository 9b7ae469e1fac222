"""/api/v1/usage, and the route on which workers report theirs."""

from gpud.api.http.routing import Routes, read_message, read_query
from gpud.api.usage.ledger import Ledger
from gpud.control.usage import PoolUsage
from gpud.errors import Invalid
from gpud.protocol.records import Page, Pagination
from gpud.protocol.usage import REPORT_PATH, Usage, UsageQuery, UsageReply, UsageReport
from gpud.tokens import WORKER


def add_usage(route: Routes, usage: PoolUsage, own: Ledger) -> None:
    @route("GET /api/v1/usage", Page[Usage], query=UsageQuery)
    def index() -> Page[Usage]:
        """List requests and tokens, by day, key and model"""
        query = read_query(UsageQuery)
        order = [(term.removeprefix("-"), term.startswith("-")) for term in map(str.strip, query.sort_by.split(","))]
        fields = Usage.__struct_fields__
        if unknown := [name for name, _ in order if name not in fields]:
            raise Invalid(f"sort_by: cannot sort by {unknown[0]!r}; choose among {', '.join(fields)}")
        own.report()
        items, total = usage.page(query, list(dict(order).items()))
        return Page(items, Pagination(query.page, query.per_page, total))

    @route(f"POST {REPORT_PATH}", roles=[WORKER])
    def report() -> UsageReply:
        return usage.report(read_message(UsageReport))
