"""One controller's time as the leader."""

import contextvars
import sqlite3
import threading
from collections.abc import Callable

from gpud.control.etcd.changes import ChangeRecorder
from gpud.control.etcd.lease import EtcdLease
from gpud.control.etcd.log import SharedLog
from gpud.control.etcd.replica import Head, write_head
from gpud.errors import GpudError, NotLeader, OutcomeUnknown, Unavailable

passed_on_request = contextvars.ContextVar("passed_on_request", default="")
"""The id of the request that this thread answers, if a standby has passed that on."""


class Term:
    """Has etcd take each of the store's transactions before SQLite does.

    After a commit that failed it takes no other until it is renewed. That gives it a new number, so that the failed
    one cannot arrive late.
    """

    def __init__(self, shared: SharedLog, head: Head, lease: EtcdLease, on_doubt: Callable[[], None]) -> None:
        self.head = head
        self.number = self._won_with = 0
        self._committing = threading.Lock()
        self.in_doubt = self.is_over = False
        self.disk_failed = False
        """etcd has a commit that SQLite lacks."""
        self.outage = ""
        """Why etcd takes nothing at present, so that no transaction needs to wait for it."""
        self.logged_bytes = 0
        self._shared, self._lease, self._on_doubt = shared, lease, on_doubt
        self._appended = False

    @property
    def is_waiting(self) -> bool:
        return self._committing.locked()

    @property
    def is_confirmed(self) -> bool:
        return not self.is_over and self._won_with == self._lease.valid

    def renew(self, number: int, lease: int) -> None:
        with self._committing:
            self.number, self._won_with, self.in_doubt = number, lease, False

    def attach(self, db: sqlite3.Connection) -> None:
        self._db, self._recorder = db, ChangeRecorder(db)

    def commit(self) -> None:
        """The last step inside a transaction."""
        self._appended = False
        if (changes := self._recorder.take()) is None:
            return
        self._check_may_write()
        with self._committing:
            try:
                entry = self._shared.append(self.number, self.head, changes, passed_on_request.get())
            except GpudError:
                self.in_doubt = True
                self._on_doubt()
                raise
            self.head, self._appended = entry.head, True
        self.logged_bytes += entry.size
        write_head(self._db, entry.head)

    def committed(self) -> None:
        self._appended = False

    def rolled_back(self, cause: BaseException) -> None:
        """Raises what the caller should be told, if that is not the cause."""
        self._recorder.forget()
        if self._appended:
            self._appended, self.disk_failed, self.in_doubt = False, True, True
            self._on_doubt()
            raise OutcomeUnknown(f"etcd has the change, but this controller's database cannot be written: {cause}")
        if self.is_over and isinstance(cause, sqlite3.Error):
            raise NotLeader("nothing was changed, since this controller no longer leads")

    def _check_may_write(self) -> None:
        if self.outage:
            raise Unavailable(f"nothing was changed, since {self.outage}")
        if self.in_doubt or self.is_over:
            raise NotLeader("nothing was changed, since etcd has yet to confirm that this controller leads")
