"""Every route that a controller has, also those that /openapi.json leaves out."""

import functools
import tempfile

from gpud.api.admin.metrics import Metrics
from gpud.api.app import build_app
from gpud.api.http.readiness import Readiness
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.relay import Relay
from gpud.api.usage.accounts import Accounts
from gpud.api.usage.journal import Journal
from gpud.api.usage.ledger import Ledger
from gpud.config import Settings
from gpud.control.controller import Controller


@functools.cache
def all_routes():
    """Each is a method and a path, such as ("GET", "/api/v1/models/<name>")."""
    with tempfile.TemporaryDirectory() as folder:
        controller = Controller(settings := Settings(data_dir=folder, worker=False))
        ledger = Ledger(Journal(settings.folder / "usage"), controller.usage.report, list)
        app = build_app(settings, controller, None, Relay(), ledger, Metrics(controller, None, list), list, Readiness())
        controller.stop()
        controller.close()
    return [(method, rule.rule) for rule in app.url_map.iter_rules() for method in rule.methods - {"HEAD"}]


def accounts_for(route, folder):
    """For routes without a daemon. They report to nobody."""
    return Accounts(route, Ledger(Journal(folder / "usage"), None, list), InterpreterTurns())
