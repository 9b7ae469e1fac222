"""All that a request needs to know of the pool: which workers answer for each model, and how to call them."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpud.errors import Invalid, NoSuchModel, Unavailable
from gpud.tokens import relay_caller


class Server(Struct, frozen=True, kw_only=True):
    """An instance, and the worker to which its requests are passed on."""

    id: int
    name: str
    address: str
    token: str = ""
    """Valid only from the daemon whose directory this is."""
    instance: str = ""
    context: int = 0


class ModelCard(NamedTuple):
    """What a client is told of a model that it can ask."""

    name: str
    """Its own, under whichever name it is listed."""
    created: int
    context: int | None
    """The shortest of its instances'. None while none is placed."""


class DirectoryEntry(Struct, frozen=True, kw_only=True):
    """One model. A worker is listed once for each of its instances."""

    id: int = 0
    cluster: str = "default"
    created: int
    context: int | None = None
    generates: bool = True
    """False for the `experts` backend."""
    builtin: bool = True
    """Whether gpud's own decoder serves it, and not an outside engine."""
    chat_template: str | None = None
    """In place of the checkpoint's."""
    running: tuple[Server, ...] = ()
    doubtful: tuple[Server, ...] = ()
    """Those that may well answer: they are stopping, have missed a ping, or have yet to report to this controller."""
    outage: str = ""
    """Why there is neither."""
    starting: bool = False
    """Another instance is on its way to running, on a living worker."""
    has_served: bool = False
    """It has been up, is wanted still and has not failed for good, so an outage is a failure that may heal."""

    @property
    def listed(self) -> tuple[Server, ...]:
        return self.running + self.doubtful

    def with_tokens(self, tokens: Mapping[int, str]) -> "DirectoryEntry":
        """`tokens` is by worker. A server that it lacks gets none."""

        def given(servers: tuple[Server, ...]) -> tuple[Server, ...]:
            return tuple(replace(server, token=tokens.get(server.id, "")) for server in servers)

        return replace(self, running=given(self.running), doubtful=given(self.doubtful))


class ModelText(Struct, frozen=True, kw_only=True):
    """What it takes to turn a builtin model's text into tokens, and back."""

    files: dict[str, str]
    """The tokenizer, the chat template and the generation defaults, by file name."""
    eos_tokens: tuple[int, ...]
    family: str
    vocab: int


class Members(Struct, frozen=True, kw_only=True):
    """The other daemons, as one worker is to treat them."""

    secret: bytes = b""
    """From which the tokens that they show to it are derived."""
    workers: frozenset[int] = frozenset()
    """Those of its cluster, and of the clusters of its instances' models."""
    newest: int = 0
    """The highest id that any worker has had. One above it has joined since, and has tokens only if it belongs here."""

    def who(self, token: str) -> int | None:
        """The id of the worker that shows this token, or 0 for the controller. None if it may not call."""
        caller = relay_caller(self.secret, token)
        if caller is None or (0 < caller <= self.newest and caller not in self.workers):
            return None
        return caller


class DirectoryUpdate(Struct, frozen=True, kw_only=True):
    """From the version that a worker has to the newest. None stands for a part that is as it was."""

    version: str
    models: dict[str, DirectoryEntry | None]
    """Their servers have no tokens, so all workers get the same entries."""
    tokens: dict[int, str]
    """For the servers that are new to this worker."""
    aliases: dict[str, str]
    awaited: frozenset[int] | None
    members: Members | None


class Directory(Struct, frozen=True, kw_only=True):
    """One moment of the pool. Each daemon replaces its own whole, so a request reads it without a lock.

    The controller's has every model, and a worker's has those of its cluster.
    """

    version: str = ""
    models: dict[str, DirectoryEntry] = {}
    aliases: dict[str, str] = {}
    """An alias -> its model's name."""
    awaited: frozenset[int] = frozenset()
    """The workers whose answers are still worth waiting for."""
    members: Members = Members()

    def updated(self, update: DirectoryUpdate) -> "Directory":
        tokens = {server.id: server.token for entry in self.models.values() for server in entry.listed} | update.tokens
        return Directory(
            version=update.version,
            models={name: new.with_tokens(tokens) if new else self.models[name] for name, new in update.models.items()},
            aliases=update.aliases,
            awaited=self.awaited if update.awaited is None else update.awaited,
            members=update.members or self.members,
        )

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

    def entry(self, name: str) -> DirectoryEntry:
        """Of a model that the routes under /v1 can ask."""
        entry = self.models.get(name)
        if entry is None:
            raise NoSuchModel(f"there is no model named {name!r}", "model")
        if not entry.generates:
            raise Invalid(f"{name} has the experts backend, which serves only the forward route")
        return entry

    def servers(self, name: str) -> list[list[Server]]:
        """The instances to try for a request, in tiers."""
        entry = self.entry(name)
        if entry.outage:
            raise Unavailable(entry.outage)
        return [list(entry.running), list(entry.doubtful)]
