"""A worker's directory, by which it takes requests for every model of its cluster, with or without the controller."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpud.checkpoint.manifest import Manifest
from gpud.errors import Invalid, describe
from gpud.protocol import wire
from gpud.protocol.directory import Directory, DirectoryEntry, ModelText, Server
from gpud.protocol.wire import ModelTarget, Reply
from gpud.tokens import write_private

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 3.0
"""How long a request waits for a newer directory, which is as long as an exchange may take."""
REFRESHES_PER_BEAT = 10
"""The most exchanges that requests may cause in one interval."""


class DirectoryCopy:
    """What the controller last sent, with this worker's own instances, of which it knows better."""

    def __init__(self, folder: Path | None, exchange_now: Callable[[], None]) -> None:
        """`folder` is for a start without the controller."""
        self.current = Directory()
        """Replaced, never changed."""
        self._file, self._exchange_now = folder / "directory.json" if folder else None, exchange_now
        self._received = self._saved = self.current
        self._own: tuple[Server, Sequence[ModelTarget], Collection[int]] | None = None
        self._changed = threading.Condition()
        self._true_at, self._pause, self._controller_is_away = -math.inf, 0.0, False
        self._started, self._save_failure = int(time.time()), ""

    @property
    def version(self) -> str:
        return self._received.version

    def take(self, reply: Reply, asked_at: float) -> None:
        with self._changed:
            if reply.directory:
                self._receive(self._received.updated(reply.directory))
            self._true_at, self._pause, self._controller_is_away = asked_at, reply.interval / REFRESHES_PER_BEAT, False
            self._changed.notify_all()

    def note_absence(self) -> None:
        with self._changed:
            self._controller_is_away = True
            self._changed.notify_all()

    def refresh(self) -> None:
        """Returns once the directory is newer than this call, unless the controller is away or slow."""
        now = time.monotonic()

        def is_over() -> bool:
            return self._true_at >= now or self._controller_is_away

        with self._changed:
            if not self._changed.wait_for(is_over, min(self._true_at + self._pause - now, PATIENCE_SECONDS)):
                self._exchange_now()
                self._changed.wait_for(is_over, PATIENCE_SECONDS)

    def set_own(self, server: Server, models: Sequence[ModelTarget], serving: Collection[int]) -> None:
        """`models` have an instance on this worker. `serving` has the ids of the instances that take requests."""
        with self._changed:
            if self._own != (server, models, serving):
                self._own = server, models, serving
                self._receive(self._received)

    def save(self) -> None:
        """A write that fails is tried again with the next call."""
        received = self._received
        if self._file is None or received is self._saved:
            return
        try:
            write_private(self._file, wire.encode(received))
            self._saved, self._save_failure = received, ""
        except OSError as error:
            if describe(error) != self._save_failure:
                log.error("cannot store the directory, which a restart without the controller needs: %s", error)
            self._save_failure = describe(error)

    def load(self) -> None:
        """Without a stored one, as after an upgrade from 0.1.0, it has only its own instances."""
        if self._file and not self.version:
            with contextlib.suppress(OSError, Invalid), self._changed:
                self._saved = wire.decode(self._file.read_bytes(), Directory)
                self._receive(self._saved)

    def forget(self) -> None:
        """For a worker that was deleted."""
        with self._changed:
            self._receive(Directory())
        self.save()

    def _receive(self, directory: Directory) -> None:
        self._received = directory
        self.current = self._with_own(directory, *self._own) if self._own else directory

    def _with_own(
        self, directory: Directory, server: Server, own: Sequence[ModelTarget], serving: Collection[int]
    ) -> Directory:
        """An instance may have started since the controller left, or be of a model that is another cluster's by now."""
        models, aliases = dict(directory.models), dict(directory.aliases)
        for model in own:
            entry = models.get(model.name)
            servers = {i.id: replace(server, instance=i.name, context=i.context) for i in model.instances}
            ready = [each for number, each in servers.items() if number in serving]
            if entry is None:
                models[model.name] = DirectoryEntry(
                    id=model.id,
                    created=self._started,
                    context=min(instance.context for instance in model.instances),
                    builtin=model.engine is None,
                    chat_template=model.chat_template,
                    doubtful=tuple(servers.values()),
                )
                aliases = dict.fromkeys(model.aliases, model.name) | aliases
            elif ready and entry.id == model.id and all(other.id != server.id for other in entry.listed):
                models[model.name] = replace(entry, doubtful=(*ready, *entry.doubtful), outage="")
        return replace(directory, models=models, aliases=aliases, awaited=directory.awaited | {server.id})


def text_of(manifest: Manifest) -> ModelText:
    spec = manifest.spec
    return ModelText(
        files=dict(manifest.texts), eos_tokens=tuple(spec.eos_tokens), family=spec.family, vocab=spec.vocab
    )
