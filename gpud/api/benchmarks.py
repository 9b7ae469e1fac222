"""/api/v1/benchmarks"""

from gpud.api.routing import Routes
from gpud.control.controller import Controller


def add_benchmarks(route: Routes, controller: Controller) -> None:
    pass
