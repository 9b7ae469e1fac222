"""How a data folder comes to belong to a pool in etcd, and how it goes back to being a single controller's."""

import contextlib
import logging
import secrets
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpud.config import Settings, is_loopback
from gpud.control.etcd import keyring
from gpud.control.etcd.cipher import Cipher
from gpud.control.etcd.client import Etcd, EtcdFailure, Stored
from gpud.control.etcd.follower import LogFollower
from gpud.control.etcd.keyring import Tokens
from gpud.control.etcd.log import KEYRING, PREFIX, Member, PoolRecord, SharedLog, Sighted, look
from gpud.control.etcd.replica import Head, Replica, image_of, pool_of
from gpud.errors import Conflict, GpudError, Invalid, Unauthorized
from gpud.tokens import ADMIN, credential_path, given_token, read_token, token_hash, write_private

log = logging.getLogger(__name__)

MEMBERSHIP = "etcd.json"
BRIEF = 2.0
"""How long the start of a controller that has been in the pool before waits for etcd."""
EXPIRY_SECONDS = 10.0
"""By then the lease of a controller that was killed has ended."""
_SETTINGS = ("etcd_ca", "etcd_cert", "etcd_key")


class _Remembered(Struct, kw_only=True):
    """What a data folder knows of its pool in etcd."""

    secret: bytes
    settings: dict[str, str]
    """How it reached etcd, which going back needs once more."""
    token_hashes: dict[str, str] = {}
    """By role, as last taken from etcd. A file that differs at the start was replaced by the operator."""
    proposed: str = ""
    """The founding that it has begun."""
    left_at: Head | None = None


class Membership:
    """A data folder's place in a pool: its secret, its tokens, and its replica."""

    def __init__(self, settings: Settings, etcd: Etcd) -> None:
        """Founds the pool or joins it. Raises, with the database untouched, if it can do neither."""
        self._settings, self._folder, self._etcd = settings, settings.folder, etcd
        self.replica = Replica(settings.folder)
        self._remembered = _recall(settings.folder) or _Remembered(secret=secrets.token_bytes(32), settings={})
        files = {name: getattr(settings, name) for name in _SETTINGS}
        self._remembered.settings = {
            name: file and str(credential_path(file).absolute()) for name, file in files.items()
        }
        self._remembered.settings["etcd"] = settings.etcd
        self._keyring_revision = 0
        self.has_reached_etcd = False
        was_member = self.replica.head() is not None and bool(self._remembered.token_hashes)
        self._replaced = self._replaced_tokens() if was_member else {}
        try:
            seen = look(etcd, BRIEF) if was_member else look(etcd)
        except EtcdFailure as error:
            if not was_member:
                raise
            log.warning("%s; this controller waits for it", error)
            self._use(Cipher(self._remembered.secret))
        else:
            self._enter(seen)
            self.has_reached_etcd = True

    def check(self, seen: Sighted) -> None:
        """Raises unless etcd holds this pool, and controllers may lead it."""
        own = self.replica.pool()
        if seen.pool is None:
            raise Conflict(
                f"{self._etcd} holds no pool, though this controller has shared one; if that is the right etcd, "
                "see `If etcd's data is lost` in docs/controllers.md"
            )
        if own not in (None, seen.pool.id):
            raise Conflict(
                f"{self._etcd} belongs to another pool, founded at {seen.pool.id}; "
                "name another etcd, or join that pool with an empty data folder"
            )
        if seen.pool.left_for:
            raise Conflict(
                f"the pool has gone back to a single controller, on {seen.pool.left_for}; start that with --etcd first"
            )

    def share_tokens(self, stored: Stored) -> bool:
        """Gives etcd those that were replaced here, and takes its others. Returns whether the files have changed."""
        if stored.revision == self._keyring_revision:
            return False
        cipher, was_open = self.log.cipher, keyring.is_open(stored)
        tokens, stays_open = keyring.tokens_in(stored, cipher) | self._replaced, was_open and self._may_be_open
        if self._replaced or stays_open != was_open:
            put = keyring.put_keyring(cipher, tokens, stays_open)
            if not self._etcd.transact({KEYRING: stored.revision}, [put]).succeeded:
                return False
            self._replaced = {}
        hashes = {role: token_hash(token) for role, token in tokens.items()}
        has_changed = hashes != self._remembered.token_hashes
        if has_changed:
            keyring.write_tokens(self._folder, tokens)
            self._remembered.token_hashes = hashes
            _remember(self._folder, self._remembered)
        self._keyring_revision = stored.revision
        return has_changed

    @property
    def _may_be_open(self) -> bool:
        hosts = [urlsplit(url).hostname or "" for url in self._settings.etcd_urls]
        return not self._settings.guarded and all(map(is_loopback, hosts))

    def _replaced_tokens(self) -> Tokens:
        known = self._remembered.token_hashes
        tokens = keyring.folder_tokens(self._folder)
        return {role: token for role, token in tokens.items() if token_hash(token) != known.get(role)}

    def _enter(self, seen: Sighted) -> None:
        remembered, is_copy = self._remembered, self.replica.head() is not None
        is_as_left = seen.head == remembered.left_at and not seen.leader
        if not is_copy and (seen.pool is None or is_as_left):
            self._found(seen)
            seen = look(self._etcd)
        self.check(seen)
        assert seen.pool and seen.head and seen.keyring
        if not is_copy and self.replica.pool() and seen.pool.founding != remembered.proposed:
            raise Conflict(
                f"{self._etcd} has this pool with other data than {self.replica.path}. To take etcd's, move that file "
                f"away. To keep the file's, stop all controllers and run `etcdctl del --prefix {PREFIX}`"
            )
        if not is_copy:
            remembered.token_hashes = {}
        self._use(self._unlock(seen.keyring))
        self.share_tokens(seen.keyring)
        self.follower.catch_up(seen.head)
        remembered.proposed, remembered.left_at = "", None
        _remember(self._folder, remembered)

    def _found(self, seen: Sighted) -> None:
        """Another controller may be quicker."""
        admin = self._folder / f"{ADMIN}.token"
        if not admin.exists() and (token := given_token(self._settings.token_file)):
            keyring.write_tokens(self._folder, {ADMIN: token})
        cipher, head = Cipher(secrets.token_bytes(32)), Head(secrets.token_hex(8), 0, "")
        self._remembered.proposed = head.founding
        _remember(self._folder, self._remembered)
        with contextlib.closing(self.replica.current_copy()) as store:
            record, image = PoolRecord(pool_of(store.db.conn), head.founding), image_of(store.db.conn, head)
        put = keyring.put_keyring(cipher, keyring.folder_tokens(self._folder), self._may_be_open)
        SharedLog(self._etcd, cipher).found(seen, record, head, image, put)

    def _unlock(self, stored: Stored) -> Cipher:
        own = self._folder / f"{ADMIN}.token"
        tokens = [given_token(self._settings.token_file), read_token(own) if own.exists() else ""]
        cipher = keyring.unlock(stored, self._remembered.secret, tokens, self._may_be_open)
        if cipher is None:
            cause = (
                "the token that was given is not its admin token" if tokens[0] else "this controller lacks its token"
            )
            raise Unauthorized(
                f"{self._etcd} holds a pool, and {cause}; name a copy of that pool's {ADMIN}.token with --token-file, "
                "or another etcd if this is to be another pool"
            )
        return cipher

    def _use(self, cipher: Cipher) -> None:
        self._remembered.secret = cipher.secret
        self.log = SharedLog(self._etcd, cipher)
        self.follower = LogFollower(self.log, self.replica)


