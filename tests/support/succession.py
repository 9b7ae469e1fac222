"""A storm with three controllers. Each has the real election, log and database, and etcd is a model."""

import contextlib
import functools
import itertools
import sqlite3
import tempfile
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from gpud.config import Settings
from gpud.control.clusters import Clusters
from gpud.control.etcd.client import EtcdFailure, Get, Put
from gpud.control.etcd.election import Election
from gpud.control.etcd.log import HEAD, LEADER
from gpud.control.etcd.membership import Membership
from gpud.control.store.store import Store
from gpud.errors import NotLeader, Unavailable
from gpud.protocol.leadership import Allegiance
from gpud.protocol.records import NewCluster
from tests.support.fake_etcd import ModelEtcd
from tests.support.simulation import Pool
from tests.support.storm import Storm

NAMES = ("c1", "c2", "c3")
_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None
"""Where the controllers' folders lie, so that thousands of commits wait for no disk."""


class EtcdLine:
    """One controller's way to etcd. It sees each write that etcd takes, and so knows a split brain."""

    def __init__(self, storm, node):
        self._storm, self._node = storm, node

    def __getattr__(self, method):
        return functools.partial(self._call, getattr(self._storm.etcd, method))

    def transact(self, *arguments, **options):
        return self._call(self._transact, *arguments, **options)

    def _transact(self, conditions, then, *rest, **options):
        storm, written = self._storm, {each.key for each in then if isinstance(each, Put)}
        holder = storm.holder()
        outcome = storm.etcd.transact(conditions, then, *rest, **options)
        if outcome.succeeded and HEAD in written and storm.offices:
            assert holder is self._node, f"split brain: {self._node.name} commits without the lease"
        if outcome.succeeded and LEADER in written:
            storm.last_elected = self._node
        return outcome

    def _call(self, method, *arguments, **options):
        storm, call = self._storm, functools.partial(method, *arguments, **options)
        if storm.etcd_is_down or self._node.is_cut_off:
            raise EtcdFailure("etcd is unavailable", may_have_arrived=False)
        if storm.chance.random() >= storm.etcd_loss:
            return call()
        fate = storm.chance.choice(["is lost", "reply is lost", "is late", "is repeated"])
        if fate in ("reply is lost", "is repeated"):
            call()
        if fate == "is repeated":
            return call()
        if fate == "is late":
            storm.late_to_etcd.append(call)
        raise EtcdFailure("etcd is unavailable")


class Node:
    """The machine of one controller."""

    def __init__(self, storm, name):
        self.name, self.url, self._storm = name, f"http://{name}.invalid", storm
        self.election = self.office = self._membership = None
        self.is_frozen = self.is_cut_off = False
        """Cut off from etcd and the other controllers, but not from the workers."""
        (folder := storm.folder / name).mkdir()
        token = "" if name == NAMES[0] else str(storm.folder / NAMES[0] / "admin.token")
        self._settings = Settings(data_dir=str(folder), etcd="etcd.invalid", require_token=True, token_file=token)

    @property
    def runs(self):
        return self.election is not None and not self.is_frozen

    def start(self):
        self._membership = Membership(self._settings, EtcdLine(self._storm, self))
        self.election = Election(self._membership, self, self.url, lambda: self._storm.now)

    def kill(self):
        if self.office:
            self.office.term.is_over = True
            self.step_down()
        if self._membership:
            self._membership.replica.close()
        self.election, self.is_frozen = None, False

    def lead(self, term):
        self.office = self._storm.open_office(Store(self._membership.replica.path, replication=term), term)

    def announce(self):
        self.office.fleet.call_roll()

    def step_down(self):
        self.office.store.retire()
        self.office = None

    def rows(self):
        with contextlib.closing(sqlite3.connect(self._membership.replica.path)) as db:
            tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            return {table: set(db.execute(f'SELECT * FROM "{table}"')) for table in tables}


