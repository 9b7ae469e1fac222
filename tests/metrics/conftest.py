import socket

import pytest

from tests.support.cluster import ALL, HEAD, Pool
from tests.support.daemons import Daemons


def authorise(pool):
    for daemon in (pool.controller, *pool.workers.values()):
        daemon.token = (pool.controller.folder / "admin.token").read_text().strip()


@pytest.fixture(scope="package")
def pool(tmp_path_factory):
    """With tokens on. `head` has the instance and a port for metrics; `far` has the experts, and is tunnelled.

    Its coordinator never answers.
    """
    with Daemons(tmp_path_factory.mktemp("metrics")) as daemons, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        coordinator = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        made = Pool(daemons, "--coordinator", coordinator, require_token=True)
        authorise(made)
        rooms = {"head": HEAD | {"metrics_listen": "127.0.0.1:0"}, "far": ALL | {"proxy_mode": "tunnel"}}
        made.join("--token-file", made.controller.folder / "join.token", **rooms)
        authorise(made)
        made.deploy()
        yield made
