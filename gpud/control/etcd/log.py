"""How a pool lies in etcd: a snapshot of its database, the commits since then, and who leads.

| Key, after /gpud/ | Value |
|---|---|
| `pool`, `head` | Which pool this is, and its newest commit. Only these two are not encrypted |
| `keyring` | The pool's tokens, and the secret for all other values |
| `leader`, `members/` | Controllers, for as long as their leases last. The revision of `leader` is its term |
| `log/`, `snapshot` | An `Entry` for each commit, and one for the whole database |
| `pieces/`, `snapshots/` | The data of the entries that are too large for one request |
"""

import contextlib
import secrets
import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from gpud.control.etcd.cipher import Cipher
from gpud.control.etcd.client import (
    PATIENCE,
    Conditions,
    Delete,
    Etcd,
    EtcdFailure,
    Get,
    LeaseEnded,
    Operation,
    Put,
    Stored,
)
from gpud.control.etcd.replica import Head
from gpud.errors import Conflict, NotLeader, OutcomeUnknown, Unavailable

PREFIX = "/gpud/"
POOL, HEAD, KEYRING, LEADER, SNAPSHOT = (PREFIX + name for name in ("pool", "head", "keyring", "leader", "snapshot"))
MEMBERS, LOG, PIECES, SNAPSHOTS = (f"{PREFIX}{name}/" for name in ("members", "log", "pieces", "snapshots"))
_LAST = "~"
"""Sorts after all that is in a key."""

INLINE_BYTES, PIECE_BYTES = 2**15, 2**19
"""By default etcd takes requests of 1.5 MiB."""
PAGE = 256
"""Entries that are read at once."""
T = TypeVar("T")


class PoolRecord(Struct, frozen=True):
    id: str
    founding: str
    left_for: str = ""
    """The machine on which it has gone back to a single controller."""


class Member(Struct, frozen=True):
    """One process of a controller."""

    url: str
    boot: str


class Entry(Struct, frozen=True):
    head: Head
    previous: str
    """The mark of the commit before."""
    data: bytes
    """Compressed. Empty if it is in pieces."""
    pieces: list[str]
    size: int
    request: str = ""
    """The id of the request that a standby passed on, and that caused it."""


class Sighted(NamedTuple):
    """One moment of the keys that say who leads. What is encrypted is so still."""

    pool: PoolRecord | None
    pool_revision: int
    head: Head | None
    keyring: Stored | None
    leader: Stored | None
    members: list[Stored]


def look(etcd: Etcd, patience: float = PATIENCE) -> Sighted:
    gets = [Get(POOL), Get(HEAD), Get(KEYRING), Get(LEADER), Get(MEMBERS, MEMBERS + _LAST)]
    *singles, members = etcd.transact({}, gets, patience=patience).found
    pool, head, keyring, leader = (next(iter(found), None) for found in singles)
    if not (pool and head and keyring):
        return Sighted(None, pool.revision if pool else 0, None, None, leader, members)
    record, newest = decode_plain(pool, PoolRecord), decode_plain(head, Head)
    return Sighted(record, pool.revision, newest, keyring, leader, members)


