"""Which of several controllers leads, and how a worker keeps to that one."""

from collections.abc import Sequence

from msgspec import Struct

from gpud.errors import NotLeader

MOST_LEARNED = 8
"""Of the controllers that leaders have named, a worker remembers so many. Some may be gone for good."""


class Leadership(Struct, frozen=True, kw_only=True):
    """What a leader says of itself."""

    founding: str
    """Random, and new each time that the pool moves into etcd. Only terms of one founding can be compared."""
    term: int
    """Higher for each later leader."""
    controllers: tuple[str, ...]
    """The URLs of those that run, with its own first."""
    confirmed: bool = True
    """False while it is out of touch with etcd, so that another may lead by now."""

    def is_older_than(self, other: "Leadership | None") -> bool:
        return other is not None and self.founding == other.founding and self.term < other.term


class Allegiance:
    """A worker's choice of the controller to call. A standby passes calls on, but the leader is best."""

    def __init__(self, given: Sequence[str], newest: Leadership | None = None) -> None:
        self.newest = newest
        """The latest leader that it has heard, with the controllers that earlier ones named as well."""
        self._given = list(given)
        self.url = self._given[0]

    @property
    def urls(self) -> list[str]:
        return list(dict.fromkeys([*self._given, *(self.newest.controllers if self.newest else ())]))

    def in_turn(self) -> list[str]:
        """All, starting with the one to call."""
        urls = self.urls
        start = urls.index(self.url) if self.url in urls else 0
        return urls[start:] + urls[:start]

    def hear(self, claim: Leadership | None) -> None:
        """Takes what came with a reply. Raises if that reply must not be obeyed."""
        before = self.newest
        if claim is None:
            return
        if claim.is_older_than(before):
            self.give_up(self.url)
            raise NotLeader(f"the controller at {claim.controllers[0]} no longer leads: its term {claim.term} is over")
        learned = dict.fromkeys([*claim.controllers, *(before.controllers if before else ())])
        self.newest = Leadership(founding=claim.founding, term=claim.term, controllers=tuple(learned)[:MOST_LEARNED])
        if not claim.confirmed:
            self.give_up(self.url)  # another controller may know of a successor
        elif before is None or (before.founding, before.term) != (claim.founding, claim.term):
            self.url = claim.controllers[0]  # only once, since this worker may have no way to that address

    def give_up(self, url: str) -> None:
        """Goes on to the next controller, unless another call has done so already."""
        urls = self.in_turn()
        if url == urls[0]:
            self.url = urls[1 % len(urls)]