class Succession(Storm):
    """The storm's own parts are those of the latest leader. Earlier ones work on until they learn of it."""

    def __init__(self, seed):
        self._scratch = tempfile.TemporaryDirectory(dir=_MEMORY)
        self.folder, self.etcd = Path(self._scratch.name), ModelEtcd(lambda: self.now)
        self.etcd_is_down, self.etcd_loss, self.late_to_etcd = False, 0, []
        self.nodes, self.offices, self.last_elected, self.referee = {}, [], None, None
        self._allegiances, self._obeyed, self._acknowledged = {}, {}, {}
        self._speaker, self._cluster_names = None, (f"c{n}" for n in itertools.count())
        super().__init__(seed)
        self.wire.__dict__["send"] = functools.partial(self._announce, self.wire.send)

    def restart(self):
        """The latest leader, or at first all."""
        if self.nodes:
            self.last_elected.kill()
        else:
            self.nodes = {node.url: node for node in (Node(self, name) for name in NAMES)}
        self.start_controllers()
        self._elect()

    def start_controllers(self):
        for node in self.nodes.values():
            if node.election is None:
                with contextlib.suppress(Unavailable):
                    node.start()

    def open_office(self, store, term):
        before = dict(vars(self))
        self.assemble(store)
        parts = {name: part for name, part in vars(self).items() if part is not before.get(name)}
        office = SimpleNamespace(term=term, parts=parts, settings=self.settings, **parts)
        self._turn_to(office)
        return office

    def _turn_to(self, office):
        vars(self).update(office.parts)
        self.offices = [*(other for other in self.offices if other is not office), office]
        self.fill_disk(False)
        if self.referee:
            self.referee.read_events_anew()

    def holder(self):
        """The controller that has the leader's key."""
        return self.last_elected if self.etcd.transact({}, [Get(LEADER)]).found[0] else None

    def choose_deeds(self):
        return super().choose_deeds() + self.chance.sample(OF_CONTROLLERS, 7) + [write, write, mend_controllers]

    def fill_disk(self, full):
        if not self.store.is_retired:
            super().fill_disk(full)

    def mend(self):
        super().mend()
        mend_controllers(self, None, None)
        while self.late_to_etcd:
            self._deliver_to_etcd()

    def play(self):
        super().play()
        self._elect()
        first, *others = (node.rows() for node in self.nodes.values())
        assert all(rows == first for rows in others), "the controllers' databases differ"

    def close(self):
        for node in self.nodes.values():
            node.kill()
        for office in self.offices:
            office.store.close()
        self._scratch.cleanup()

    def call(self, method, *arguments):
        """As a worker's link does: to each controller in turn."""
        allegiance = self._allegiance(arguments[-1].boot)
        for url in allegiance.in_turn():
            if node := self._answering_for(self.nodes[url]):
                reply = getattr(node.office.fleet, method)(*arguments)
                return replace(reply, leadership=node.election.leadership()) if method == "exchange" else reply
            allegiance.give_up(url)
        raise NotLeader("no controller leads")

    def _unreliable(self, method, *arguments):
        reply = super()._unreliable(method, *arguments)
        if method == "exchange":
            self._allegiance(arguments[-1].boot).hear(reply.leadership)
            name, term = arguments[-1].boot.partition(".")[0], reply.leadership.term
            assert term >= self._obeyed.get(name, 0), f"split brain: {name} obeys a leader that it knows is deposed"
            self._obeyed[name] = term
        return reply

    def decide(self):
        while self.late_to_etcd and self.chance.random() < 0.4:
            self._deliver_to_etcd()
        for node in self.chance.sample(list(self.nodes.values()), len(NAMES)):
            self._speaker = node
            if node.runs and node.office is self.offices[-1]:
                super().decide()
                self._check_acknowledged()
            elif node.runs and node.office:
                _decide_deposed(node.office)
        self._elect()

    def write(self, node):
        name = next(self._cluster_names)
        Clusters(node.office.store).create(NewCluster(name=name))
        self._acknowledged[name] = node.office.store.clusters.named(name).id

    def _elect(self):
        for node in self.chance.sample(list(self.nodes.values()), len(NAMES)) if self.offices else self.nodes.values():
            if not node.runs:
                continue
            if node.election.outage and not node.is_cut_off:
                for other in self.nodes.values():
                    if other is not node and other.runs and other.office and not other.is_cut_off:
                        node.election.hear(other.election.leadership())
            node.election.renew_lease()
            node.election.step()
            # A successor that has changed nothing can be followed by the leader before it, which never stepped down.
            is_back = node is self.last_elected and node.office and node.office is not self.offices[-1]
            if is_back:
                self._turn_to(node.office)

    def _allegiance(self, boot):
        return self._allegiances.setdefault(boot.partition(".")[0], Allegiance(list(self.nodes)[:1]))

    def _answering_for(self, node):
        """The node itself if it takes itself for the leader, or else the one that it passes the call to."""
        if not node.runs:
            return None
        if node.office:
            return node
        leader = node.election.leader and self.nodes[node.election.leader.controllers[0]]
        return (
            leader if leader and leader.runs and leader.office and not (node.is_cut_off or leader.is_cut_off) else None
        )

    def _deliver_to_etcd(self):
        with contextlib.suppress(EtcdFailure):
            self.late_to_etcd.pop(self.chance.randrange(len(self.late_to_etcd)))()

    def _announce(self, send, message):
        assert self._speaker is self.last_elected, f"split brain: {self._speaker.name} speaks to the coordinator"
        return send(message)

    def _check_acknowledged(self):
        stored = {row.name: row.id for row in self.store.clusters}
        assert self._acknowledged.items() <= stored.items(), "an acknowledged write is lost"


