"""Brings a controller's copy of the database up to date."""

import logging

from gpud.control.etcd.log import Entry, SharedLog
from gpud.control.etcd.replica import Head, Replica
from gpud.errors import Conflict
from gpud.loop import show_life

log = logging.getLogger(__name__)


class LogFollower:
    """Applies the log's entries to the replica, or the snapshot if the log does not go back far enough."""

    def __init__(self, shared: SharedLog, replica: Replica) -> None:
        self._shared, self._replica = shared, replica

    def catch_up(self, goal: Head) -> None:
        """To `goal`, or further."""
        head = self._replica.head()
        if head and head.founding == goal.founding and head.position > goal.position:
            raise Conflict(
                f"{self._shared.etcd} lacks the last {head.position - goal.position} changes that this controller has, "
                "so it was restored from an older copy; see `If etcd's data is lost` in docs/controllers.md"
            )
        if head is None or head.founding != goal.founding:
            head = self._install(keep_aside=self._replica.pool() is not None)
        while head.position < goal.position and head.founding == goal.founding:
            show_life()
            head = self._advance(head)
        if head.position == goal.position and head != goal:
            self._install(keep_aside=True)

    def _advance(self, head: Head) -> Head:
        entries = self._shared.entries_after(head.position)
        if entries and entries[0].previous == head.mark:
            return self._apply(entries)
        has_diverged = bool(entries) and entries[0].head.position == head.position + 1
        installed = self._install(keep_aside=has_diverged)
        if installed == head:
            raise Conflict(f"{self._shared.etcd} lacks the pool's change number {head.position + 1}")
        return installed

    def _apply(self, entries: list[Entry]) -> Head:
        self._replica.apply([self._shared.data_of(entry) for entry in entries], entries[-1].head)
        return entries[-1].head

    def _install(self, keep_aside: bool) -> Head:
        snapshot = self._shared.snapshot()
        image = self._shared.data_of(snapshot)
        if keep_aside:
            log.info("the database is replaced by etcd's, and kept as %s", self._replica.keep_aside())
        self._replica.install(image)
        return snapshot.head
