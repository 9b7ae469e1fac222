"""What an API must say for gpud to speak it. Everything else about a request is the same for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from gpud.api.http.access import Interest
from gpud.api.http.json_bodies import Fields
from gpud.api.inference.whole import WholeChoice
from gpud.api.usage.receipt import Receipt
from gpud.engine.generation import Delta, Generation, GenerationRequest, TextModel, TokenCounts
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import GpudError

Style = TypeVar("Style")
KEEP_ALIVE = b": keep-alive\n\n"
"""A comment, which clients skip and proxies count as traffic."""


@dataclass(frozen=True)
class ParsedRequest(Generic[Style]):
    generation: GenerationRequest
    stream: bool
    style: Style
    """What the dialect must remember to write the reply. It is kept until then, so it holds no prompt."""


class Measurement(NamedTuple):
    """What the metrics want to know of an outside engine's reply, or of one event of it."""

    choices_with_a_token: Sequence[int] = ()
    counts: TokenCounts | None = None
    """So far. What an event does not repeat is 0."""
    failed: bool = False


class Dialect(ABC):
    """One route of one API. It translates, and keeps no state: `routes.DIALECTS` has an instance of each."""

    path: str
    summary: str
    request_type: type
    reply_type: type
    event_data: tuple[type | str, ...] = ()
    """For /openapi.json: the records and the fixed words that an event may carry."""

    @abstractmethod
    def render_error(self, error: GpudError) -> object:
        """The body of a reply with the error's status."""

    @abstractmethod
    def render_stream_error(self, error: GpudError, first: bytes, last: bytes) -> bytes:
        """The final events of a stream that has failed, of which `first` and `last` have been sent."""

    @abstractmethod
    def ends_stream(self, event: bytes) -> bool:
        """An outside engine's stream that closes before such an event has broken off."""

    @abstractmethod
    def measure(self, data: bytes) -> Measurement:
        """`data` is a whole reply or one event, from a server that may send anything."""

    def fields_for_usage(self, fields: Fields) -> Fields:
        """What must be added to a request, so that an outside engine's reply says how many tokens it took."""
        return {}

    def is_only_usage(self, event: bytes) -> bool:
        """Whether it is one that those fields ask for."""
        return False


class GeneratingDialect(Dialect, Generic[Style]):
    """A route that has the model write."""

    @abstractmethod
    def parse(self, fields: dict[str, Any], defaults: Sampling) -> ParsedRequest[Style]:
        """`fields` include `model`. `defaults` are the checkpoint's."""

    @abstractmethod
    def render_stream(self, style: Style, generation: Generation, deltas: Iterator[Delta]) -> Iterator[bytes]:
        """Server-sent events, with `KEEP_ALIVE` for a `PAUSE`. If `deltas` raises, `render_stream_error` follows."""

    @abstractmethod
    def render_whole(self, style: Style, generation: Generation, choices: Sequence[WholeChoice]) -> object:
        """A record. Its long lists may be iterators, as `respond_in_pieces` describes."""


class ImmediateDialect(Dialect):
    """A route that the builtin backend answers without running the model."""

    @abstractmethod
    def answer(self, fields: dict[str, Any], model: TextModel, caller: str) -> object:
        """A record."""


@dataclass(frozen=True)
class InferenceRequest:
    """A request on its way to an instance. So far only `model` was read: an outside engine has its own rules."""

    dialect: Dialect
    model: str
    fields: Fields
    caller: str
    interest: Interest
    receipt: Receipt
