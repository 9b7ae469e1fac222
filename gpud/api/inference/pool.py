"""The pool as a request sees it, which is alike at the controller and at a worker."""

import contextlib

from gpud.api.http.routing import Routes
from gpud.control.controller import Controller
from gpud.errors import GpudError, NotFound, Unavailable
from gpud.protocol import wire
from gpud.protocol.directory import Directory, ModelText, Server
from gpud.tokens import RELAY
from gpud.worker.directory import text_of
from gpud.worker.worker import WorkerAgent

TEXT_PATH = "/api/v1/model-texts"
TEXT_SECONDS = 10.0
"""How long a worker may be silent while it is asked for a model's text files."""


class Pool:
    """Gives a daemon's requests the directory, and each model's text files. Neither needs the controller to be up."""

    def __init__(self, controller: Controller | None, worker: WorkerAgent | None) -> None:
        self._controller, self._worker = controller, worker
        part = controller or worker
        assert part
        self.dialer = part.dialer

    @property
    def directory(self) -> Directory:
        if self._controller:
            return self._controller.directory
        assert self._worker
        self._worker.check_joined()
        return self._worker.directory.current

    def refresh(self) -> None:
        """A worker's directory may be a heartbeat old. So a request calls this before it is refused on that ground."""
        if self._controller:
            self._controller.refresh_directory()
        elif self._worker:
            self._worker.directory.refresh()

    def suspect(self, server: Server) -> None:
        """Its connection broke or went silent. If the controller finds it dead, its instances are replaced at once."""
        if self._controller and self._controller.is_deciding:
            self._controller.fleet.suspect([server.id])
        elif self._worker:
            self._worker.sync.suspect(server.id)

    def is_here(self, server: Server) -> bool:
        return self._worker is not None and server.id == self._worker.target.worker_id

    def model_text(self, name: str) -> ModelText:
        """Of a builtin model, by its own name. It may have to be fetched, so keep what is made of it."""
        entry = self.directory.entry(name)
        servers = [server for server in entry.listed if not self.is_here(server)]
        number, cause = entry.id, "no worker has read its checkpoint yet"
        if text := self._text_at_hand(number):
            return text
        for server in dict.fromkeys(servers):
            try:
                return self._fetch_text(server, number)
            except GpudError as error:
                cause = f"worker {server.name}: {error}"
        raise Unavailable(f"the tokenizer of {name} cannot be had: {cause}")

    def _text_at_hand(self, number: int) -> ModelText | None:
        if self._controller:
            checkpoints = self._controller.checkpoints
            with contextlib.suppress(GpudError):  # the files of a model that 0.1.0 deployed may be gone
                return text_of(checkpoints.manifest(checkpoints.model(number)))
        return self._worker.model_text(number) if self._worker else None

    def _fetch_text(self, server: Server, number: int) -> ModelText:
        with contextlib.closing(self.dialer.client(server.address, server.id, server.token, TEXT_SECONDS)) as client:
            return wire.decode(client.send("GET", f"{TEXT_PATH}/{number}", allow_redirects=False).content, ModelText)


def add_model_text(route: Routes, worker: WorkerAgent) -> None:
    @route(f"GET {TEXT_PATH}/<int:model>", roles=[RELAY])
    def model_text(model: int) -> ModelText:
        if (text := worker.model_text(model)) is None:
            raise NotFound(f"it has not read the checkpoint of a model with id {model}")
        return text
