"""The database's schema, as numbered steps. A released step never changes; add one."""

from sqlite_utils import Database, Migrations

migrations = Migrations("gpud")


def _create(db: Database, table: str, columns: str) -> None:
    # AUTOINCREMENT, so that no id is ever used again.
    db.execute(
        f"CREATE TABLE {table} (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, "
        f"created_at TEXT NOT NULL, updated_at TEXT NOT NULL, {columns})"
    )


@migrations(name="001_initial")
def initial(db: Database) -> None:
    _create(db, "clusters", "provider TEXT")
    _create(
        db,
        "workers",
        "identity_hash TEXT UNIQUE, credential_hash TEXT, secret TEXT, boot TEXT, introduction TEXT, "
        "cluster TEXT REFERENCES clusters (name), labels TEXT, proxy_mode TEXT, "
        "maintenance INTEGER, draining INTEGER, deleting INTEGER, drain_failure TEXT",
    )
    _create(
        db,
        "models",
        "source TEXT, repository TEXT, folder TEXT, pinned TEXT, cluster TEXT REFERENCES clusters (name), "
        "backend TEXT, backend_parameters TEXT, env TEXT, replicas INTEGER, expert_copies INTEGER, "
        "worker_selector TEXT, max_context INTEGER, kv_cache_bytes INTEGER, restart_on_error INTEGER, "
        "instances_made INTEGER",
    )
    _create(
        db,
        "instances",
        "model INTEGER REFERENCES models (id), seat TEXT, moving INTEGER, retiring INTEGER, "
        "restart_count INTEGER, last_restart_at TEXT",
    )
    _create(db, "shares", "model INTEGER REFERENCES models (id), slot TEXT, experts TEXT")
    _create(db, "keys", "key_hash TEXT")
    _create(db, "dismissals", "credential_hash TEXT")
    _create(db, "coordinators", "ledger TEXT")
    db.execute(
        "CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, created_at TEXT NOT NULL, type TEXT NOT NULL, "
        "subject INTEGER NOT NULL, name TEXT NOT NULL, state TEXT, message TEXT NOT NULL)"
    )
    db.execute("CREATE TABLE states (kind TEXT, subject INTEGER, state TEXT NOT NULL, PRIMARY KEY (kind, subject))")
