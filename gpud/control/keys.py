"""The tokens that the controller accepts, and those of them that the workers are told."""

from gpud.control.decide import views
from gpud.control.decide.rows import KeyRow
from gpud.control.state import State
from gpud.control.store.revocations import note_revoked
from gpud.protocol.records import CreatedKey
from gpud.protocol.wire import Credentials
from gpud.tokens import ADMIN, INFER, JOIN, SCRAPE, WORKER, ensure_token, forwarding_token, new_token, token_hash


class Keys:
    """Owns the three token files and the API keys. It knows each token by its hash alone."""

    def __init__(self, state: State) -> None:
        self._state, self._store = state, state.store
        folder = state.settings.folder
        self.files = {role: token_hash(ensure_token(folder / f"{role}.token")) for role in (ADMIN, JOIN, SCRAPE)}
        self._shared: dict[str, str] = {}
        self._serial = 0

    def create(self, name: str) -> CreatedKey:
        key = new_token()
        with self._store.transaction():
            row = self._store.keys.add(KeyRow(name=name, key_hash=token_hash(key)))
        return CreatedKey(**views.common(row), key=key)

    def revoke(self, name: str) -> None:
        with self._store.transaction():
            row = self._store.keys.named(name)
            self._store.keys.remove(row)
            note_revoked(self._state.settings.folder, [row.key_hash])

    def roles(self) -> dict[str, str]:
        """Of every token that is valid at the controller, by hash. Needs the state's lock."""
        store, settings = self._store, self._state.settings
        roles = self._roles_everywhere() | {self.files[JOIN]: JOIN}
        roles |= {row.credential_hash: WORKER for row in store.workers}
        roles |= {row.credential_hash: WORKER for row in store.dismissals}
        if settings.worker and (own := store.workers.by_name.get(settings.worker_name)):
            roles[token_hash(forwarding_token(own.secret))] = INFER
        return roles

    def credentials(self, trusted: list[tuple[str, str]], coordinated: list[str]) -> Credentials:
        """What the workers are told. Needs the state's lock."""
        roles = self._roles_everywhere()
        if roles != self._shared:
            # Each change of a key is an event, and event ids rise through restarts and restores, unlike a clock.
            self._shared, self._serial = roles, self._store.events.newest_id()
        return Credentials(
            guarded=self._state.settings.guarded,
            roles=roles,
            trusted=trusted,
            coordinated=coordinated,
            serial=self._serial,
        )

    def _roles_everywhere(self) -> dict[str, str]:
        return {self.files[ADMIN]: ADMIN, self.files[SCRAPE]: SCRAPE} | {
            key.key_hash: INFER for key in self._store.keys
        }
