"""The way from the daemon's own worker to its controller."""

from collections.abc import Iterator

from gpud.checkpoint.manifest import Manifest
from gpud.control.controller import Controller
from gpud.wire import Admission, Enrolment, Reply, Report


class LocalLink:
    """The daemon's own worker makes the same calls as a remote one, without HTTP."""

    def __init__(self, controller: Controller) -> None:
        self.credential = ""
        self._fleet, self._catalog = controller.fleet, controller.catalog

    def enrol(self, enrolment: Enrolment) -> Admission:
        return self._fleet.enrol(enrolment)

    def exchange(self, report: Report) -> Reply:
        return self._fleet.exchange(self.credential, report)

    def manifest(self, model: int) -> Manifest:
        return self._catalog.manifest(model)

    def digest(self, model: int, weight: str) -> str:
        return self._catalog.digest(model, weight)

    def fetch(self, model: int, weight: str) -> Iterator[bytearray]:
        return self._catalog.weight(model, weight).chunks()
