"""The tokens that the controller accepts, and those of them that the workers are told."""

from datetime import UTC, datetime
from typing import Any

from msgspec import structs

from gpud.control.decide import views
from gpud.control.decide.rows import KeyRow, wall_time
from gpud.control.state import ClusterState
from gpud.control.store.revocations import note_revoked
from gpud.errors import Invalid
from gpud.protocol.records import CreatedKey, Key, KeyChange, NewKey
from gpud.protocol.wire import Credentials, KeyLimits
from gpud.tokens import (
    ADMIN,
    INFER,
    JOIN,
    SCRAPE,
    WORKER,
    ensure_token,
    forwarding_token,
    new_token,
    rehash,
    token_hash,
)


class Keys:
    """Owns the three token files and the API keys. It knows each token by its hash alone."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self._store = state, state.store
        folder = state.settings.folder
        self.files = {role: token_hash(ensure_token(folder / f"{role}.token")) for role in (ADMIN, JOIN, SCRAPE)}
        self._shared: tuple[dict[str, str], dict[str, KeyLimits]] = {}, {}
        self._serial = 0

    def create(self, wish: NewKey) -> CreatedKey:
        key, fields = new_token(), _in_utc(wish.given())
        if wish.expires_at and wish.expires_at <= wall_time():
            raise Invalid("expires_at is in the past, so the key would never be valid", "expires_at")
        with self._store.transaction():
            row = self._store.keys.add(KeyRow(**fields, key_hash=token_hash(key)))
        return CreatedKey(**structs.asdict(key_record(row, None)), key=key)

    def change(self, name: str, change: KeyChange) -> None:
        with self._store.transaction():
            self._store.keys.change(self._store.keys.named(name), **_in_utc(change.given()))

    def revoke(self, name: str) -> None:
        with self._store.transaction():
            row = self._store.keys.named(name)
            self._store.keys.remove(row)
            note_revoked(self._state.settings.folder, [row.key_hash])

    def at_controller(self, trusted: list[tuple[str, str]]) -> Credentials:
        """Every token that is valid at the controller. Needs the state's lock."""
        store, settings = self._store, self._state.settings
        roles = self._roles_everywhere() | {self.files[JOIN]: JOIN}
        roles |= {row.credential_hash: WORKER for row in store.workers}
        roles |= {row.credential_hash: WORKER for row in store.dismissals}
        if settings.worker and (own := store.workers.by_name.get(settings.worker_name)):
            roles[token_hash(forwarding_token(own.secret))] = INFER
        return Credentials(
            roles=_rehashed(roles), keys=self._limits(), trusted=trusted, stored_hashes=list(roles), rehashed=True
        )

    def credentials(self, trusted: list[tuple[str, str]], coordinated: list[str]) -> Credentials:
        """What the workers are told. Needs the state's lock."""
        roles, keys = _rehashed(self._roles_everywhere()), self._limits()
        if (roles, keys) != self._shared:
            # Each change of a key is an event, and event ids rise through restarts and restores, unlike a clock.
            self._shared, self._serial = (roles, keys), self._store.events.newest_id()
        return Credentials(
            guarded=self._state.settings.guarded,
            roles=roles,
            keys=keys,
            trusted=trusted,
            coordinated=coordinated,
            serial=self._serial,
            rehashed=True,
        )

    def _limits(self) -> dict[str, KeyLimits]:
        return {rehash(key.key_hash): key.limits for key in self._store.keys}

    def _roles_everywhere(self) -> dict[str, str]:
        return {self.files[ADMIN]: ADMIN, self.files[SCRAPE]: SCRAPE} | {
            key.key_hash: INFER for key in self._store.keys
        }


def key_record(row: KeyRow, last_used_at: datetime | None) -> Key:
    fields = views.common(row) | structs.asdict(row.limits)
    return Key(**fields, state="expired" if row.limits.has_expired else "ready", last_used_at=last_used_at)


def _rehashed(roles: dict[str, str]) -> dict[str, str]:
    return {rehash(stored_hash): role for stored_hash, role in roles.items()}


def _in_utc(fields: dict[str, Any]) -> dict[str, Any]:
    if not fields.get("expires_at"):
        return fields
    try:
        return fields | {"expires_at": fields["expires_at"].astimezone(UTC)}
    except OverflowError:
        raise Invalid("expires_at must be between the years 1 and 9999 in UTC", "expires_at") from None
