"""What each deployed model's files were. It is too large to keep in the model's row, and goes when that does."""

import threading
from collections.abc import Mapping

from sqlite_utils import Database


class CheckpointRecords:
    """By model id: its packed `Inventory`, and the hashes of its weights. Write inside a transaction."""

    def __init__(self, db: Database, lock: threading.RLock) -> None:
        self._db, self._lock = db, lock

    def inventory(self, model: int) -> bytes | None:
        with self._lock:
            found = self._db.execute("SELECT inventory FROM inventories WHERE model = ?", [model]).fetchone()
        return found[0] if found else None

    def add_inventory(self, model: int, packed: bytes) -> None:
        self._db.execute("INSERT INTO inventories (model, inventory) VALUES (?, ?)", [model, packed])

    def hashes(self, model: int) -> dict[str, str]:
        with self._lock:
            return dict(self._db.execute("SELECT extent, sha256 FROM hashes WHERE model = ?", [model]))

    def add_hashes(self, model: int, hashes: Mapping[str, str]) -> None:
        self._db.conn.executemany(
            "INSERT OR IGNORE INTO hashes (model, extent, sha256) VALUES (?, ?, ?)",
            [(model, extent, sha256) for extent, sha256 in hashes.items()],
        )
