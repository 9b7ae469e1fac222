"""The database's schema, as numbered steps. A released step never changes; add one."""

import json

from sqlite_utils import Database, Migrations

from gpud.certificates import found_authority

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
        "instances_made INTEGER, hot TEXT",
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


@migrations(name="002_benchmarks")
def benchmarks(db: Database) -> None:
    latencies = ("request_latency", "time_to_first_token", "time_per_output_token", "inter_token_latency")
    # No foreign keys: results outlive their model and their worker.
    _create(
        db,
        "benchmarks",
        "state TEXT NOT NULL, state_message TEXT, worker_id INTEGER, instance_id INTEGER, boot TEXT, attempt INTEGER, "
        "cluster TEXT, model TEXT, instance TEXT, worker TEXT, profile TEXT, dataset TEXT, dataset_path TEXT, "
        "input_tokens INTEGER, output_tokens INTEGER, seed INTEGER, arrival TEXT, request_rate REAL, "
        "max_concurrency INTEGER, total_requests INTEGER, timeout_seconds REAL, progress REAL, pid INTEGER, "
        "started_at TEXT, ended_at TEXT, gpu_summary TEXT, gpu_vendor_summary TEXT, requests_per_second_mean REAL, "
        "tokens_per_second_mean REAL, input_tokens_per_second_mean REAL, output_tokens_per_second_mean REAL, "
        + "".join(f"{name}_{kind} REAL, " for name in latencies for kind in ("mean", "p50", "p95", "p99"))
        + "request_concurrency_mean REAL, request_concurrency_max INTEGER, request_total INTEGER, "
        "request_successful INTEGER, request_errored INTEGER, request_incomplete INTEGER, request_held INTEGER, "
        "request_late INTEGER, schedule_lag_max REAL, duration REAL, description TEXT",
    )
    db.execute("CREATE INDEX benchmarks_state ON benchmarks (state)")
    db.execute(
        "CREATE TABLE benchmark_details (id INTEGER PRIMARY KEY REFERENCES benchmarks (id) ON DELETE CASCADE, "
        "snapshot TEXT, raw_metrics TEXT)"
    )


@migrations(name="003_checkpoints")
def checkpoints(db: Database) -> None:
    """The models from before get their inventory when their files are next read, since a disk may be absent now."""
    model = "model INTEGER NOT NULL REFERENCES models (id) ON DELETE CASCADE"
    db.execute(f"CREATE TABLE inventories ({model} PRIMARY KEY, inventory BLOB NOT NULL)")
    db.execute(
        f"CREATE TABLE hashes ({model}, extent TEXT NOT NULL, sha256 TEXT NOT NULL, PRIMARY KEY (model, extent)) "
        "WITHOUT ROWID"
    )


@migrations(name="004_placements_by_name")
def placements_by_name(db: Database) -> None:
    def device(worker: int, name: str) -> dict[str, object]:
        return {"worker": worker, "name": name}

    db.execute("ALTER TABLE instances RENAME COLUMN seat TO placement")
    for number, text in db.execute("SELECT id, placement FROM instances WHERE placement IS NOT NULL").fetchall():
        where, memory, others = json.loads(text)
        memory = dict(zip(("context", "kv_pages", "step_tokens", "claim_bytes"), memory, strict=True))
        placement = {"device": device(*where), "memory": memory, "others": others}
        db.execute("UPDATE instances SET placement = ? WHERE id = ?", [json.dumps(placement), number])
    db.execute("ALTER TABLE shares RENAME COLUMN slot TO device")
    for number, text in db.execute("SELECT id, device FROM shares").fetchall():
        db.execute("UPDATE shares SET device = ? WHERE id = ?", [json.dumps(device(*json.loads(text))), number])


@migrations(name="005_graceful_changes")
def graceful_changes(db: Database) -> None:
    for table, column in (("models", "removed"), ("instances", "removed"), ("instances", "outdated")):
        db.execute(f"ALTER TABLE {table} ADD COLUMN {column} INTEGER NOT NULL DEFAULT 0")


@migrations(name="006_expert_sizes")
def expert_sizes(db: Database) -> None:
    for number, text in db.execute("SELECT id, pinned FROM models WHERE pinned IS NOT NULL").fetchall():
        pinned = json.loads(text)
        footprint = pinned["footprint"]
        footprint["expert_sizes"] = [footprint.pop("expert_bytes")] * len(footprint["expert_layers"])
        db.execute("UPDATE models SET pinned = ? WHERE id = ?", [json.dumps(pinned), number])


@migrations(name="007_kinds_of_pin")
def kinds_of_pin(db: Database) -> None:
    for number, text in db.execute("SELECT id, pinned FROM models WHERE pinned IS NOT NULL").fetchall():
        pinned = json.loads(text)
        if checkpoint := pinned.pop("bundle"):
            del pinned["footprint"]
            pinned |= {"kind": "external", "checkpoint": checkpoint}
        else:
            pinned["kind"] = "own"
        db.execute("UPDATE models SET pinned = ? WHERE id = ?", [json.dumps(pinned), number])


@migrations(name="008_has_served")
def has_served(db: Database) -> None:
    db.execute("ALTER TABLE models ADD COLUMN has_served INTEGER NOT NULL DEFAULT 0")
    serving = "SELECT subject FROM states WHERE kind = 'model' AND state IN ('ready', 'degraded')"
    db.execute(f"UPDATE models SET has_served = 1 WHERE id IN ({serving})")


@migrations(name="009_chat_template")
def chat_template(db: Database) -> None:
    db.execute("ALTER TABLE models ADD COLUMN chat_template TEXT")


@migrations(name="010_teams")
def teams(db: Database) -> None:
    db.execute("ALTER TABLE models ADD COLUMN aliases TEXT NOT NULL DEFAULT '[]'")
    for column in ("models TEXT", "expires_at TEXT", "max_concurrency INTEGER", "tokens_per_day INTEGER"):
        db.execute(f"ALTER TABLE keys ADD COLUMN {column}")
    db.execute(
        "CREATE TABLE usage (day TEXT, key TEXT, model TEXT, source TEXT, serial INTEGER, requests INTEGER, "
        "input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, used_at TEXT, "
        "PRIMARY KEY (day, key, model, source)) WITHOUT ROWID"
    )


@migrations(name="011_authority")
def authority(db: Database) -> None:
    db.execute("CREATE TABLE authority (id INTEGER PRIMARY KEY, key TEXT NOT NULL, certificate TEXT NOT NULL)")
    db.execute("INSERT INTO authority VALUES (1, ?, ?)", list(found_authority()))


@migrations(name="012_drafts")
def drafts(db: Database) -> None:
    db.execute("ALTER TABLE models ADD COLUMN speculation TEXT NOT NULL DEFAULT 'auto'")
    for column in ("draft_tokens INTEGER", "draft_acceptance REAL"):
        db.execute(f"ALTER TABLE benchmarks ADD COLUMN {column}")