def go_back(folder: Path) -> None:
    """Before a controller starts without etcd. If it has been one of several, it takes the pool over."""
    if (remembered := _recall(folder)) is None:
        return
    with contextlib.closing(Replica(folder)) as replica:
        if replica.head() is None:
            if remembered.proposed:
                _remember(folder, replace(remembered, proposed=""))
            return
        try:
            has_all = _take_over(folder, remembered, replica)
            cause = "etcd no longer has the pool"
        except (EtcdFailure, Invalid) as error:
            has_all, cause = False, str(error)
        _remember(folder, replace(remembered, left_at=replica.head()))
        replica.stand_alone(may_lag=not has_all)
    if has_all:
        log.info("this controller has taken the pool out of etcd, and is its only one now")
    else:
        log.warning("this controller goes on alone, with what it had when it last followed etcd, since %s", cause)


def _take_over(folder: Path, remembered: _Remembered, replica: Replica) -> bool:
    """Fetches the last changes, and keeps other controllers from leading. False if etcd has nothing to give."""
    etcd = Etcd(msgspec.convert(remembered.settings, Settings))
    shared, deadline = SharedLog(etcd, Cipher(remembered.secret)), time.monotonic() + EXPIRY_SECONDS
    while True:
        seen, head = look(etcd), replica.head()
        if not (head and seen.pool and seen.head and seen.keyring) or seen.pool.id != replica.pool():
            return False
        if seen.head.founding == head.founding and seen.head.position < head.position:
            return False
        if running := [*seen.members, *([seen.leader] if seen.leader else [])]:
            if time.monotonic() > deadline:
                urls = sorted({shared.read(stored, Member).url for stored in running})
                raise Conflict(
                    f"this controller is one of several, and others still run: {', '.join(urls)}; "
                    f"start it with --etcd {remembered.settings['etcd']}, or stop those first"
                )
            time.sleep(0.25)
            continue
        if seen.pool.left_for not in ("", _place(folder)):
            raise Conflict(f"the pool has gone back to a single controller already, on {seen.pool.left_for}")
        keyring.write_tokens(folder, keyring.tokens_in(seen.keyring, shared.cipher))
        LogFollower(shared, replica).catch_up(seen.head)
        if shared.leave(seen, _place(folder)):
            return True


def _place(folder: Path) -> str:
    return f"{socket.gethostname()} in {folder}"


def _recall(folder: Path) -> _Remembered | None:
    try:
        return msgspec.json.decode((folder / MEMBERSHIP).read_bytes(), type=_Remembered)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise GpudError(f"cannot read {folder / MEMBERSHIP}: {error}; remove it, and start with --etcd") from None


def _remember(folder: Path, remembered: _Remembered) -> None:
    try:
        write_private(folder / MEMBERSHIP, msgspec.json.encode(remembered))
    except OSError as error:
        raise GpudError(f"cannot write {folder / MEMBERSHIP}: {error.strerror}") from None