def decode_plain(stored: Stored, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(stored.value, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        raise Conflict(f"{stored.key} in etcd was not written by gpud; give gpud an etcd of its own") from None


def next_head(head: Head) -> Head:
    return Head(head.founding, head.position + 1, secrets.token_hex(8))


class SharedLog:
    """Reads and writes one pool's keys. Whatever a leader writes, etcd takes only during that leader's term."""

    def __init__(self, etcd: Etcd, cipher: Cipher) -> None:
        self.etcd, self.cipher = etcd, cipher

    def put(self, key: str, value: object, lease: int = 0) -> Put:
        return Put(key, self.cipher.encrypt(key, msgspec.msgpack.encode(value)), lease)

    def read(self, stored: Stored, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self.cipher.decrypt(stored.key, stored.value), type=kind)

    def claim(self, seen: Sighted, member: Member, lease: int) -> int | None:
        """Returns the new term, or None if anything has changed since `seen`. No earlier term can write after it."""
        unchanged: Conditions = {
            POOL: seen.pool_revision,
            HEAD: msgspec.json.encode(seen.head),
            LEADER: seen.leader.revision if seen.leader else 0,
        }
        try:
            outcome = self.etcd.transact(unchanged, [self.put(LEADER, member, lease)])
        except LeaseEnded:
            return None
        return outcome.revision if outcome.succeeded else None

    def release(self, term: int) -> None:
        self.etcd.transact({LEADER: term}, [Delete(LEADER)])

    def append(self, term: int, after: Head, changes: bytes, request: str = "") -> Entry:
        """Raises OutcomeUnknown if it may have been appended, or may yet be."""
        head = next_head(after)
        key = _numbered(LOG, head.position)
        try:
            where = f"{_numbered(PIECES, head.position)}/{head.mark}/"
            entry = Entry(head, after.mark, *self._upload(where, changes, {LEADER: term}), request)
        except EtcdFailure as error:
            raise Unavailable(f"nothing was changed, since {error}") from None
        try:
            writes = [self.put(key, entry), Put(HEAD, msgspec.json.encode(head))]
            outcome = self.etcd.transact(self._while_leading(term, after), writes, [Get(key), Get(HEAD)])
        except EtcdFailure as error:
            if error.may_have_arrived:
                raise OutcomeUnknown(f"the change may or may not have been made, since {error}") from None
            raise Unavailable(f"nothing was changed, since {error}") from None
        if outcome.succeeded:
            return entry
        there, newest = outcome.found
        if there and self.read(there[0], Entry).head == head:  # by an earlier try, whose answer was lost
            return entry
        if not there and newest and decode_plain(newest[0], Head).position >= head.position:
            raise OutcomeUnknown("the change may or may not have been made, since this controller no longer leads")
        raise NotLeader("nothing was changed, since this controller no longer leads")

    def entries_after(self, position: int) -> list[Entry]:
        (found,) = self.etcd.transact({}, [Get(_numbered(LOG, position + 1), LOG + _LAST, PAGE)]).found
        return [self.read(stored, Entry) for stored in found]

    def has_request(self, request: str, head: Head) -> bool:
        """Whether it caused one of the latest commits."""
        return any(entry.request == request for entry in self.entries_after(max(head.position - PAGE, 0)))

    def data_of(self, entry: Entry) -> bytes:
        pieces = [self.read(self._get(key), bytes) for key in entry.pieces]
        return zlib.decompress(entry.data + b"".join(pieces))

    def snapshot(self) -> Entry:
        return self.read(self._get(SNAPSHOT), Entry)

    def found(self, seen: Sighted, pool: PoolRecord, head: Head, image: bytes, keyring: Put) -> None:
        """Makes etcd hold this pool and nothing else, unless anything has changed since `seen`."""
        unchanged: Conditions = {POOL: seen.pool_revision, LEADER: 0}
        if seen.head:
            unchanged = {**unchanged, HEAD: msgspec.json.encode(seen.head)}
        writes = [Put(POOL, msgspec.json.encode(pool)), Put(HEAD, msgspec.json.encode(head)), keyring]
        with contextlib.suppress(NotLeader):
            self._replace_snapshot(head, image, unchanged, [*writes, *_log_up_to(None)])

    def leave(self, seen: Sighted, machine: str) -> bool:
        """From then on no controller can lead. False if anything has changed since `seen`."""
        assert seen.pool
        unchanged: Conditions = {POOL: seen.pool_revision, LEADER: 0, HEAD: msgspec.json.encode(seen.head)}
        record = PoolRecord(seen.pool.id, seen.pool.founding, machine)
        return self.etcd.transact(unchanged, [Put(POOL, msgspec.json.encode(record))]).succeeded

    def start_over(self, term: int, after: Head, head: Head, image: bytes) -> None:
        """Commits a whole database, since rows cannot tell of a new schema."""
        writes: list[Operation] = [Put(HEAD, msgspec.json.encode(head)), *_log_up_to(None)]
        self._replace_snapshot(head, image, self._while_leading(term, after), writes)

    def shorten(self, term: int, head: Head, image: bytes) -> None:
        """Replaces the snapshot. The log since the last one stays, for the controllers that are a little behind."""
        last = self._get(SNAPSHOT)
        before = self.read(last, Entry)
        self.etcd.transact({LEADER: term, SNAPSHOT: last.revision}, _snapshots_but(before))  # of tries that failed
        self._replace_snapshot(head, image, {LEADER: term}, _log_up_to(before.head.position))
        with contextlib.suppress(EtcdFailure):  # it compacts itself, or lets only its administrator do so
            self.etcd.compact(last.revision)

    def _while_leading(self, term: int, head: Head) -> Conditions:
        return {LEADER: term, HEAD: msgspec.json.encode(head)}

    def _replace_snapshot(self, head: Head, image: bytes, conditions: Conditions, also: Sequence[Operation]) -> None:
        entry = Entry(head, "", *self._upload(f"{SNAPSHOTS}{secrets.token_hex(8)}/", image, conditions))
        if not self.etcd.transact(conditions, [self.put(SNAPSHOT, entry), *_snapshots_but(entry), *also]).succeeded:
            raise NotLeader("this controller no longer leads")

    def _upload(self, where: str, data: bytes, conditions: Conditions) -> tuple[bytes, list[str], int]:
        """Returns an entry's data, pieces and size. Pieces count for nothing until their entry is written."""
        packed = zlib.compress(data, 1)
        if len(packed) <= INLINE_BYTES:
            return packed, [], len(packed)
        starts = {_numbered(where, start): start for start in range(0, len(packed), PIECE_BYTES)}
        for key, start in starts.items():
            if not self.etcd.transact(conditions, [self.put(key, packed[start : start + PIECE_BYTES])]).succeeded:
                raise NotLeader("nothing was changed, since this controller no longer leads")
        return b"", list(starts), len(packed)

    def _get(self, key: str) -> Stored:
        (found,) = self.etcd.transact({}, [Get(key)]).found
        if not found:
            raise Unavailable(f"etcd no longer has {key}")
        return found[0]


def _numbered(prefix: str, number: int) -> str:
    return f"{prefix}{number:016}"


def _log_up_to(position: int | None) -> list[Delete]:
    """None is all of it."""
    ends = {prefix: prefix + _LAST if position is None else _numbered(prefix, position + 1) for prefix in (LOG, PIECES)}
    return [Delete(prefix, end) for prefix, end in ends.items()]


def _snapshots_but(kept: Entry) -> list[Delete]:
    if not kept.pieces:
        return [Delete(SNAPSHOTS, SNAPSHOTS + _LAST)]
    return [Delete(SNAPSHOTS, kept.pieces[0]), Delete(kept.pieces[-1] + _LAST, SNAPSHOTS + _LAST)]
