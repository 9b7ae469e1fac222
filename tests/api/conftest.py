import contextlib
from types import SimpleNamespace

import pytest

from gpud.api.app import _routes
from gpud.api.http.access import Access
from gpud.api.http.request_limit import RequestLimit
from gpud.api.inference.routes import add_inference
from gpud.checkpoint.manifest import read_manifest
from gpud.protocol.directory import Directory, DirectoryEntry, Server
from gpud.tokens import INFER
from gpud.worker.directory import text_of
from tests.support.daemons import Daemons
from tests.support.reciter import write_reciter
from tests.support.routes import accounts_for, dispatcher_for


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """One daemon that serves `mixtral`, whose tokens are bytes. A test removes what it adds."""
    with Daemons(tmp_path_factory.mktemp("served")) as made:
        daemon = made.start(max_requests=4, max_batch=3)
        daemon.deploy("mixtral")
        yield daemon


@pytest.fixture(scope="module")
def reciter(served, tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("reciter"))
    served.deploy(folder)
    yield folder
    served.call("DELETE", "/api/v1/models/reciter")


@pytest.fixture
def directory(served, reciter):
    """That of `relayed`."""
    worker = Server(id=1, name="solo", address=served.url.removeprefix("http://"), token="unused")
    number, context = (
        served.record("models", "reciter")["id"],
        served.call("GET", "/v1/models/reciter")["max_model_len"],
    )
    return Directory(models={"reciter": DirectoryEntry(id=number, created=0, context=context, running=(worker,))})


@pytest.fixture
def relayed(directory, reciter, tmp_path):
    """Posts to a controller's routes that need a key, and that have `served` as their worker."""
    route = _routes(Access(lambda: True, {"key": INFER}.get, list))
    dispatcher = dispatcher_for(directory, text_of(read_manifest(reciter)))
    add_inference(route, dispatcher, RequestLimit(4, "requests"), accounts_for(route, tmp_path))

    def post(path, body, key="key"):
        options = {"headers": {"X-Api-Key": key}, "environ_base": {"waitress.client_disconnected": lambda: False}}
        with contextlib.closing(route.app.test_client().post(path, json=body, **options)) as reply:
            return SimpleNamespace(status=reply.status_code, text=reply.text, json=reply.json)

    return post
