"""The SQLite file, with every row also in memory so that reading costs no query."""

import contextlib
import functools
import json
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import prometheus_client
from sqlite_utils import Database, Migrations

from gpud.control.coordinators.announced import CoordinatorRow
from gpud.control.decide import rows
from gpud.control.placement.allocation import ExpertAssignment
from gpud.control.store.by_name import in_order, with_names
from gpud.control.store.checkpoints import CheckpointRecords
from gpud.control.store.events import Events
from gpud.control.store.migrations import migrations
from gpud.control.store.usage import UsageTable
from gpud.errors import AlreadyExists, GpudError, Invalid, NotFound, Unavailable
from gpud.protocol import wire

DATABASE = "gpud.db"
ETCD_PATIENCE = 0.2
MOST_DISMISSALS = 1024
"""Each keeps out one process of a deleted worker. The oldest of so many has long ended."""
R = TypeVar("R", bound=rows.Row)
_BOOKKEEPING = {"boot", "credential_hash", "folder", "has_served", "hot", "instances_made", "info", "pinned"}
_FAILURES = prometheus_client.Counter("gpud_database_write_failures", "Transactions that the disk did not take")


class RowTable(Generic[R]):
    """A column for each field of the row. One that is no plain value holds JSON."""

    def __init__(self, db: Database, noun: str, kind: type[R], events: Events | None = None) -> None:
        self._events = events
        self._table, self.noun, self._kind = db.table(noun + "s"), noun, kind
        self._nested = {field.encode_name: field.type for field in _fields(kind) if _is_nested(field.type)}
        self.by_id: dict[int, R] = {}
        self.by_name: dict[str, R] = {}
        self.uncommitted = False
        self.reload()

    def __iter__(self) -> Iterator[R]:
        """Oldest first, and also those that were removed but still finish their requests."""
        return iter(list(self.by_id.values()))

    def listed(self) -> list[R]:
        """Those that have a name in the API, oldest first."""
        return sorted(self.by_name.values(), key=lambda row: row.id)

    def named(self, name: str) -> R:
        if (row := self.by_name.get(name)) is None:
            raise NotFound(f"there is no {self.noun} named {name!r}")
        return row

    def add(self, row: R) -> R:
        if row.name in self.by_name:
            raise AlreadyExists(f"a {self.noun} named {row.name!r} already exists")
        number = self._table.insert(self._columns(row)).last_rowid
        row = self._remember(msgspec.structs.replace(row, id=number))
        self._tell("created", row)
        return row

    def change(self, row: R, **fields: Any) -> R:
        row = self.by_id[row.id]
        if not (fields := {name: value for name, value in fields.items() if getattr(row, name) != value}):
            return row
        changed = msgspec.structs.replace(row, updated_at=rows.wall_time(), **fields)
        self._table.update(row.id, self._columns(changed))
        if rows.is_removed(changed) and not rows.is_removed(row):
            self._tell("deleted", row)
            del self.by_name[row.name]
        if shown := [_mention(name, value) for name, value in fields.items() if name not in _BOOKKEEPING]:
            self._tell("changed", changed, ", ".join(shown))
        if changed.name != row.name:
            del self.by_name[row.name]
        return self._remember(changed)

    def remove(self, row: R) -> None:
        row = self.by_id[row.id]
        self._table.delete(row.id)
        self.uncommitted = True
        del self.by_id[row.id]
        if not rows.is_removed(row):
            del self.by_name[row.name]
        self._tell("deleted", row)

    def reload(self) -> None:
        """Replaces the indexes whole, since some look-ups take no lock."""
        found = []
        for columns in self._table.rows_where(order_by="id"):
            values = columns | {
                key: in_order(json.loads(columns[key]), kind) for key, kind in self._nested.items() if columns[key]
            }
            if values.get("removed"):
                values["name"] = values["name"].rpartition("#")[0]
            found.append(msgspec.convert(values, self._kind, strict=False, dec_hook=wire.decode_expert_set))
        self.by_id, self.by_name = (
            {row.id: row for row in found},
            {row.name: row for row in found if not rows.is_removed(row)},
        )

    def _tell(self, what: str, row: R, message: str = "") -> None:
        if self._events and not rows.is_removed(row):
            self._events.add(f"{self.noun}.{what}", row.id, row.name, None, message)

    def _remember(self, row: R) -> R:
        self.uncommitted = True
        self.by_id[row.id] = row
        if not rows.is_removed(row):
            self.by_name[row.name] = row
        return row

    def _columns(self, row: R) -> dict[str, Any]:
        fields = {field.encode_name: with_names(getattr(row, field.name)) for field in _fields(self._kind)}
        columns: dict[str, Any] = json.loads(wire.encode(fields))
        del columns["id"]
        if rows.is_removed(row):
            columns["name"] += f"#{row.id}"  # the column is unique, and another row may take the name
        return columns


