"""What workers measure of their devices and links, and what they are told of each other's."""

from typing import Annotated

from msgspec import Meta, Struct

Rate = Annotated[float, Meta(ge=1, le=1e20)]


class DeviceSpeed(Struct, frozen=True):
    """Each is for one second."""

    reads: Rate
    """Bytes of weights."""
    floats: Rate
    """Multiplications and additions, in products with floats."""
    integers: Rate
    """The same with quantised weights."""


class LinkSpeed(Struct, frozen=True):
    """Of the channel between two workers, so with the work of sending and signing."""

    delay: Annotated[float, Meta(ge=0, le=3600)]
    """The seconds of a small round trip."""
    rate: Rate
    """Bytes a second, in one direction."""


class Cores(Struct, frozen=True):
    """Those that a worker may run on. Workers with a core in common cannot compute at the same time."""

    machine: str
    numbers: frozenset[int]


class Measurements(Struct, frozen=True):
    """One worker's. They change only when what it finds is clearly different."""

    cpu: DeviceSpeed | None = None
    """None if it offers no `cpu`."""
    links: dict[int, LinkSpeed] = {}
    """To a few other workers, by their ids."""


class PaceTarget(Struct, frozen=True, kw_only=True):
    """How a router is to divide the experts that have several copies. The dicts are by the other workers' ids."""

    own_speed: float
    speeds: dict[int, float]
    """The bytes of experts that one token gets through in a second."""
    delays: dict[int, float]
    """While decoding, these may compute what its own worker holds too. A call takes so long besides computing."""
    fewest_streams: int
    """They do so only in steps of so many sequences."""
    own_prompt_weight: float
    prompt_weights: dict[int, float]
    """These may in prompts, whose tokens are divided in these proportions."""
    overlaps: bool
    """Whether a long step gains by going in halves, of which each reads the weights."""