def _decide_deposed(office):
    office.fleet.check_heartbeats()
    with contextlib.suppress(Unavailable):
        office.scheduler.clean()
    Pool.reconcile(office)
    office.announcer.observe(office.state.world(), office.state.notes())
    office.announcer.send()


def write(storm, _machine, _model):
    """At each controller that takes itself for the leader."""
    for node in storm.nodes.values():
        if node.runs and node.office:
            with contextlib.suppress(Unavailable):
                storm.write(node)


def kill_leader(storm, _machine, _model):
    storm.last_elected.kill()
    storm.run(storm.chance.choice([0, 4]))


def kill_controller(storm, _machine, _model):
    storm.chance.choice(list(storm.nodes.values())).kill()


def start_controllers(storm, _machine, _model):
    storm.start_controllers()


def freeze_leader(storm, machine, model):
    """It wakes up with a write at hand, and perhaps a successor."""
    frozen = storm.last_elected
    frozen.is_frozen = True
    storm.run(storm.chance.randint(1, 6))
    frozen.is_frozen = False
    write(storm, machine, model)


def cut_off_leader(storm, _machine, _model):
    storm.last_elected.is_cut_off = True
    storm.run(storm.chance.choice([0, 5]))


def hand_over(storm, _machine, _model):
    if (leader := storm.last_elected).runs:
        leader.election.resign()
        storm.run(2)
        leader.kill()


def stop_or_start_etcd(storm, _machine, _model):
    storm.etcd_is_down = not storm.etcd_is_down


def lose_etcds_messages(storm, _machine, _model):
    storm.etcd_loss = 0.2


def shorten_log(storm, _machine, _model):
    """Twice, so that a controller that is behind needs the snapshot."""
    leader = storm.last_elected
    for _ in range(2 if leader.runs and leader.office else 0):
        leader.election.write_snapshot(leader.election.term)


def mend_controllers(storm, _machine, _model):
    storm.etcd_is_down, storm.etcd_loss = False, 0
    for node in storm.nodes.values():
        node.is_cut_off = False
    storm.start_controllers()


OF_CONTROLLERS = [kill_leader, kill_controller, start_controllers, freeze_leader, freeze_leader, cut_off_leader]
OF_CONTROLLERS += [cut_off_leader, hand_over, stop_or_start_etcd, lose_etcds_messages, lose_etcds_messages, shorten_log]
