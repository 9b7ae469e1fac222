"""Keeps each worker's directory up to date through its heartbeats, by sending only what has changed."""

import secrets
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from gpud.control.decide.rows import WorkerRow
from gpud.control.decide.world import World
from gpud.protocol.directory import Directory, DirectoryEntry, DirectoryUpdate, Members
from gpud.tokens import relay_token

T = TypeVar("T")


class _Dated(NamedTuple, Generic[T]):
    value: T
    since: int
    """The serial with which it came to be so."""


class DirectoryFeed:
    """Knows since when each part of the directory has been as it is. Both calls need the state's lock.

    A worker is told of its own cluster's models, so it has neither the address nor a token of any other's workers.
    """

    def __init__(self) -> None:
        self._epoch, self._serial = secrets.token_hex(4), 0
        self._directory = Directory()
        self._workers: Mapping[int, WorkerRow] = {}
        self._entries: dict[str, _Dated[DirectoryEntry]] = {}
        """Without tokens."""
        self._listed_since: dict[tuple[str, int], int] = {}
        """By cluster and server."""
        self._awaited: _Dated[frozenset[int]] = _Dated(frozenset(), 0)
        self._clusters: _Dated[dict[int, str]] = _Dated({}, 0)
        """By worker."""
        self._newest_worker = 0
        self._guests: dict[int, set[str]] = {}
        """By worker: the other clusters whose models it still has instances of, after it or they were moved."""

    def publish(self, directory: Directory, world: World, newest_worker: int) -> None:
        """`directory` is the controller's own."""
        clusters = {worker.id: worker.cluster for worker in world.workers.values()}
        self._workers, self._guests, self._newest_worker = world.workers, _guests(world), newest_worker
        if directory == self._directory and clusters == self._clusters.value:
            return
        self._serial += 1
        self._entries = {
            name: self._entries[name]
            if entry == self._directory.models.get(name)
            else _Dated(entry.with_tokens({}), self._serial)
            for name, entry in directory.models.items()
        }
        listed = {(entry.cluster, server.id) for entry in directory.models.values() for server in entry.listed}
        self._listed_since = {key: self._listed_since.get(key, self._serial) for key in listed}
        if directory.awaited != self._awaited.value:
            self._awaited = _Dated(directory.awaited, self._serial)
        if clusters != self._clusters.value:
            self._clusters = _Dated(clusters, self._serial)
        self._directory = directory

    def update_for(self, number: int, version: str) -> DirectoryUpdate | None:
        """For the worker that has this version. None if that is the newest."""
        if (worker := self._workers.get(number)) is None:
            return None
        scope = [worker.cluster, *sorted(self._guests.get(number, ()))]
        series = "/".join([self._epoch, str(number), *scope])
        if version == (newest := f"{series}/{self._serial}"):
            return None
        its_series, _, its_serial = version.rpartition("/")
        known = int(its_serial) if its_series == series and its_serial.isdecimal() else -1
        entries = {name: entry for name, entry in self._entries.items() if entry.value.cluster == worker.cluster}
        new_servers = [
            server
            for (cluster, server), since in self._listed_since.items()
            if since > known and cluster == worker.cluster
        ]
        return DirectoryUpdate(
            version=newest,
            models={name: entry.value if entry.since > known else None for name, entry in entries.items()},
            tokens={server: relay_token(self._workers[server].secret, number) for server in new_servers},
            aliases={alias: name for alias, name in self._directory.aliases.items() if name in entries},
            awaited=self._awaited.value if self._awaited.since > known else None,
            members=self._members(worker, scope) if self._clusters.since > known else None,
        )

    def _members(self, worker: WorkerRow, scope: list[str]) -> Members:
        workers = frozenset(other for other, cluster in self._clusters.value.items() if cluster in scope)
        return Members(secret=worker.secret, workers=workers, newest=self._newest_worker)


def _guests(world: World) -> dict[int, set[str]]:
    guests: dict[int, set[str]] = {}
    for model in world.models.values():
        for placement in (instance.placement for instance in world.instances[model.id]):
            if placement and world.workers[placement.device.worker].cluster != model.cluster:
                guests.setdefault(placement.device.worker, set()).add(model.cluster)
    return guests
