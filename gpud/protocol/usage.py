"""Usage, as each daemon counts it and reports it to the controller, and as the API shows it."""

from datetime import date, datetime
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

REPORT_PATH = "/api/v1/usage-reports"
Count = Annotated[int, Meta(ge=0, le=2**53)]


class EntryId(NamedTuple):
    day: date
    key: str
    model: str
    source: str


class UsageEntry(Struct, frozen=True, kw_only=True):
    """All that one process has counted for a key, a model and a day.

    It is a running total and not an increment, so it may be stored or sent any number of times, and in any order.
    """

    day: date
    key: str
    model: str
    source: str
    """Random, and new with each process."""
    serial: Count = 0
    """Of two entries with one id, the one with the higher serial is the newer."""
    requests: Count = 0
    input_tokens: Count = 0
    cached_tokens: Count = 0
    output_tokens: Count = 0
    used_at: datetime

    @property
    def id(self) -> EntryId:
        return EntryId(self.day, self.key, self.model, self.source)

    @property
    def tokens(self) -> int:
        """What counts against `tokens_per_day`."""
        return self.input_tokens + self.output_tokens


def keep_newer(entries: dict[EntryId, UsageEntry], entry: UsageEntry) -> None:
    known = entries.get(entry.id)
    if known is None or known.serial < entry.serial:
        entries[entry.id] = entry


class UsageReport(Struct, frozen=True, kw_only=True):
    source: str
    serial: int
    entries: list[UsageEntry] = []
    """Those that the controller is not known to have stored."""
    open_requests: dict[str, int] = {}
    """By key, for those with `max_concurrency`."""


class UsageReply(Struct, frozen=True, kw_only=True):
    stored: int
    """The serial of the sender's newest report that is in the database."""
    day: date
    tokens: dict[str, int] = {}
    """By key, for those with `tokens_per_day`: the whole pool's on that day, with this report."""
    open_elsewhere: dict[str, int] = {}
    """By key: the requests that are open at other daemons."""


class Usage(Struct, kw_only=True):
    day: Annotated[date, Meta(description="In UTC")]
    key: Annotated[str, Meta(description="A key's name, or (admin), (anonymous), (coordinator) or (benchmark)")]
    model: str
    requests: int
    input_tokens: int
    cached_tokens: Annotated[int, Meta(description="The part of `input_tokens` that was not computed again")]
    output_tokens: int
    total_tokens: int


class UsageQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    key: str | None = None
    model: str | None = None
    day: date | None = None
    since: Annotated[date | None, Meta(description="The first day")] = None
    until: Annotated[date | None, Meta(description="The last day")] = None
    search: Annotated[str, Meta(description="A part of the key's name")] = ""
    sort_by: Annotated[str, Meta(description="Fields with commas between; a leading - reverses one")] = "-day"
    page: Annotated[int, Meta(ge=1, le=10**9)] = 1
    per_page: Annotated[int, Meta(ge=1, le=10000)] = 100
