"""What a coordinator has been told, and what to tell it next. Pure.

A coordinator ignores `add` and `set` of an id that it knows, and in earlier versions its `set` passes paused ids by.
So only this record can get an id out of a pause, and no `add` or `set` here names an id that may be paused.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from gpud.control.decide.rows import Row

GRAVES = 64

SightState = Literal["active", "paused", "unchanged"]
"""An `unchanged` instance stays as it was told, or untold."""


class Entry(Struct, frozen=True, array_like=True):
    """An instance as a coordinator knows it."""

    id: int
    name: str
    model: str
    address: str


class Announcement(Struct, frozen=True, array_like=True):
    """One message."""

    event: Literal["add", "del", "pause", "resume", "set"]
    entries: list[Entry]


class Sight(NamedTuple):
    """An instance at present. One that neither serves nor is paused is left out."""

    entry: Entry
    state: SightState


class Told(Struct, frozen=True, array_like=True):
    entry: Entry
    paused: bool = False
    ever_paused: bool = False


class AnnouncementRecord(Struct, frozen=True):
    """What one coordinator has been told. It is stored, so that it outlasts a restart."""

    model: str = ""
    told: dict[int, Told] = {}
    """As it will be once the outbox is sent."""
    outbox: list[Announcement] = []
    """Sending it again from its start does no harm."""
    graves: list[Entry] = []
    """The latest instances that were deleted after a pause."""


class CoordinatorRow(Row, frozen=True, kw_only=True):
    """Named by its URL."""

    record: AnnouncementRecord = field(name="ledger")


def advance(record: AnnouncementRecord, sights: Mapping[int, Sight]) -> AnnouncementRecord:
    """Fill an empty outbox. However long the coordinator stays away, nothing grows beyond one such step."""
    told, gone, added, paused, resumed = {}, [], [], [], []
    for number, old in record.told.items():
        sight = sights.get(number)
        if sight is None or sight.entry.address != old.entry.address or sight.entry.model != old.entry.model:
            gone.append(old)
        elif sight.state == "paused" and not old.paused:
            paused.append(old.entry)
            told[number] = Told(old.entry, paused=True, ever_paused=True)
        elif sight.state == "active" and old.paused:
            resumed.append(old.entry)
            told[number] = replace(old, paused=False)
        else:
            told[number] = old
    buried = [old.entry for old in gone if old.ever_paused]
    graves = [*(entry for entry in record.graves if entry not in buried), *buried]
    for number, sight in sights.items():
        if number not in told and sight.state == "active":
            new = sight.entry
            if any(other.entry.name == new.name for other in told.values()):  # later versions would evict that one
                new = replace(new, name=f"{new.name}.{number}")
            added.append(new)
            told[number] = Told(new, ever_paused=any(entry.id == number for entry in graves))
    outbox = _messages(
        Announcement("del", [old.entry for old in gone]),
        Announcement("del", buried),  # an `add` that came late may have left a second copy
        Announcement("pause", paused),
        Announcement("resume", resumed),
        Announcement("add", resumed + added),  # a coordinator that has restarted has nothing to resume
    )
    return replace(record, told=told, outbox=outbox, graves=[e for e in graves if e.id not in told][-GRAVES:])


def repair(record: AnnouncementRecord, doubtful: bool) -> list[Announcement]:
    """The whole set. `doubtful`: a message was lost or may yet arrive late, and that could be a pause."""
    active = [told for told in record.told.values() if not told.paused]
    unpausing = _messages(
        Announcement("del", record.graves), Announcement("resume", [told.entry for told in active if told.ever_paused])
    )
    return [*(unpausing if doubtful else ()), Announcement("set", [told.entry for told in active])]


def _messages(*candidates: Announcement) -> list[Announcement]:
    return [message for message in candidates if message.entries]
