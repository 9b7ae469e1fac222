import pytest

from tests.support.cluster import MODEL, PATIENT
from tests.support.daemons import Daemons


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """One daemon with tokens on, which holds a model's experts. A test removes what it adds."""
    with Daemons(tmp_path_factory.mktemp("guarded")) as made:
        daemon = made.start(require_token=True, **PATIENT)
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        daemon.deploy(MODEL, backend="experts")
        yield daemon
