"""What passes between the controller, a worker and its load generator."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from gpud.bench.records import Benchmark, Results


class BenchmarkOrder(Struct, kw_only=True):
    """All that a generator needs but the dataset's file."""

    benchmark: Benchmark
    context: int | None
    tokenizer: str | None
    """The text of the model's tokenizer.json, if it has one."""
    extra_fields: dict[str, bool] = {}
    """For the body of each request."""
    token: str
    url: str = ""
    """The worker fills this in."""


class Outcome(Struct, kw_only=True):
    results: Results | None = None
    """None if the benchmark failed."""
    message: str = ""
    raw_metrics: Raw = Raw(b"null")
    """Passed on and stored unread, since a daemon that parsed it would hold up its decoder."""


class Update(Struct, kw_only=True):
    """A generator prints one on each line, and its worker adds the pid."""

    progress: Annotated[float, Meta(ge=0, le=1)] = 0.0
    pid: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    outcome: Outcome | None = None
