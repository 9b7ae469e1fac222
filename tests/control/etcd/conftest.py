import contextlib
import time

import pytest

from gpud.config import Settings
from gpud.control.etcd import client
from gpud.control.etcd.client import Delete
from gpud.control.etcd.election import Election
from gpud.control.etcd.membership import Membership
from gpud.control.store.store import Store
from tests.support.daemons import wait_for
from tests.support.etcd import EtcdCluster


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
def etcd(shared_etcd):
    """A real one, and empty."""
    shared_etcd.client().transact({}, [Delete("\0", "\0")], patience=60)
    return shared_etcd


@pytest.fixture(autouse=True)
def long_leases(monkeypatch):
    """A test ends a lease itself. None may end because the machine is slow."""
    monkeypatch.setattr("gpud.control.etcd.lease.LEASE_SECONDS", 3600)
    monkeypatch.setattr("gpud.control.etcd.membership.BRIEF", 60.0)
    monkeypatch.setattr(client, "FIRST_TIMEOUT", 30.0)
    monkeypatch.delenv("GPUD_TOKEN", raising=False)


class Contender:
    """A controller's store and election, with no thread."""

    def __init__(self, folder, line=None, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.store = folder, None
        settings = Settings(data_dir=str(folder), **settings)
        self.etcd = line or client.Etcd(settings)
        self.membership = Membership(settings, self.etcd)
        self.election = Election(self.membership, self, f"http://{folder.name}.invalid", time.monotonic)

    def step(self):
        self.election.renew_lease()
        self.election.step()
        return self

    def win(self):
        wait_for(lambda: self.step().election.term, explain=lambda: self.election.outage)
        return self

    def lead(self, term):
        self.store = Store(self.membership.replica.path, replication=term)

    def announce(self):
        pass

    def step_down(self):
        self.store.retire()

    def dump(self):
        with contextlib.closing(self.membership.replica.copy()) as copy:
            return sorted(copy.iterdump())

    def close(self):
        self.election.stop()
        self.membership.replica.close()
        if self.store:
            self.store.close()


@pytest.fixture
def contender(tmp_path, etcd):
    """Makes one in the folder of that name."""
    return lambda name, **options: Contender(tmp_path / name, **etcd.settings | options)