def _mention(field: str, value: object) -> str:
    """Only numbers and flags are safe to show."""
    return f"{field} = {json.dumps(value)}" if isinstance(value, int) else field


@functools.cache
def _fields(kind: type) -> tuple[msgspec.inspect.Field, ...]:
    return msgspec.inspect.type_info(kind).fields  # type: ignore[attr-defined, no-any-return]


def _is_nested(kind: msgspec.inspect.Type) -> bool:
    types = msgspec.inspect
    if isinstance(kind, types.UnionType):
        return any(map(_is_nested, kind.types))
    return isinstance(kind, types.StructType | types.DictType | types.ListType | types.NamedTupleType)


class Replication(Protocol):
    """Where each transaction must be committed first, if several controllers share the database."""

    is_over: bool
    """Another store has taken this one's place."""

    @property
    def is_waiting(self) -> bool:
        """Whether a commit is under way, and holds the store's lock."""

    @property
    def is_confirmed(self) -> bool:
        """Whether no other controller can lead at this moment."""

    def attach(self, db: sqlite3.Connection) -> None: ...

    def commit(self) -> None: ...

    def committed(self) -> None: ...

    def rolled_back(self, cause: BaseException) -> None: ...


class Store:
    """The controller's tables. They change only inside `transaction`."""

    def __init__(
        self,
        file: Path | Database,
        steps: Migrations = migrations,
        on_commit: Callable[[set[str]], None] = lambda _: None,
        replication: Replication | None = None,
    ) -> None:
        """A database that is open already must have the current schema.

        `on_commit` gets the nouns of the tables that a transaction changed, while the lock is still held.
        """
        self._on_commit: Callable[[set[str]], None] = lambda _: None
        self.lock = threading.RLock()
        """Held for every use of the store, and of the controller's other state."""
        self.committed = threading.Condition(self.lock)
        """Notified when rows have changed."""
        self.db = db = file if isinstance(file, Database) else _open(file, steps)
        self._replication = replication
        if replication:
            replication.attach(db.conn)
        self.events = events = Events(db, self.lock)
        self.clusters = RowTable(db, "cluster", rows.ClusterRow, events)
        self.workers = RowTable(db, "worker", rows.WorkerRow, events)
        self.models = RowTable(db, "model", rows.ModelRow, events)
        self.checkpoints = CheckpointRecords(db, self.lock)
        self.instances = RowTable(db, "instance", rows.InstanceRow, events)
        self.assignments = RowTable(db, "share", rows.AssignmentRow)
        self.keys = RowTable(db, "key", rows.KeyRow, events)
        self.usage = UsageTable(db, self.lock)
        self.dismissals = RowTable(db, "dismissal", rows.DismissalRow)
        self.coordinators = RowTable(db, "coordinator", CoordinatorRow)
        if "default" not in self.clusters.by_name:
            with self.transaction():
                self.clusters.add(rows.ClusterRow(name="default", provider="bare-metal"))
        self._on_commit = on_commit

    @classmethod
    def in_memory(cls, copy: sqlite3.Connection, path: Path) -> "Store":
        """On a copy of the database at `path`, which is migrated if need be."""
        db = Database(copy, execute_plugins=False)
        pending_migrations(db, path)
        migrations.apply(db)
        return cls(db)

    @property
    def is_retired(self) -> bool:
        return self._replication is not None and self._replication.is_over

    @property
    def may_be_deposed(self) -> bool:
        return self._replication is not None and not self._replication.is_confirmed

    def lock_unless_etcd_is_slow(self) -> bool:
        """Takes the lock. False, without it, if a commit has it and waits for etcd."""
        if self._replication is None:
            return self.lock.acquire()
        while not self.lock.acquire(timeout=ETCD_PATIENCE):
            if self._replication.is_waiting:
                return False
        return True

    def retire(self) -> None:
        """Lets the transaction under way end, and takes no other. It stays open for the requests that still read."""
        with self.lock:
            self.db.execute("PRAGMA query_only = ON")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All changes inside reach the disk and the memory, or neither."""
        with self.lock:
            changes = self.db.conn.total_changes
            replication = None if self.db.conn.in_transaction else self._replication
            try:
                with self.db.atomic():
                    yield
                    if replication:
                        replication.commit()
            except BaseException as error:
                if self.db.conn.total_changes != changes:
                    for table in vars(self).values():
                        if isinstance(table, RowTable | Events):
                            table.reload()
                if self._replication and (replication or self.is_retired):
                    self._replication.rolled_back(error)
                if isinstance(error, sqlite3.OperationalError):
                    _FAILURES.inc()
                    raise Unavailable(f"the database cannot be written, so nothing was changed: {error}") from None
                raise
            if replication:
                replication.committed()
            if not self.db.conn.in_transaction:
                self._committed()

    def authority(self) -> tuple[str, str]:
        """The key and the certificate by which the pool's daemons know each other."""
        with self.lock:
            key, certificate = self.db.execute("SELECT key, certificate FROM authority").fetchone()
        return key, certificate

    def check_cluster(self, name: str) -> None:
        if name not in self.clusters.by_name:
            raise Invalid(f"cluster: there is no cluster named {name!r}")

    def assign(self, model: rows.ModelRow, before: ExpertAssignment, after: ExpertAssignment) -> None:
        table = self.assignments
        for device in sorted(before.keys() | after.keys()):
            name = f"{model.id}/{device.worker}/{device.name}"
            if device not in after:
                table.remove(table.named(name))
            elif device not in before:
                table.add(rows.AssignmentRow(name=name, model=model.id, device=device, experts=after[device]))
            else:
                table.change(table.named(name), experts=after[device])

    def remove_model(self, model: rows.ModelRow) -> None:
        """With its experts. It must have no instance left."""
        for assignment in self.assignments:
            if assignment.model == model.id:
                self.assignments.remove(assignment)
        self.models.remove(model)

    def remove_worker(self, worker: rows.WorkerRow) -> None:
        """With its instances and experts. Its present process may not join again."""
        for instance in self.instances:
            if instance.placement and instance.placement.device.worker == worker.id:
                self.instances.remove(instance)
        for assignment in self.assignments:
            if assignment.device.worker == worker.id:
                self.assignments.remove(assignment)
        self.workers.remove(worker)
        if worker.boot not in self.dismissals.by_name:
            self.dismissals.add(rows.DismissalRow(name=worker.boot, credential_hash=worker.credential_hash))
        for oldest in list(self.dismissals)[:-MOST_DISMISSALS]:
            self.dismissals.remove(oldest)

    def _committed(self) -> None:
        self.events.committed()
        changed = [table for table in vars(self).values() if isinstance(table, RowTable) and table.uncommitted]
        for table in changed:
            table.uncommitted = False
        if changed:
            self.committed.notify_all()
            self._on_commit({table.noun for table in changed})

    def close(self) -> None:
        with self.lock:
            self.db.close()


