import contextlib
from types import SimpleNamespace

import pytest

from gpud.api.app import _routes
from gpud.api.http.access import Access
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.dispatch import Dispatcher
from gpud.api.inference.relay import Relay
from gpud.api.inference.routes import add_inference
from gpud.protocol.directory import Directory, DirectoryEntry, Server
from gpud.tokens import INFER
from tests.support.daemons import Daemons
from tests.support.reciter import write_reciter
from tests.support.routes import accounts_for


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """One daemon that serves `mixtral`, whose tokens are bytes. A test removes what it adds."""
    with Daemons(tmp_path_factory.mktemp("served")) as made:
        daemon = made.start(max_requests=4, max_batch=3)
        daemon.deploy("mixtral")
        yield daemon


@pytest.fixture(scope="module")
def reciter(served, tmp_path_factory):
    served.deploy(write_reciter(tmp_path_factory.mktemp("reciter")))
    yield
    served.call("DELETE", "/api/v1/models/reciter")


@pytest.fixture
def relayed(served, reciter, tmp_path):
    """Posts to a controller's routes that need a key, and that have `served` as their worker."""
    worker = Server(id=1, name="solo", address=served.url.removeprefix("http://"), token="unused")
    directory = Directory(models={"reciter": DirectoryEntry(created=0, running=(worker,))})
    route = _routes(Access(lambda: True, {"key": INFER}.get, list))
    dispatcher = Dispatcher(SimpleNamespace(directory=directory), None, Relay(), InterpreterTurns())
    add_inference(route, dispatcher, RequestLimit(4, "requests"), accounts_for(route, tmp_path))

    def post(path, body, key="key"):
        options = {"headers": {"X-Api-Key": key}, "environ_base": {"waitress.client_disconnected": lambda: False}}
        with contextlib.closing(route.app.test_client().post(path, json=body, **options)) as reply:
            return SimpleNamespace(status=reply.status_code, text=reply.text, json=reply.json)

    return post
