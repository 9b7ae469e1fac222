import pytest

from tests.support.daemons import Daemons


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """One daemon that serves `mixtral`, whose tokens are bytes. A test removes what it adds."""
    with Daemons(tmp_path_factory.mktemp("served")) as made:
        daemon = made.start(max_requests=4, max_batch=3)
        daemon.deploy("mixtral")
        yield daemon