def _open(path: Path, steps: Migrations) -> Database:
    try:
        path.touch(0o600)  # it holds the workers' secrets
        db = Database(sqlite3.connect(path, check_same_thread=False), execute_plugins=False)
        _migrate(db, path, steps)
    except (sqlite3.Error, OSError) as error:
        raise GpudError(f"cannot open the database {path}: {error}") from None
    return db


def pending_migrations(db: Database, path: Path, steps: Migrations = migrations) -> set[str]:
    """Their names. Raises if the database at `path` has had one that this release lacks."""
    applied = {step.name for step in steps.applied(db)}
    known = {step.name for step in steps.pending(Database(memory=True))}
    if unknown := sorted(applied - known):
        raise GpudError(
            f"{path} was written by a newer gpud (migration {unknown[-1]}); upgrade gpud, or restore a copy"
        )
    return known - applied


def _migrate(db: Database, path: Path, steps: Migrations) -> None:
    pending_migrations(db, path, steps)
    db.enable_wal()
    db.execute("PRAGMA synchronous = FULL")
    if steps.applied(db) and (pending := steps.pending(db)):
        (backup := path.with_name(f"{path.name}.before-{pending[0].name}")).touch(0o600)
        with contextlib.closing(sqlite3.connect(backup)) as copy:
            db.conn.backup(copy)
    steps.apply(db)
    db.execute("PRAGMA foreign_keys = ON")
