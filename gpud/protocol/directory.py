"""All that a request needs to know of the pool: who may call, and which workers answer for each model."""

from typing import NamedTuple

from msgspec import Struct

from gpud.errors import Invalid, NoSuchModel, Unavailable
from gpud.protocol.wire import KeyLimits
from gpud.tokens import token_hash


class Server(Struct, frozen=True, kw_only=True):
    """A worker to which requests can be passed on."""

    id: int
    name: str
    address: str
    token: str


class ModelCard(NamedTuple):
    """What a client is told of a model that it can ask."""

    name: str
    """Its own, under whichever name it is listed."""
    created: int
    context: int | None
    """The shortest of its instances'. None while none is placed."""


class DirectoryEntry(Struct, frozen=True, kw_only=True):
    """One model. A worker is listed once for each of its instances."""

    created: int
    context: int | None = None
    generates: bool = True
    """False for the `experts` backend."""
    running: tuple[Server, ...] = ()
    doubtful: tuple[Server, ...] = ()
    """Those that may well answer: they have missed a ping, or not reported since the controller started."""
    outage: str = ""
    """Why there is neither."""


class Directory(Struct, frozen=True, kw_only=True):
    """One moment of the pool. The controller replaces it whole, so a request reads it without a lock."""

    models: dict[str, DirectoryEntry] = {}
    aliases: dict[str, str] = {}
    """An alias -> its model's name."""
    awaited: frozenset[int] = frozenset()
    """The workers whose answers are still worth waiting for."""
    roles: dict[str, str] = {}
    """A token's hash -> its role."""
    keys: dict[str, KeyLimits] = {}
    """Of the API keys among those, by hash."""
    trusted: list[tuple[str, str]] = []
    """A coordinator's network, and the model that it may ask without a token."""

    def role_of(self, token: str) -> str | None:
        return self.roles.get(token_hash(token))

    def is_lost(self, server: Server) -> bool:
        return server.id not in self.awaited

    def resolve(self, name: str) -> str:
        """The model's own name, if this is an alias."""
        return self.aliases.get(name, name)

    def served_models(self) -> dict[str, ModelCard]:
        """By the names that the routes under /v1 take."""
        cards = {
            name: ModelCard(name, entry.created, entry.context)
            for name, entry in self.models.items()
            if entry.generates
        }
        return cards | {alias: cards[name] for alias, name in self.aliases.items() if name in cards}

    def servers(self, name: str) -> list[list[Server]]:
        """The workers to try for a request, in tiers."""
        entry = self.models.get(name)
        if entry is None:
            raise NoSuchModel(f"there is no model named {name!r}", "model")
        if not entry.generates:
            raise Invalid(f"{name} has the experts backend, which serves only the forward route")
        if entry.outage:
            raise Unavailable(entry.outage)
        return [list(entry.running), list(entry.doubtful)]
