"""Every route that a controller has, also those that /openapi.json leaves out."""

import functools
import tempfile
from types import SimpleNamespace

from gpud.api.admin.metrics import Metrics
from gpud.api.app import build_app
from gpud.api.http.readiness import Readiness
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.dispatch import Dispatcher
from gpud.api.inference.pool import Pool
from gpud.api.usage.accounts import Accounts
from gpud.api.usage.journal import Journal
from gpud.api.usage.ledger import Ledger
from gpud.config import Settings
from gpud.control.controller import Controller
from gpud.dialer import Dialer


@functools.cache
def all_routes():
    """Each is a method and a path, such as ("GET", "/api/v1/models/<name>")."""
    with tempfile.TemporaryDirectory() as folder:
        controller = Controller(settings := Settings(data_dir=folder, worker=False))
        ledger = Ledger(Journal(settings.folder / "usage"), controller.usage.report, list)
        dispatcher = Dispatcher(settings, Pool(controller, None), None)
        app = build_app(
            settings, controller, None, dispatcher, ledger, Metrics(controller, None, list), list, Readiness()
        )
        controller.stop()
        controller.close()
    return [(method, rule.rule) for rule in app.url_map.iter_rules() for method in rule.methods - {"HEAD"}]


def accounts_for(route, folder):
    """For routes without a daemon. They report to nobody."""
    return Accounts(route, Ledger(Journal(folder / "usage"), None, list), InterpreterTurns())


def dispatcher_for(directory, text=None, heal_seconds=30.0):
    """Of a daemon without a worker, whose directory never changes."""
    pool = SimpleNamespace(directory=directory, dialer=Dialer(), model_text=lambda _: text, is_here=lambda _: False)
    pool.refresh = pool.suspect = lambda *_: None
    return Dispatcher(Settings(heal_seconds=heal_seconds), pool, None)
