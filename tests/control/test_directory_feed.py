"""What each worker's directory has, whom it lets the worker call, and what it takes to keep it."""

import pytest
from msgspec.structs import replace

from gpud.control.clusters import Clusters
from gpud.protocol import wire
from gpud.protocol.records import NewCluster, WorkerChange
from tests.support.simulation import Pool


@pytest.fixture
def pool():
    """`m` runs on w1, and w2 and w3 have no room for an instance."""
    made = Pool()
    made.w1, made.w2, made.w3 = made.join(30), made.join(1), made.join(1)
    Clusters(made.store).create(NewCluster(name="lab"))
    made.deploy("m", 4)
    made.run(4)
    yield made
    made.store.close()


def token_of(caller):
    ((server,), ()) = caller.directory.servers("m")
    return server.token


def test_a_token_names_its_caller_and_opens_one_worker(pool):
    callee, token = pool.w1.directory.members, token_of(pool.w2)
    ((from_controller,), ()) = pool.directory().servers("m")
    assert [callee.who(each) for each in (token, token_of(pool.w3), from_controller.token)] == [2, 3, 0]
    assert pool.w3.directory.members.who(token) is None
    as_another = [token.replace("relay.2.", f"relay.{other}.") for other in (0, 3, 99, "02", "-2", "")]
    assert [callee.who(each) for each in [*as_another, token[:-1], token + "\n", "", "é"]] == [None] * 10


def test_a_worker_holds_no_token_or_secret_but_its_own(pool):
    held = wire.encode(pool.w2.directory)
    ((from_controller,), ()) = pool.directory().servers("m")
    others = [from_controller.token, token_of(pool.w3), pool.store.workers.named("w1").secret]
    assert not [other for other in others if wire.encode(other) in held]


@pytest.mark.parametrize("restart", [False, True])
def test_a_deleted_worker_may_call_nobody(pool, restart):
    token = token_of(pool.w3)
    pool.maintenance.delete("w3")
    pool.run(2)
    if restart:
        pool.restart()
        pool.run(2)
    assert pool.w1.directory.members.who(token) is None


def test_a_new_worker_may_call_one_that_has_not_heard_of_it(pool):
    pool.w1.connected = False
    newcomer = pool.join(1)
    pool.run(1)
    assert pool.w1.directory.members.who(token_of(newcomer)) == newcomer.id


def test_a_worker_knows_and_calls_only_its_own_cluster(pool):
    token = token_of(pool.w2)
    pool.change("m", aliases=["default-model"])
    pool.maintenance.change("w2", WorkerChange(cluster="lab"))
    pool.run(2)
    assert (pool.w2.directory.models, pool.w2.directory.aliases, pool.w1.directory.members.who(token)) == ({}, {}, None)
    pool.maintenance.change("w2", WorkerChange(cluster="default"))
    pool.run(2)
    assert pool.w2.directory.resolve("default-model") == "m"
    assert pool.w1.directory.members.who(token_of(pool.w2)) == 2


def test_a_worker_that_has_left_the_cluster_is_called_for_as_long_as_it_has_an_instance(pool):
    pool.maintenance.change("w1", WorkerChange(cluster="lab", maintenance=True))
    pool.run(2)
    assert pool.w1.directory.members.who(token_of(pool.w2)) == 2


def test_only_what_has_changed_is_sent(pool):
    def update():
        return pool.fleet.directories.update_for(pool.w2.id, pool.w2.directory.version)

    pool.deploy("n", 4)
    pool.run(4)
    assert update() is None
    target = pool.w2.target.version
    pool.change("n", chat_template="new")
    pool.reconcile()
    changed = update()
    assert changed.models["n"].chat_template == "new"
    assert replace(changed, version="", models=changed.models | {"n": None}) == type(changed)(
        version="", models={"m": None, "n": None}, tokens={}, aliases={}, awaited=None, members=None
    )
    pool.run(1)
    assert pool.w2.target.version == target


@pytest.mark.parametrize("version", ["", "/", "other/2/default/1", "é/²"])
def test_a_version_that_it_does_not_know_gets_everything(pool, version):
    update = pool.fleet.directories.update_for(pool.w2.id, version)
    assert type(pool.w2.directory)().updated(update) == pool.w2.directory
